// Package registry is how the node talks to OCI registries, for images and for
// snapshots alike.
//
// A call is tried once, because its caller retries without end and shows each
// error meanwhile. A transfer has no time limit, but one that stalls is ended.
package registry

import (
	"context"
	"errors"
	"net"
	"net/http"
	"slices"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
)

const (
	dialTimeout = 15 * time.Second
	// stallTimeout leaves a registry time to store a large blob before it answers.
	stallTimeout = 5 * time.Minute
)

// Client reaches registries with the credentials in Docker's configuration.
type Client struct {
	insecure  []string
	transport http.RoundTripper
}

// New returns a client that may fall back to plain HTTP for the listed
// host:port pairs, as it does for loopback and private IPv4 addresses.
func New(insecure []string) *Client {
	dialer := &net.Dialer{Timeout: dialTimeout}
	return &Client{insecure: insecure, transport: &http.Transport{
		Proxy: http.ProxyFromEnvironment,
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := dialer.DialContext(ctx, network, address)
			if err != nil {
				return nil, err
			}
			return movingConn{conn}, nil
		},
		TLSHandshakeTimeout: dialTimeout,
		IdleConnTimeout:     time.Minute,
		MaxIdleConnsPerHost: 8,
	}}
}

// movingConn fails once nothing has moved in either direction for too long.
type movingConn struct{ net.Conn }

func (c movingConn) Read(p []byte) (int, error) {
	_ = c.SetDeadline(time.Now().Add(stallTimeout)) // Fails only once closed, as the read then does.
	return c.Conn.Read(p)
}

func (c movingConn) Write(p []byte) (int, error) {
	_ = c.SetDeadline(time.Now().Add(stallTimeout))
	return c.Conn.Write(p)
}

// Parse reads a reference as Docker does.
func (c *Client) Parse(text string) (name.Reference, error) {
	ref, err := name.ParseReference(text)
	if err == nil && slices.Contains(c.insecure, ref.Context().RegistryStr()) {
		return name.ParseReference(text, name.Insecure)
	}
	return ref, err
}

// Options configures a call of package remote.
func (c *Client) Options(ctx context.Context) []remote.Option {
	return []remote.Option{
		remote.WithContext(ctx),
		remote.WithTransport(c.transport),
		remote.WithAuthFromKeychain(authn.DefaultKeychain),
		remote.WithUserAgent("torpor"),
		remote.WithRetryBackoff(remote.Backoff{Steps: 1}),
	}
}

// IsAbsent reports whether a registry itself said that a manifest does not
// exist. A bare 404 may come from a proxy that has lost its way, and is not that.
func IsAbsent(err error) bool {
	answer, ok := errors.AsType[*transport.Error](err)
	return ok && answer.StatusCode == http.StatusNotFound && slices.ContainsFunc(answer.Errors, func(d transport.Diagnostic) bool {
		// The last is Harbor's.
		return d.Code == transport.ManifestUnknownErrorCode || d.Code == transport.NameUnknownErrorCode || d.Code == "NOT_FOUND"
	})
}

// IsRefused reports whether a registry understood a request and will not do it.
func IsRefused(err error) bool {
	answer, ok := errors.AsType[*transport.Error](err)
	return ok && !answer.Temporary() && answer.StatusCode/100 == 4
}
