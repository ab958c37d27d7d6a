package rig

import (
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/torpor/torpor/test/testenv"
)

// Link is a way to the lab's registry that a test can slow down or hold up.
type Link struct {
	// Prefix takes the place of OCI_REGISTRY.
	Prefix string
	// Requests counts those for blobs, and Bytes what the registry has sent.
	Requests, Bytes atomic.Int64

	shape atomic.Pointer[shape]
	hold  atomic.Pointer[func(*http.Request) bool]
}

type shape struct {
	delay time.Duration
	bytes *rate.Limiter
}

// NewLink restarts a node so that its snapshots take a link, until the test ends.
func (r *Rig) NewLink(node string, flags ...string) *Link {
	registry, path, _ := strings.Cut(os.Getenv("OCI_REGISTRY"), "/")
	listener := testenv.Value(new(net.ListenConfig).Listen(r.Ctx, "tcp", Hub+":0"))(r)
	l := &Link{Prefix: listener.Addr().String() + "/" + path}
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: registry})
	proxy.ErrorLog = log.New(io.Discard, "", 0)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		for l.holds(request) && request.Context().Err() == nil {
			time.Sleep(10 * time.Millisecond)
		}
		if strings.Contains(request.URL.Path, "/blobs/") {
			l.Requests.Add(1)
		}
		if s := l.shape.Load(); s != nil {
			time.Sleep(s.delay)
		}
		proxy.ServeHTTP(linkWriter{w, l, request}, request)
	})}
	go func() { _ = server.Serve(listener) }() // It ends with Close.
	r.Cleanup(func() { _ = server.Close() })
	r.RestartNode(node, l.Flags(flags...)...)
	return l
}

// Flags returns those with which a node uses the link, and any more.
func (l *Link) Flags(more ...string) []string {
	link, _, _ := strings.Cut(l.Prefix, "/")
	return append([]string{"--oci-registry=" + l.Prefix, "--insecure-registries=" + link + "," + os.Getenv("TORPOR_INSECURE_REGISTRIES")}, more...)
}

// Shape delays each request, and limits what the registry sends to all of them together. Off ends that.
func (l *Link) Shape(bitsPerSecond float64, delay time.Duration) (off func()) {
	l.shape.Store(&shape{delay, rate.NewLimiter(rate.Limit(bitsPerSecond/8), 64<<10)})
	return func() { l.shape.Store(nil) }
}

// Hold keeps each request waiting for as long as holds returns true for it. With nil, none waits.
func (l *Link) Hold(holds func(*http.Request) bool) { l.hold.Store(&holds) }

func (l *Link) holds(request *http.Request) bool {
	holds := l.hold.Load()
	return holds != nil && *holds != nil && (*holds)(request)
}

type linkWriter struct {
	http.ResponseWriter
	link    *Link
	request *http.Request
}

func (w linkWriter) Write(data []byte) (int, error) {
	if s := w.link.shape.Load(); s != nil {
		// The proxy writes at most 32 KiB at a time.
		if err := s.bytes.WaitN(w.request.Context(), len(data)); err != nil {
			return 0, err
		}
	}
	w.link.Bytes.Add(int64(len(data)))
	return w.ResponseWriter.Write(data)
}
