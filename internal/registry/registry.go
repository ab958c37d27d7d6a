// Package registry is how the node talks to OCI registries, for images and for
// snapshots alike.
//
// A call waits out throttling for a while, and is otherwise tried once, because
// its caller retries without end and shows each error meanwhile. A transfer has
// no time limit, but one that stalls is ended.
package registry

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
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
}

// Client reaches registries.
type Client struct {
	insecure  []string
	transport http.RoundTripper
	google    googleKeychain
}

// New makes no call.
func New(o Options) *Client {
	if o.Transport == nil {
		o.Transport = newTransport(o.RootCAs, cmp.Or(o.Stall, 5*time.Minute))
	}
	return &Client{insecure: o.Insecure, transport: transport.NewUserAgent(patient{o.Transport}, "torpor")}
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

// Access is what a caller is about to do.
type Access struct {
	Repository name.Repository
	// Scopes are asked of a token server. The default is to pull the repository.
	Scopes []string
	// Keychains are tried in order after Docker's configuration and Google's.
	Keychains []authn.Keychain
}

// Session is a repository that has been logged in to.
type Session struct {
	Repository name.Repository
	transport  http.RoundTripper
}

// Use calls use with one credential after another, until the registry does not
// deny it. Having none comes last.
func (c *Client) Use(ctx context.Context, a Access, use func(*Session) error) error {
	if len(a.Scopes) == 0 {
		a.Scopes = []string{a.Repository.Scope(transport.PullScope)}
	}
	try := func(auth authn.Authenticator) error {
		loggedIn, err := transport.NewWithContext(ctx, a.Repository.Registry, auth, c.transport, a.Scopes)
		if err != nil {
			return err
		}
		return use(&Session{a.Repository, loggedIn})
	}
	var denied, unread error
	for _, keychain := range slices.Concat([]authn.Keychain{authn.DefaultKeychain, &c.google}, a.Keychains) {
		auth, err := authn.Resolve(ctx, keychain, a.Repository)
		if err != nil {
			unread = errors.Join(unread, fmt.Errorf("credentials were left out: %s", err.Error()))
		} else if auth != authn.Anonymous {
			if denied = try(auth); !isDenied(denied) {
				return denied
			}
		}
	}
	err := try(authn.Anonymous)
	if isDenied(err) {
		return errors.Join(cmp.Or(denied, err), unread)
	}
	// Some registries tell a stranger that a private repository does not exist.
	if doubt := errors.Join(denied, unread); doubt != nil && IsAbsent(err) {
		if challenge, err := transport.Ping(ctx, a.Repository.Registry, c.transport); err != nil || challenge.Scheme != "" {
			return doubt
		}
	}
	return err
}

// Options configures a call of package remote.
func (s *Session) Options(ctx context.Context) []remote.Option {
	return []remote.Option{remote.WithContext(ctx), remote.WithTransport(s.transport), remote.WithRetryBackoff(remote.Backoff{Steps: 1})}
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
	// The last is Harbor's.
	return answered(err, http.StatusNotFound) && coded(err, transport.ManifestUnknownErrorCode, transport.NameUnknownErrorCode, "NOT_FOUND")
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
