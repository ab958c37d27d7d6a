package snapshot

import (
	"context"
	"errors"
	"io"
	"sync/atomic"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"

	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/snapshot/internal/partial"
)

// pagerStall is how long a connection of a pager may go without progress. A guest may be waiting for it.
const pagerStall = 15 * time.Second

// Access is what another process needs to fill a directory. It holds secrets.
type Access struct {
	Prefix   string
	Layout   Layout
	Insecure []string
	ExtraCAs string
	Requests int
	// Keys is the text of a key file, or empty without encryption.
	Keys string
	// Logins are the caller's. Those of Docker's configuration are not among them, since the other process finds them itself.
	Logins []authn.AuthConfig
}

// AccessFor returns the access to the snapshot that dir lacks pages of.
func (r *Remote) AccessFor(ctx context.Context, dir string) (Access, error) {
	a := r.settings
	source, err := partial.ReadSource(dir)
	if err != nil {
		return a, err
	}
	ref, err := r.parse(source.Name)
	if err != nil {
		return a, err
	}
	if source.Key != "" && r.keys != nil {
		a.Keys, err = r.keys(ctx)
	}
	for _, keychain := range r.caller.Keychains {
		// A credential that cannot be read may not be the one that is needed. If it is, the pull says so.
		if auth, err := authn.Resolve(ctx, keychain, ref.Context()); err == nil && auth != authn.Anonymous {
			if login, err := authn.Authorization(ctx, auth); err == nil {
				a.Logins = append(a.Logins, *login)
			}
		}
	}
	return a, err
}

// Open returns a remote with the access.
func (a Access) Open() (*Remote, error) {
	o := Options{Layout: a.Layout, Insecure: a.Insecure, ExtraCAs: a.ExtraCAs, Requests: a.Requests, stall: pagerStall}
	if a.Keys != "" {
		o.Keys = func(context.Context) (string, error) { return a.Keys, nil }
	}
	r, err := OpenRemote(a.Prefix, o)
	if err != nil {
		return nil, err
	}
	for _, login := range a.Logins {
		r.caller.Keychains = append(r.caller.Keychains, fixedLogin(login))
	}
	return r, nil
}

type fixedLogin authn.AuthConfig

func (l fixedLogin) Resolve(authn.Resource) (authn.Authenticator, error) {
	return authn.FromConfig(authn.AuthConfig(l)), nil
}

// lastingSession is a blobReader that stays logged in until a request fails.
type lastingSession struct {
	name    string
	connect func() (*Remote, error)
	current atomic.Pointer[registry.Session]
}

func (l *lastingSession) use(ctx context.Context, do func(*registry.Session) error) error {
	if s := l.current.Load(); s != nil {
		err := do(s)
		if err != nil && !errors.Is(err, ErrDamaged) {
			l.current.CompareAndSwap(s, nil)
		}
		return err
	}
	remote, err := l.connect()
	if err != nil {
		return err
	}
	return remote.use(ctx, l.name, transport.PullScope, func(s *registry.Session) error {
		err := do(s)
		if err == nil {
			l.current.Store(s)
		}
		return err
	})
}

func (l *lastingSession) Read(ctx context.Context, digest v1.Hash, size int64, read func(io.Reader) error, blames func(error) bool) error {
	return l.use(ctx, func(s *registry.Session) error { return s.Read(ctx, digest, size, read, blames) })
}

func (l *lastingSession) ReadRange(ctx context.Context, digest v1.Hash, offset, length int64, read func(io.Reader) error) error {
	return l.use(ctx, func(s *registry.Session) error { return s.ReadRange(ctx, digest, offset, length, read) })
}
