package registry

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"path"
	"strconv"
	"syscall"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
)

const (
	dialTimeout = 15 * time.Second
	// maxManifest is what the distribution specification asks registries to take.
	maxManifest = 4 << 20
	// A throttled request is repeated so often, and waits at most so long each time.
	maxThrottled  = 6
	maxRetryAfter = time.Minute
)

var throttleDelay = backoff.Policy{First: 50 * time.Millisecond, Max: 2 * time.Second}

// ErrHugeManifest ends the reading of one.
var ErrHugeManifest = fmt.Errorf("the manifest is larger than %d MiB", maxManifest>>20)

func newTransport(roots *x509.CertPool, stall time.Duration) http.RoundTripper {
	dialer := &net.Dialer{Timeout: dialTimeout, Control: notLinkLocal}
	return &http.Transport{
		Proxy: http.ProxyFromEnvironment,
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := dialer.DialContext(ctx, network, address)
			if err != nil {
				return nil, err
			}
			return movingConn{conn, stall}, nil
		},
		TLSClientConfig:     &tls.Config{RootCAs: roots},
		TLSHandshakeTimeout: dialTimeout,
		IdleConnTimeout:     time.Minute,
		MaxIdleConnsPerHost: 16,
	}
}

// notLinkLocal keeps a name in a pod from leading the node to a cloud's metadata service.
func notLinkLocal(_, address string, _ syscall.RawConn) error {
	if to, err := netip.ParseAddrPort(address); err != nil || to.Addr().Unmap().IsLinkLocalUnicast() {
		return errors.New("the node fetches nothing from a link-local address")
	}
	return nil
}

// movingConn fails once nothing has moved in either direction for too long.
type movingConn struct {
	net.Conn
	stall time.Duration
}

func (c movingConn) Read(p []byte) (int, error) {
	_ = c.SetDeadline(time.Now().Add(c.stall)) // Fails only once closed, as the read then does.
	return c.Conn.Read(p)
}

func (c movingConn) Write(p []byte) (int, error) {
	_ = c.SetDeadline(time.Now().Add(c.stall))
	return c.Conn.Write(p)
}

// patient repeats a throttled request, since a transfer of many requests would
// otherwise never get past a rate limit.
type patient struct{ next http.RoundTripper }

func (p patient) RoundTrip(request *http.Request) (*http.Response, error) {
	ctx := request.Context()
	for attempt := 0; ; attempt++ {
		response, err := p.send(request)
		if err != nil {
			return nil, err
		}
		if response.StatusCode != http.StatusTooManyRequests || attempt == maxThrottled || request.Body != nil && request.GetBody == nil {
			if path.Base(path.Dir(request.URL.Path)) == "manifests" {
				response.Body = manifestBody{http.MaxBytesReader(nil, response.Body, maxManifest)}
			}
			return response, nil
		}
		_ = response.Body.Close()
		select {
		case <-time.After(min(retryAfter(response.Header.Get("Retry-After")), maxRetryAfter) + throttleDelay.Delay(attempt)):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// send starts the body afresh. The library repeats a request after renewing its
// token, with a body that has been read.
func (p patient) send(request *http.Request) (response *http.Response, err error) {
	if request.Body != nil && request.GetBody != nil {
		_ = request.Body.Close()
		request = request.Clone(request.Context())
		if request.Body, err = request.GetBody(); err != nil {
			return nil, err
		}
	}
	return p.next.RoundTrip(request)
}

func retryAfter(header string) time.Duration {
	if date, err := http.ParseTime(header); err == nil {
		return max(time.Until(date), 0)
	}
	seconds, _ := strconv.ParseUint(header, 10, 16) // Zero if absent, and the most if too large.
	return time.Duration(seconds) * time.Second
}

type manifestBody struct{ io.ReadCloser }

func (b manifestBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if _, huge := errors.AsType[*http.MaxBytesError](err); huge {
		err = ErrHugeManifest
	}
	return n, err
}
