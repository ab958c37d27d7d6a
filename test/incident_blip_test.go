package test

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

const (
	// moodyRegistry is the lab's under a name, behind a proxy.
	moodyRegistry = "vms.test:5001"
	// The moods that are no status.
	well, resetting = 0, 1
)

// nameServer has the lab ask the hub, and returns what starts a server there.
func (r *rig) nameServer() (start func() (stop func())) {
	conf := filepath.Join(r.TempDir(), "resolv.conf")
	testenv.Must(r, os.WriteFile(conf, []byte("nameserver "+hub+"\n"), 0o600))
	testenv.Must(r, syscall.Mount(conf, "/etc/resolv.conf", "", syscall.MS_BIND, "")) // The lab has its own mounts.
	r.Cleanup(func() { testenv.Must(r, syscall.Unmount("/etc/resolv.conf", syscall.MNT_DETACH)) })
	return func() func() {
		return testenv.Start(r, exec.CommandContext(r.ctx, "dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--bind-interfaces",
			"--listen-address="+hub, "--local=/test/", "--host-record=vms.test,"+hub))
	}
}

// moody serves moodyRegistry, and answers with the status that the result holds.
func (r *rig) moody() *atomic.Int32 {
	host, _, _ := strings.Cut(os.Getenv("OCI_REGISTRY"), "/")
	mood, proxy := new(atomic.Int32), httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: host})
	server := &http.Server{ReadHeaderTimeout: testenv.Patience, Handler: http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		switch status := int(mood.Load()); status {
		case well:
			proxy.ServeHTTP(w, request)
		case resetting:
			if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
				_ = conn.(*net.TCPConn).SetLinger(0)
				_ = conn.Close()
			}
		default:
			w.WriteHeader(status)
		}
	})}
	server.SetKeepAlivesEnabled(false) // So that each request looks the name up.
	listener := testenv.Value(new(net.ListenConfig).Listen(r.ctx, "tcp", hub+":5001"))(r)
	go func() { _ = server.Serve(listener) }()
	r.Cleanup(func() { _ = server.Close() })
	return mood
}

func TestIncidentABlipIsShownRetriedAndForgotten(t *testing.T) {
	r := newRig(t)
	r.publishBase()
	startNames, mood := r.nameServer(), r.moody()
	// The subnet has one address for guests.
	r.onSmallDisk("node-2", 1<<30, "--oci-registry="+moodyRegistry+"/torpor", "--insecure-registries="+moodyRegistry, "--subnet=10.201.2.0/30")
	r.neverFailed("patient")
	g := r.create("patient", "node-2", annotated(generationAnnotation, "1"), withImage(moodyRegistry+"/lab/token:1"), r.with("terminationGracePeriodSeconds: 1"))
	g.await("creating", "lookup vms.test")
	stopNames := startNames()
	token := g.page()
	g.wantNoMark(token)

	stopNames()
	g.annotate(lab.HibernateAnnotation, "true")
	g.await("hibernating", "lookup vms.test")
	mood.Store(resetting)
	startNames()
	g.await("hibernating", "reset by peer")
	mood.Store(well)
	g.await("hibernated", "")
	for _, status := range []int32{http.StatusTooManyRequests, http.StatusServiceUnavailable} {
		g.wake()
		g.wantNoMark(token)
		mood.Store(status)
		g.annotate(lab.HibernateAnnotation, "true")
		g.await("hibernating", fmt.Sprint(status, " ", http.StatusText(int(status))))
		mood.Store(well)
		g.await("hibernated", "")
	}

	free := r.fill("node-2")
	g.wake()
	g.await("creating", "no space left")
	free()
	g.wantNoMark(token)

	r.neverFailed("second")
	second := r.managed("second", "node-2")
	second.await("creating", "no free address")
	r.fill("node-2") // Deleting makes room.
	g.remove()
	second.wantNoMark(inTemplate)
}
