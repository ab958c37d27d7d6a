package snapshot

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"golang.org/x/sync/errgroup"

	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/snapshot/internal/pageindex"
)

// Label is what tells a snapshot from another with the same files.
type Label struct {
	ID, Writer string
	Created    time.Time
	Machine    json.RawMessage
}

// NewID returns an ID that no other snapshot has.
func NewID() string { return rand.Text() }

func (l Label) on(files []File) Snapshot {
	return Snapshot{Version: version, ID: l.ID, Writer: l.Writer, Created: l.Created.UTC(), Machine: l.Machine, Files: files}
}

// Derive moves the VM's tag to a new snapshot that has the files of a stored one, which is in the repository of the VM
// from. It needs no local files, and sends only a description unless the registry cannot mount a blob.
func (r *Remote) Derive(ctx context.Context, from string, source Stored, vm string, label Label, lineage Lineage) (Stored, error) {
	stored, err := r.derive(ctx, from, source, vm, label, lineage)
	if registry.LacksBlob(err) {
		err = fmt.Errorf("%w: a blob is missing", ErrDamaged)
	}
	if err != nil {
		return Stored{}, fmt.Errorf("make %s from a snapshot of %s: %w", r.Reference(vm), from, err)
	}
	return stored, nil
}

func (r *Remote) derive(ctx context.Context, from string, source Stored, vm string, label Label, lineage Lineage) (stored Stored, err error) {
	origin, err := r.access(from, transport.PullScope)
	if err != nil {
		return stored, err
	}
	h := head{config: describe(label.on(source.Files), source.DataBytes/pageSize, source.maps(), source.packs)}
	h.config.Prefetch = source.prefetch
	_, sealed, err := h.config.seal(source.key)
	if err != nil {
		return stored, err
	}
	err = r.use(ctx, vm, transport.PushScope, func(s *registry.Session) error {
		described := pageindex.Blob{Key: source.Key}
		var preparing errgroup.Group
		preparing.SetLimit(r.requests)
		preparing.Go(func() error { return lineage.mayReplace(ctx, s, r.tagOf(vm)) })
		preparing.Go(func() (err error) {
			described.Digest, described.Size, err = s.Upload(ctx, writeAll(sealed))
			return err
		})
		for _, blob := range source.layers {
			preparing.Go(func() error { return r.bring(ctx, s, from, origin.Repository, blob) })
		}
		if err := preparing.Wait(); err != nil {
			return err
		}
		h.manifest = h.config.manifest(described)
		// A registry may delete only by digest, so no two tags may share a manifest.
		if r.tag != HibernateTag {
			annotate(&h.manifest, tagAnnotation, r.tag)
		}
		r.label(&h.manifest, vm)
		if stored, err = h.check(source.key); err != nil {
			return err
		}
		raw, err := moveTag(ctx, s, r.tagOf(vm), h.manifest)
		stored.Digest = raw.digest()
		return err
	}, origin.Scopes...)
	return stored, err
}

// bring makes sure that the session's repository has a blob of another, or of the same one.
func (r *Remote) bring(ctx context.Context, s *registry.Session, from string, origin name.Repository, blob pageindex.Blob) error {
	if mounted, err := s.Mount(ctx, origin, blob.Digest, blob.Size); mounted || err != nil {
		return err
	}
	_, _, err := s.Upload(ctx, func(w io.Writer) error {
		return r.use(ctx, from, transport.PullScope, func(source *registry.Session) error {
			return source.Read(ctx, blob.Digest, blob.Size, func(content io.Reader) error {
				_, err := io.Copy(w, content)
				return err
			}, isMalformed)
		})
	})
	return err
}
