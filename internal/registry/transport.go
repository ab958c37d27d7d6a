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
	// maxManifest is the manifest size that the OCI distribution specification asks registries to
	// accept.
	maxManifest = 4 << 20
	// A throttled request is retried up to maxThrottled times, and Retry-After is honoured up to
	// maxRetryAfter.
	maxThrottled  = 6
	maxRetryAfter = time.Minute
)

var throttleDelay = backoff.Policy{First: 50 * time.Millisecond, Max: 2 * time.Second}

// ErrHugeManifest is returned when reading a manifest that exceeds the size limit.
var ErrHugeManifest = fmt.Errorf("the manifest is larger than %d MiB", maxManifest>>20)

// newTransport calls control before each connection is made.
func newTransport(roots *x509.CertPool, stall time.Duration, control func(network, address string, socket syscall.RawConn) error) http.RoundTripper {
	dialer := &net.Dialer{Timeout: dialTimeout, Control: control}
	return &http.Transport{
		Proxy: http.ProxyFromEnvironment,
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := dialer.DialContext(ctx, network, address)
			if err != nil {
				return nil, err
			}
			return stallConn{conn, stall}, nil
		},
		TLSClientConfig:     &tls.Config{RootCAs: roots},
		TLSHandshakeTimeout: dialTimeout,
		IdleConnTimeout:     time.Minute,
		MaxIdleConnsPerHost: 16,
	}
}

// notLinkLocal refuses link-local addresses, so that not even a registry that the node's owner has named can
// redirect the node to a cloud's metadata service.
func notLinkLocal(_, address string, _ syscall.RawConn) error {
	if to, err := netip.ParseAddrPort(address); err != nil || to.Addr().Unmap().IsLinkLocalUnicast() {
		return errors.New("the node fetches nothing from a link-local address")
	}
	return nil
}

// stallConn fails when no data has moved in either direction for the stall time.
type stallConn struct {
	net.Conn
	stall time.Duration
}

func (c stallConn) Read(p []byte) (int, error) {
	// This fails only on a closed connection, and then the read fails too.
	_ = c.SetDeadline(time.Now().Add(c.stall))
	return c.Conn.Read(p)
}

func (c stallConn) Write(p []byte) (int, error) {
	_ = c.SetDeadline(time.Now().Add(c.stall))
	return c.Conn.Write(p)
}

// throttleRetrier retries throttled requests. Without it, a transfer of many requests would never get
// past a rate limit.
type throttleRetrier struct{ next http.RoundTripper }

func (p throttleRetrier) RoundTrip(request *http.Request) (*http.Response, error) {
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

// send rewinds the request's body first. After renewing its token, the library resends a request whose
// body has already been read.
func (p throttleRetrier) send(request *http.Request) (response *http.Response, err error) {
	if request.Body != nil && request.GetBody != nil {
		_ = request.Body.Close()
		request = request.Clone(request.Context())
		request.Body, err = request.GetBody()
		if err != nil {
			return nil, err
		}
	}
	return p.next.RoundTrip(request)
}

func retryAfter(header string) time.Duration {
	if date, err := http.ParseTime(header); err == nil {
		return max(time.Until(date), 0)
	}
	// ParseUint returns zero for a missing header, and its maximum for a value that is too large.
	seconds, _ := strconv.ParseUint(header, 10, 16)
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
