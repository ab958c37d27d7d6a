// Package kubelet serves the kubelet's API: logs, exec, attach, port forwarding and statistics.
//
// Every route needs TLS and a caller whom the cluster authenticates and authorizes. No route shows what a pod
// takes from a Secret.
package kubelet

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/virtual-kubelet/virtual-kubelet/node/api"
	"golang.org/x/net/netutil"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/kubernetes"
	listers "k8s.io/client-go/listers/core/v1"

	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/provider/internal/podconfig"
)

const (
	// idleLimit ends a session that has had no traffic for that long, as on a kubelet.
	idleLimit      = 4 * time.Hour
	setupLimit     = 30 * time.Second
	maxConnections = 4096
)

// Port says where the API is served, and how its callers are checked.
type Port struct {
	Listener    net.Listener
	Certificate func(*tls.ClientHelloInfo) (*tls.Certificate, error)
	// ClientCAs are the authorities for client certificates. If it is nil, the API server's own are used.
	ClientCAs *x509.CertPool
	// Open turns authentication and authorization off.
	Open bool
}

// Number returns the TCP port, or zero if there is no listener.
func (p Port) Number() int {
	if p.Listener == nil {
		return 0
	}
	address, ok := p.Listener.Addr().(*net.TCPAddr)
	if !ok {
		return 0
	}
	return address.Port
}

// Server serves the kubelet API of one node.
type Server struct {
	Port
	Node     string
	Client   kubernetes.Interface
	Pods     listers.PodLister
	Machines *machine.Manager
	Log      *slog.Logger

	rates rates
}

// Run serves until ctx ends.
func (s *Server) Run(ctx context.Context) error {
	routes, err := s.routes()
	if err != nil {
		return err
	}
	server := &http.Server{
		Handler:           routes,
		ReadHeaderTimeout: setupLimit,
		IdleTimeout:       3 * setupLimit,
		TLSConfig:         &tls.Config{MinVersion: tls.VersionTLS12, GetCertificate: s.Certificate, ClientAuth: tls.RequestClientCert},
		ErrorLog:          slog.NewLogLogger(s.Log.Handler(), slog.LevelDebug),
	}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.ServeTLS(netutil.LimitListener(s.Listener, maxConnections), "", ""); !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("serve the kubelet API: %w", err)
	}
	return nil
}

func (s *Server) routes() (http.Handler, error) {
	library := api.PodHandler(api.PodHandlerConfig{
		GetStatsSummary: s.summary, GetMetricsResource: s.resourceMetrics,
		GetPodsFromKubernetes: func(context.Context) ([]*corev1.Pod, error) { return s.Pods.List(labels.Everything()) },
	}, false)
	healthy := func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "ok") }

	auth, err := newAuth(s)
	if err != nil {
		return nil, err
	}
	routes := http.NewServeMux()
	route := func(pattern string, need permission, handler http.HandlerFunc) {
		if s.Open {
			routes.Handle(pattern, handler)
		} else {
			routes.Handle(pattern, auth.require(need, handler))
		}
	}
	route("GET /containerLogs/{namespace}/{pod}/{container}", needs("get", "proxy"), s.logs)
	// Sessions need the verb create even over a WebSocket, which begins with a GET.
	route("/exec/{namespace}/{pod}/{container}", needs("create", "proxy"), s.exec)
	route("/attach/{namespace}/{pod}/{container}", needs("create", "proxy"), s.attach)
	route("/portForward/{namespace}/{pod}", needs("create", "proxy"), s.portForward)
	route("GET /stats/summary", needs("get", "stats"), library.ServeHTTP)
	route("GET /metrics", needs("get", "metrics"), s.volumeMetrics)
	route("GET /metrics/resource", needs("get", "metrics"), library.ServeHTTP)
	route("GET /metrics/cadvisor", needs("get", "metrics"), s.cadvisor)
	route("GET /pods", needs("get", "proxy", "pods"), library.ServeHTTP)
	route("GET /healthz", needs("get", "proxy", "healthz"), healthy)
	route("/", needs("get", "proxy"), http.NotFound)
	return routes, nil
}

// find returns the pod that a request names, and the container too if it names one.
func (s *Server) find(r *http.Request) (*corev1.Pod, podconfig.Container, error) {
	namespace, name, container := r.PathValue("namespace"), r.PathValue("pod"), r.PathValue("container")
	pod, err := s.Pods.Pods(namespace).Get(name)
	if err != nil {
		return nil, podconfig.Container{}, fmt.Errorf("this node has no pod %.253q in %.63q", name, namespace)
	}
	c, found := podconfig.Find(pod, container)
	if container != "" && !found {
		return nil, c, fmt.Errorf("the pod runs no container %.63q", container)
	}
	return pod, c, nil
}
