package snapshot

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/torpor/torpor/internal/registry"
)

// retiredType is the type of an empty artifact that overwrites a snapshot in a registry which cannot
// delete.
const retiredType = "application/vnd.torpor.retired.v1+json"

// ErrConflict means that a tag holds state that this VM does not descend from.
var ErrConflict = errors.New("the tag holds other state, which is not overwritten")

// ErrImmutable means that the registry will not let a tag be moved.
var ErrImmutable = errors.New("the registry does not let the tag change; turn off immutable tags for this repository")

// Lineage says which snapshots a VM descends from, and may therefore replace.
type Lineage struct {
	// Writer is the VM's own id.
	Writer string
	// Parent is the ID of the snapshot that the VM was started from, if any.
	Parent string
	// Any is true for a tag that no other VM can have.
	Any bool
	// Confirm, unless nil, is called between a push's upload and the move of its tag. An error leaves the tag as it is.
	Confirm func(context.Context) error
}

// superseded returns the tag's snapshot. It returns ErrConflict unless the VM descends from that
// snapshot.
func (by Lineage) superseded(ctx context.Context, s *registry.Session, tag string) (head, error) {
	held, err := readHead(ctx, s, s.Repository.Tag(tag))
	if errors.Is(err, ErrUnreadable) {
		return held, fmt.Errorf("%w: %w", ErrConflict, err)
	} else if errors.Is(err, ErrDamaged) && held.config.ID != "" {
		err = nil
	}
	if c := held.config; err == nil && (c.ID == "" || c.Writer != by.Writer && c.ID != by.Parent) {
		return held, fmt.Errorf("%w: it was saved by machine %.64q at %s", ErrConflict, c.Writer, c.Created.Format(time.RFC3339))
	}
	return held, err
}

func (by Lineage) mayReplace(ctx context.Context, s *registry.Session, tag string) error {
	if by.Any {
		return nil
	}
	if _, err := by.superseded(ctx, s, tag); !errors.Is(err, ErrAbsent) {
		return err
	}
	return nil
}

type rawManifest []byte

func (m rawManifest) RawManifest() ([]byte, error)        { return m, nil }
func (m rawManifest) MediaType() (types.MediaType, error) { return types.OCIManifestSchema1, nil }

func (m rawManifest) digest() string { return fmt.Sprintf("sha256:%x", sha256.Sum256(m)) }

func moveTag(ctx context.Context, s *registry.Session, tag string, manifest v1.Manifest) (rawManifest, error) {
	raw, err := json.Marshal(manifest)
	if err != nil {
		return nil, err
	}
	err = remote.Put(s.Repository.Tag(tag), rawManifest(raw), s.Options(ctx)...)
	if registry.IsImmutable(err) {
		err = fmt.Errorf("%w: %w", ErrImmutable, err)
	}
	return raw, err
}

// Retag moves the VM's tag to the snapshot with the given digest, which must be in the same
// repository.
func (r *Remote) Retag(ctx context.Context, vm, digest string, lineage Lineage) error {
	err := r.use(ctx, vm, transport.PushScope, func(s *registry.Session) error {
		found, err := readHead(ctx, s, s.Repository.Digest(digest))
		err = cmp.Or(err, lineage.mayReplace(ctx, s, r.tagOf(vm)))
		if err != nil {
			return err
		}
		// Give this tag a manifest of its own, so that deleting another tag by digest does not remove
		// it too.
		if r.tag != HibernateTag {
			annotate(&found.manifest, tagAnnotation, r.tag)
			r.label(&found.manifest, vm)
		}
		_, err = moveTag(ctx, s, r.tagOf(vm), found.manifest)
		return err
	})
	if err != nil {
		return fmt.Errorf("tag %s: %w", r.Reference(vm), err)
	}
	return nil
}

// DeletesByTag reports whether the registry supports deleting by tag. It finds out by deleting a tag
// that does not exist.
func (r *Remote) DeletesByTag(ctx context.Context, vm string) (does bool, err error) {
	err = r.use(ctx, vm, transport.DeleteScope, func(s *registry.Session) error {
		err := remote.Delete(s.Repository.Tag("absent-"+rand.Text()), s.Options(ctx)...)
		does = !registry.IsUnsupported(err)
		if !does || registry.IsAbsent(err) {
			return nil
		}
		return err
	})
	return does, err
}

// Retire removes the VM's tag if the VM descends from its snapshot, so that no later pod mistakes that
// for the newest state. Any other snapshot is left alone.
func (r *Remote) Retire(ctx context.Context, vm string, lineage Lineage) error {
	retire := func(s *registry.Session) error {
		return untag(ctx, s, r.tagOf(vm), func() (head, error) { return lineage.superseded(ctx, s, r.tagOf(vm)) })
	}
	if err := r.use(ctx, vm, transport.DeleteScope, retire); err != nil && !errors.Is(err, ErrAbsent) && !errors.Is(err, ErrConflict) {
		return fmt.Errorf("remove the outdated snapshot %s: %w", r.Reference(vm), err)
	}
	return nil
}

// Remove removes the VM's tag whatever it holds, or returns ErrAbsent.
func (r *Remote) Remove(ctx context.Context, vm string) error {
	found := ""
	err := r.use(ctx, vm, transport.DeleteScope, func(s *registry.Session) error {
		return untag(ctx, s, r.tagOf(vm), func() (head, error) {
			held, err := readHead(ctx, s, s.Repository.Tag(r.tagOf(vm)))
			if held.digest == "" || errors.Is(err, ErrAbsent) {
				return held, err
			}
			found = held.digest
			return held, nil
		})
	})
	if err != nil && (found == "" || !errors.Is(err, ErrAbsent)) {
		return fmt.Errorf("remove %s: %w", r.Reference(vm), err)
	}
	return nil
}

// untag removes a tag. It calls look before and after each way of deleting, and stops with look's
// error, which is ErrAbsent once the tag is gone. If nothing deletes the tag, it overwrites it with a
// retired artifact.
func untag(ctx context.Context, s *registry.Session, tag string, look func() (head, error)) error {
	held, err := look()
	if err != nil {
		return err
	}
	// Some registries delete only by tag, some only by digest, and some not at all. The digest is
	// tried second, because that also removes the manifest's other tags.
	for _, target := range []name.Reference{s.Repository.Tag(tag), s.Repository.Digest(held.digest)} {
		if err := remote.Delete(target, s.Options(ctx)...); err != nil && !registry.IsRefused(err) {
			return err
		}
		if _, err := look(); err != nil {
			return err
		}
	}
	empty, err := uploadEmpty(ctx, s)
	if err == nil {
		_, err = moveTag(ctx, s, tag, v1.Manifest{
			SchemaVersion: 2, MediaType: types.OCIManifestSchema1, ArtifactType: retiredType, Config: empty, Layers: []v1.Descriptor{empty},
		})
	}
	return err
}

// uploadEmpty uploads the blob that the OCI image specification has for an artifact without content.
func uploadEmpty(ctx context.Context, s *registry.Session) (empty v1.Descriptor, err error) {
	empty.MediaType = "application/vnd.oci.empty.v1+json"
	empty.Digest, empty.Size, err = s.Upload(ctx, writeAll([]byte("{}")))
	return empty, err
}
