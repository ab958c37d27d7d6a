package registry

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"iter"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
)

// denialLifetime is how long TagDigest skips a credential that was denied, unless Use succeeds with it
// first.
const denialLifetime = 24 * time.Hour

// Access describes the repository and the permissions that a caller needs.
type Access struct {
	Repository name.Repository
	// Scopes are requested from the token server. The default is to pull from the repository.
	Scopes []string
	// Keychains are tried in order after Docker's configuration and Google's.
	Keychains []authn.Keychain
	// MayCreate retries a pull that gets a 401 with a token for pushing.
	//
	// Quay answers 401 both for a repository that does not exist and for one that the caller may not
	// read. When it is asked for a push token it creates the missing repository, and then answers 404.
	// A caller without permission still gets a 401.
	MayCreate bool
}

// Session is an authenticated connection to one repository.
type Session struct {
	Repository name.Repository
	client     *Client
	transport  http.RoundTripper
}

// Options returns the options with which package remote uses the authenticated connection.
func (s *Session) Options(ctx context.Context) []remote.Option {
	return []remote.Option{remote.WithContext(ctx), remote.WithTransport(s.transport), remote.WithRetryBackoff(remote.Backoff{Steps: 1})}
}

// Use calls use with each credential in turn, until the registry accepts one. It tries anonymous
// access last. Every call logs in again, so a revoked credential stops working at once.
func (c *Client) Use(ctx context.Context, a Access, use func(*Session) error) error {
	if len(a.Scopes) == 0 {
		a.Scopes = []string{a.Repository.Scope(transport.PullScope)}
	}
	var denied, unread error
	for login, err := range c.credentials(ctx, a) {
		if err != nil {
			unread = errors.Join(unread, fmt.Errorf("credentials were left out: %s", err.Error()))
			continue
		}
		denied = c.useAs(ctx, a, login.auth, use)
		if !isDenied(denied) {
			c.denials.drop(login.key)
			return denied
		}
		c.denials.put(login.key, struct{}{}, denialLifetime)
	}
	err := c.useAs(ctx, a, authn.Anonymous, use)
	if isDenied(err) {
		return errors.Join(cmp.Or(denied, err), unread)
	}
	// Some registries tell an anonymous client that a private repository does not exist. If this one
	// requires a login, report the credentials' errors instead.
	if doubt := errors.Join(denied, unread); doubt != nil && IsAbsent(err) {
		if challenge, err := transport.Ping(ctx, a.Repository.Registry, c.transport); err != nil || challenge.Scheme != "" {
			return doubt
		}
	}
	return err
}

func (c *Client) useAs(ctx context.Context, a Access, auth authn.Authenticator, use func(*Session) error) error {
	session, err := c.logIn(ctx, a.Repository, auth, a.Scopes)
	if err != nil {
		return err
	}
	err = use(session)
	if !a.MayCreate || auth == authn.Anonymous || !answered(err, http.StatusUnauthorized) {
		return err
	}
	session, pushErr := c.logIn(ctx, a.Repository, auth, []string{a.Repository.Scope(transport.PushScope)})
	if isDenied(pushErr) {
		return err
	} else if pushErr != nil {
		return pushErr
	}
	return use(session)
}

func (c *Client) logIn(ctx context.Context, repository name.Repository, auth authn.Authenticator, scopes []string) (*Session, error) {
	loggedIn, err := transport.NewWithContext(ctx, repository.Registry, auth, c.sessions, scopes)
	// Some token servers require the action "delete". Quay's rejects that action, and allows deleting
	// with a push token.
	if at := slices.Index(scopes, repository.Scope(transport.DeleteScope)); at >= 0 && answered(err, http.StatusBadRequest) {
		return c.logIn(ctx, repository, auth, slices.Replace(slices.Clone(scopes), at, at+1, repository.Scope(transport.PushScope)))
	}
	if err != nil {
		return nil, err
	}
	return &Session{repository, c, loggedIn}, nil
}

// credential is one way to log in to a repository.
type credential struct {
	auth authn.Authenticator
	key  loginKey
}

// loginKey is the hash of a repository's name and a credential's secrets. What is
// cached under it can be found only by a caller who has those secrets.
type loginKey [sha256.Size]byte

func newLoginKey(repository name.Repository, secrets authn.AuthConfig) loginKey {
	return sha256.Sum256(fmt.Appendf(nil, "%q", []string{
		repository.Name(), secrets.Username, secrets.Password, secrets.Auth, secrets.IdentityToken, secrets.RegistryToken,
	}))
}

// credentials yields each credential that matches the repository, and an error for each keychain that
// cannot be read. It reads keychains lazily, because reading one may fetch a Secret.
func (c *Client) credentials(ctx context.Context, a Access) iter.Seq2[credential, error] {
	return func(yield func(credential, error) bool) {
		for _, keychain := range slices.Concat([]authn.Keychain{authn.DefaultKeychain, &c.google}, a.Keychains) {
			auth, err := authn.Resolve(ctx, keychain, a.Repository)
			if err == nil && auth == authn.Anonymous {
				continue
			}
			var secrets *authn.AuthConfig
			if err == nil {
				secrets, err = authn.Authorization(ctx, auth)
			}
			login := credential{auth: auth}
			if err == nil {
				login.key = newLoginKey(a.Repository, *secrets)
			}
			if !yield(login, err) {
				return
			}
		}
	}
}

func isBearer(challenge *transport.Challenge) bool {
	return strings.EqualFold(challenge.Scheme, "bearer")
}
