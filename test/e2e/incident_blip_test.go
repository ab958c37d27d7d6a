package e2e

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
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

const (
	// flakyRegistry is a proxy in front of the lab's registry. It has a DNS name, so that lookups can fail too.
	flakyRegistry = "vms.test:5001"
	// These are the proxy's modes that are not an HTTP status.
	healthy, resetting = 0, 1
)

// useHubForDNS points the lab's resolver at the hub, and returns a function that starts a DNS server there.
func useHubForDNS(r *rig.Rig) (start func() (stop func())) {
	conf := filepath.Join(r.TempDir(), "resolv.conf")
	testenv.Must(r, os.WriteFile(conf, []byte("nameserver "+rig.Hub+"\n"), 0o600))
	testenv.Must(r, syscall.Mount(conf, "/etc/resolv.conf", "", syscall.MS_BIND, "")) // Only the lab's mount namespace sees this.
	r.Cleanup(func() { testenv.Must(r, syscall.Unmount("/etc/resolv.conf", syscall.MNT_DETACH)) })
	return func() func() {
		return testenv.Start(r, exec.CommandContext(r.Ctx, "dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--bind-interfaces",
			"--listen-address="+rig.Hub, "--local=/test/", "--host-record=vms.test,"+rig.Hub))
	}
}

// serveFlakyRegistry serves flakyRegistry. The result holds its mode: healthy, resetting, or an HTTP status to answer with.
func serveFlakyRegistry(r *rig.Rig) *atomic.Int32 {
	host, _, _ := strings.Cut(os.Getenv("OCI_REGISTRY"), "/")
	mode := new(atomic.Int32)
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: host})
	server := &http.Server{ReadHeaderTimeout: testenv.Patience, Handler: http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		switch status := int(mode.Load()); status {
		case healthy:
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
	server.SetKeepAlivesEnabled(false) // Each request must look the name up again.
	listener := testenv.Value(new(net.ListenConfig).Listen(r.Ctx, "tcp", rig.Hub+":5001"))(r)
	go func() { _ = server.Serve(listener) }()
	r.Cleanup(func() { _ = server.Close() })
	return mode
}

func TestIncidentABlipIsShownRetriedAndForgotten(t *testing.T) {
	r := rig.New(t)
	r.PublishTemplate()
	startNames, mode := useHubForDNS(r), serveFlakyRegistry(r)
	// The /30 subnet has only one address for guests.
	r.OnSmallDisk("node-2", 1<<30, "--oci-registry="+flakyRegistry+"/torpor", "--insecure-registries="+flakyRegistry, "--subnet=10.201.2.0/30")
	r.NeverFailed("patient")
	g := r.Create("patient", "node-2", rig.Annotated(rig.GenerationAnnotation, "1"), rig.WithImage(flakyRegistry+"/lab/token:1"), r.WithSpec("terminationGracePeriodSeconds: 1"))
	g.Await("creating", "lookup vms.test")
	stopNames := startNames()
	token := g.Page()
	g.WantHealthy(token)

	stopNames()
	g.Annotate(lab.HibernateAnnotation, "true")
	g.Await("hibernating", "lookup vms.test")
	mode.Store(resetting)
	startNames()
	g.Await("hibernating", "reset by peer")
	mode.Store(healthy)
	g.Await("hibernated", "")
	for _, status := range []int32{http.StatusTooManyRequests, http.StatusServiceUnavailable} {
		g.Wake()
		g.WantHealthy(token)
		mode.Store(status)
		g.Annotate(lab.HibernateAnnotation, "true")
		g.Await("hibernating", fmt.Sprint(status, " ", http.StatusText(int(status))))
		mode.Store(healthy)
		g.Await("hibernated", "")
	}

	free := r.FillDisk("node-2")
	g.Wake()
	g.Await("creating", "no space left")
	free()
	g.WantHealthy(token)

	r.NeverFailed("second")
	second := r.CreateManaged("second", "node-2")
	second.Await("creating", "no free address")
	r.FillDisk("node-2") // A deletion must work on a full disk.
	g.Remove()
	second.WantHealthy(rig.TemplatePage)
}
