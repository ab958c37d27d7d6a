package testenv

import (
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
)

// registries counts those that were started. Nothing else listens in the sandbox, so the count gives a free port.
var registries atomic.Int32

// Registry is a real registry behind a proxy that can inject faults.
type Registry struct {
	// Address is the proxy's host:port.
	Address string
	t       testing.TB
	dir     string
	fault   atomic.Pointer[Fault]
}

// Fault returns true if it has answered a request in the registry's place.
type Fault func(http.ResponseWriter, *http.Request) bool

// Status answers every request with the given status and no body.
func Status(code int) Fault {
	return func(w http.ResponseWriter, _ *http.Request) bool {
		w.WriteHeader(code)
		return true
	}
}

// Serve runs a real registry on an address until the test ends, and returns its directory.
// The settings are environment variables, such as REGISTRY_AUTH=htpasswd.
func Serve(t testing.TB, address string, settings ...string) (dir string) {
	t.Helper()
	dir = t.TempDir()
	line, env, err := Tools(t).Registry(dir, address)
	Must(t, err)
	cmd := exec.CommandContext(t.Context(), line[0], line[1:]...)
	cmd.Env = slices.Concat(env, settings)
	Start(t, cmd)
	Eventually(t, func() error {
		conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", address)
		if err != nil {
			return err
		}
		return conn.Close()
	})
	return dir
}

// NewRegistry starts an empty registry, which ends with the test.
func NewRegistry(t testing.TB) *Registry {
	t.Helper()
	return newRegistry(t, func(distribution http.Handler) http.Handler { return distribution })
}

// newRegistry puts the handler that wrap returns between the fault and Distribution.
func newRegistry(t testing.TB, wrap func(distribution http.Handler) http.Handler) *Registry {
	t.Helper()
	behind := fmt.Sprintf("127.0.0.1:%d", 5000+registries.Add(1))
	r := &Registry{t: t, dir: Serve(t, behind)}
	r.Break(nil)
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: behind})
	proxy.ErrorLog = log.New(io.Discard, "", 0)
	next := wrap(proxy)
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if fault := *r.fault.Load(); fault == nil || !fault(w, request) {
			next.ServeHTTP(w, request)
		}
	}))
	t.Cleanup(front.Close)
	r.Address = front.Listener.Addr().String()
	return r
}

// Break puts fault in front of the registry, until it is called with nil.
func (r *Registry) Break(fault Fault) { r.fault.Store(&fault) }

// Blob returns the path of the file in which the registry keeps a blob.
func (r *Registry) Blob(digest string) string {
	hex := strings.TrimPrefix(digest, "sha256:")
	return filepath.Join(r.dir, "data/docker/registry/v2/blobs/sha256", hex[:2], hex, "data")
}

// Largest returns the file of the largest blob.
func (r *Registry) Largest() (path string) {
	largest := int64(-1)
	for _, blob := range Value(filepath.Glob(filepath.Join(r.dir, "data/docker/registry/v2/blobs/sha256/*/*/data")))(r.t) {
		if size := Value(os.Stat(blob))(r.t).Size(); size > largest {
			path, largest = blob, size
		}
	}
	return path
}

// CollectGarbage runs the registry's garbage collector.
func (r *Registry) CollectGarbage() { Must(r.t, Tools(r.t).CollectGarbage(r.t.Context(), r.dir)) }
