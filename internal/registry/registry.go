// Package registry is how the node talks to OCI registries, for images and for
// snapshots alike.
//
// A call waits out throttling for a while, and is otherwise tried once, because
// its caller retries without end and shows each error meanwhile. A transfer has
// no time limit, but one that stalls is ended.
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

// Options may all be left out.
type Options struct {
	// Insecure lists the host:port pairs that may use plain HTTP, as loopback and
	// private IPv4 addresses may.
	Insecure []string
	// RootCAs replaces the host's.
	RootCAs *x509.CertPool
	// Stall is how long nothing may move. The default leaves a registry time to
	// store a large blob before it answers.
	Stall time.Duration
	// Transport, unless nil, takes the place of the network.
	Transport http.RoundTripper
	// Trusted says that the administrator chose the registries, and no pod.
	Trusted bool
}

// Client reaches registries.
type Client struct {
	insecure []string
	// transport waits out throttling. sessions also follows blobs to private stores, and polling does neither.
	transport, sessions, polling http.RoundTripper
	google                       googleKeychain

	// chunks has the size in which each host that needs it takes uploads.
	chunks cache[string, int]
	// Only TagDigest reads these: each host's answer to a ping, tokens for pulling, and credentials that were denied.
	challenges cache[string, *transport.Challenge]
	tokens     cache[loginKey, authn.Authenticator]
	denials    cache[loginKey, struct{}]
}

// New makes no call.
func New(o Options) *Client {
	if o.Transport == nil {
		o.Transport = newTransport(o.RootCAs, cmp.Or(o.Stall, 5*time.Minute))
	}
	named := func(t http.RoundTripper) http.RoundTripper { return transport.NewUserAgent(t, "torpor") }
	return &Client{
		insecure: o.Insecure, transport: named(patient{o.Transport}), sessions: named(privateStores{patient{o.Transport}, o.Trusted}), polling: named(o.Transport),
	}
}

// Transport is for other downloads, which then have the same authorities and limits.
func (c *Client) Transport() http.RoundTripper { return c.transport }

// Parse reads a reference as Docker does.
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

// IsAbsent reports whether a registry itself said that a manifest does not
// exist. A bare 404 may come from a proxy that has lost its way, and is not that.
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

// IsUnsupported reports whether it does no such thing for anyone.
func IsUnsupported(err error) bool {
	return answered(err, http.StatusBadRequest, http.StatusMethodNotAllowed)
}

// LacksRepository reports whether a registry said that it does not have the repository.
func LacksRepository(err error) bool { return coded(err, transport.NameUnknownErrorCode) }

// IsImmutable reports whether a registry refused to change a tag because it is immutable. There is no
// standard code for that, but each of Quay, ECR, Harbor and Artifact Registry uses the word.
func IsImmutable(err error) bool {
	answer, ok := errors.AsType[*transport.Error](err)
	return ok && slices.ContainsFunc(answer.Errors, func(d transport.Diagnostic) bool { return strings.Contains(strings.ToLower(d.String()), "immutab") })
}
