// Package registry is the node's client for OCI registries, for both images and snapshots.
//
// A request is retried for a while if it is throttled. Other failures are returned at once, because
// callers retry without limit and report each error in the meantime. A transfer has no time limit, but
// fails if it stalls.
package registry

import (
	"cmp"
	"crypto/x509"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
)

// Options configure a Client. All of them are optional.
type Options struct {
	// Insecure lists the host:port pairs that may use plain HTTP. Loopback always may.
	Insecure []string
	// ExtraCAs has certificate authorities in PEM form, which are trusted beside the host's.
	ExtraCAs string
	// Stall is how long a connection may go without progress. The default gives a registry time to
	// commit a large blob before it answers.
	Stall time.Duration
	// Transport, if set, carries every request in place of the default transport.
	Transport http.RoundTripper
	// Trusted is true if the administrator chose the registries, rather than a pod.
	Trusted bool
	// Fence, if set, limits where the default transport connects to.
	Fence *Fence
}

// Client talks to registries. It is safe for concurrent use.
type Client struct {
	insecure []string
	// transport retries throttled requests. sessions also follows blob redirects to private stores.
	// polling does neither. downloads is like transport, and may use plain HTTP.
	transport, sessions, polling, downloads http.RoundTripper
	google                                  googleKeychain

	// chunks holds the chunk size for each host that needs chunked uploads.
	chunks cache[string, int]
	// These caches are read only by TagDigest. They hold each host's answer to a ping, pull tokens,
	// and credentials that were denied.
	challenges cache[string, *transport.Challenge]
	tokens     cache[loginKey, authn.Authenticator]
	denials    cache[loginKey, struct{}]
}

// New returns a client. It does not contact any registry.
func New(o Options) *Client {
	base := o.Transport
	if base == nil {
		stall, roots := cmp.Or(o.Stall, 5*time.Minute), trusted(o.ExtraCAs)
		base = newTransport(roots, stall, notLinkLocal)
		if o.Fence != nil {
			base = fenced{Fence: *o.Fence, free: base, guarded: newTransport(roots, stall, o.Fence.control)}
		}
	}
	named := func(t http.RoundTripper) http.RoundTripper { return transport.NewUserAgent(t, "torpor") }
	secure := tlsOnly{base, o.Insecure}
	return &Client{
		insecure:  o.Insecure,
		transport: named(throttleRetrier{secure}),
		sessions:  named(privateStores{throttleRetrier{secure}, o.Trusted}),
		polling:   named(secure),
		downloads: named(throttleRetrier{base}),
	}
}

// trusted returns nil for the host's authorities alone.
func trusted(extra string) *x509.CertPool {
	if extra == "" {
		return nil
	}
	pool, err := x509.SystemCertPool()
	if err != nil {
		pool = x509.NewCertPool()
	}
	pool.AppendCertsFromPEM([]byte(extra))
	return pool
}

// Downloads returns a transport for files that are not in a registry. It has the client's certificate authorities and limits.
func (c *Client) Downloads() http.RoundTripper { return c.downloads }

// Parse parses an image reference as Docker does.
func (c *Client) Parse(text string) (name.Reference, error) {
	ref, err := name.ParseReference(text)
	if err == nil && slices.Contains(c.insecure, ref.Context().RegistryStr()) {
		return name.ParseReference(text, name.Insecure)
	}
	return ref, err
}

func answered(err error, statuses ...int) bool {
	answer, ok := errors.AsType[*transport.Error](err)
	return ok && slices.Contains(statuses, answer.StatusCode)
}

func coded(err error, codes ...transport.ErrorCode) bool {
	answer, ok := errors.AsType[*transport.Error](err)
	return ok && slices.ContainsFunc(answer.Errors, func(d transport.Diagnostic) bool { return slices.Contains(codes, d.Code) })
}

func isDenied(err error) bool { return answered(err, http.StatusUnauthorized, http.StatusForbidden) }

// IsAbsent reports whether the registry itself said that a manifest does not exist. A 404 without an
// error code does not count, because it may come from a misconfigured proxy.
func IsAbsent(err error) bool {
	// NOT_FOUND is Harbor's code, and TAG_EXPIRED is Quay's for a tag that was deleted.
	return answered(err, http.StatusNotFound) && coded(err, transport.ManifestUnknownErrorCode, transport.NameUnknownErrorCode, "NOT_FOUND", "TAG_EXPIRED")
}

// LacksBlob reports whether a registry said that it does not have a blob.
func LacksBlob(err error) bool {
	return coded(err, transport.BlobUnknownErrorCode, transport.ManifestBlobUnknownErrorCode)
}

// IsRefused reports whether a registry understood a request and will not do it.
func IsRefused(err error) bool {
	answer, ok := errors.AsType[*transport.Error](err)
	return ok && !answer.Temporary() && answer.StatusCode/100 == 4
}

// IsUnsupported reports whether a registry does not support the request at all.
func IsUnsupported(err error) bool {
	return answered(err, http.StatusBadRequest, http.StatusMethodNotAllowed)
}

// LacksRepository reports whether a registry said that it does not have the repository.
func LacksRepository(err error) bool { return coded(err, transport.NameUnknownErrorCode) }

// IsImmutable reports whether a registry refused to change a tag because it is immutable. There is no
// standard code for that, but Quay, ECR, Harbor and Artifact Registry all use the word in their
// message.
func IsImmutable(err error) bool {
	answer, ok := errors.AsType[*transport.Error](err)
	return ok && slices.ContainsFunc(answer.Errors, func(d transport.Diagnostic) bool { return strings.Contains(strings.ToLower(d.String()), "immutab") })
}
