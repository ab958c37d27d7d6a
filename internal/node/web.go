package node

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/pprof"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/net/netutil"

	"github.com/torpor/torpor/metrics"
)

const (
	webTimeout                 = 30 * time.Second
	maxScrapes, maxConnections = 16, 1024
)

// web is a plain HTTP server. The one for metrics and health checks answers from before the node is ready.
type web struct {
	listener net.Listener
	routes   *http.ServeMux
	ready    atomic.Pointer[func() error]
}

// startWeb starts the metrics server, which it returns, and the profiling server if that is turned on.
func (d *daemon) startWeb(ctx context.Context, gatherer prometheus.Gatherer) (*web, error) {
	health, err := listenForMetrics(ctx, d.MetricsAddress, d.metricsHandler(gatherer))
	if err != nil {
		return nil, fmt.Errorf("--metrics-addr (VK_METRICS_ADDR): %w", err)
	}
	d.tasks.Go(func() error { return health.run(ctx) })
	if d.PprofAddress != "" {
		profiles, err := listenForProfiles(ctx, d.PprofAddress)
		if err != nil {
			return nil, fmt.Errorf("--pprof-addr (TORPOR_PPROF_ADDR): %w", err)
		}
		d.tasks.Go(func() error { return profiles.run(ctx) })
	}
	return health, nil
}

// metricsHandler shows the names of pods only to the host itself, and to the readers that the settings name.
func (d *daemon) metricsHandler(gatherer prometheus.Gatherer) http.HandlerFunc {
	// Each has its own limit, so that strangers cannot crowd out the readers.
	options := promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes}
	named, nameless := promhttp.HandlerFor(gatherer, options), promhttp.HandlerFor(metrics.WithoutNames(gatherer, d.owner.Host), options)
	return func(out http.ResponseWriter, request *http.Request) {
		from, _ := netip.ParseAddrPort(request.RemoteAddr) // The zero address is no reader's.
		caller := from.Addr().Unmap()
		if caller.IsLoopback() || slices.ContainsFunc(d.MetricsReaders, func(readers netip.Prefix) bool { return readers.Contains(caller) }) {
			named.ServeHTTP(out, request)
		} else {
			nameless.ServeHTTP(out, request)
		}
	}
}

func listenForMetrics(ctx context.Context, address string, series http.Handler) (*web, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	w := &web{listener: netutil.LimitListener(listener, maxConnections), routes: http.NewServeMux()}
	w.ready.Store(new(func() error { return errors.New("the node is starting") }))
	w.routes.Handle("GET /metrics", series)
	// Liveness does not depend on the cluster, because restarting the node does not end an outage.
	w.routes.HandleFunc("GET /healthz", func(out http.ResponseWriter, _ *http.Request) { fmt.Fprintln(out, "ok") })
	w.routes.HandleFunc("GET /readyz", func(out http.ResponseWriter, _ *http.Request) {
		if err := w.problem(); err != nil {
			http.Error(out, err.Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(out, "ok")
	})
	return w, nil
}

// problem returns the reason why the node is not ready, or nil.
func (w *web) problem() error { return (*w.ready.Load())() }

func listenForProfiles(ctx context.Context, address string) (*web, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	routes := http.NewServeMux()
	routes.HandleFunc("GET /debug/pprof/", pprof.Index)
	routes.HandleFunc("GET /debug/pprof/profile", pprof.Profile)
	routes.HandleFunc("GET /debug/pprof/trace", pprof.Trace)
	return &web{listener: listener, routes: routes}, err
}

func (w *web) run(ctx context.Context) error {
	server := &http.Server{Handler: w.routes, ReadTimeout: webTimeout, WriteTimeout: webTimeout, IdleTimeout: 5 * time.Minute}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(w.listener); !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("serve %s: %w", w.listener.Addr(), err)
	}
	return nil
}
