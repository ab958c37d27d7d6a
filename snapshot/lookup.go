package snapshot

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"golang.org/x/sync/errgroup"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/snapshot/internal/pageindex"
)

// ErrDamaged marks a snapshot with a blob that is missing from the registry or does not match its
// digest. A later attempt may succeed.
var ErrDamaged = registry.ErrDamaged

const cocoonTypes = "application/vnd.cocoonstack.snapshot."

var errCocoon = fmt.Errorf("%w: it is in vk-cocoon's format, which only a vk-cocoon node can resume, and Torpor leaves it as it is", ErrUnreadable)

// Lookup returns the VM's snapshot with the given digest, or the one that its tag names if digest is
// empty. With ErrDamaged only the result's ID and Writer are set, and with ErrUnreadable only its Key.
func (r *Remote) Lookup(ctx context.Context, vm, digest string) (stored Stored, err error) {
	access, err := r.access(vm, transport.PullScope)
	if err != nil {
		return stored, fmt.Errorf("look up %s: %w", r.Reference(vm), err)
	}
	// Without MayCreate, Quay answers 401 for a new VM instead of saying that it has no snapshot.
	access.MayCreate = true
	err = r.client.Use(ctx, access, func(s *registry.Session) error {
		var ref name.Reference = s.Repository.Tag(r.tagOf(vm))
		if digest != "" {
			ref = s.Repository.Digest(digest)
		}
		h, err := readHead(ctx, s, ref)
		stored = Stored{}
		if errors.Is(err, ErrDamaged) {
			stored.ID, stored.Writer = h.config.ID, h.config.Writer
		}
		if err != nil {
			return err
		}
		ring, err := r.readingKeys(ctx)
		if err != nil {
			return err
		}
		stored, err = h.open(ring)
		if err != nil {
			stored = Stored{Key: h.config.Key}
		}
		return unreadable(err)
	})
	if err != nil {
		return stored, fmt.Errorf("look up %s: %w", r.Reference(vm), err)
	}
	return stored, nil
}

func unreadable(err error) error {
	if err == nil || errors.Is(err, ErrUnreadable) {
		return err
	}
	return fmt.Errorf("%w: %w", ErrUnreadable, err)
}

// head is an artifact's manifest and config, which can be read without a key.
type head struct {
	digest   string
	manifest v1.Manifest
	config   config
}

func readHead(ctx context.Context, s *registry.Session, ref name.Reference) (head, error) {
	found, err := remote.Get(ref, s.Options(ctx)...)
	switch {
	case registry.IsAbsent(err):
		return head{}, absence{err}
	case errors.Is(err, registry.ErrHugeManifest):
		return head{}, unreadable(err)
	case err != nil:
		return head{}, err
	}
	h := head{digest: found.Digest.String()}
	if err := json.Unmarshal(found.Manifest, &h.manifest); err != nil {
		return h, fmt.Errorf("the answer is not a manifest: %w", err)
	}
	switch kind, size := h.manifest.ArtifactType, h.manifest.Config.Size; {
	case kind == retiredType:
		return h, ErrAbsent
	case strings.HasPrefix(kind, cocoonTypes), strings.HasPrefix(string(h.manifest.Config.MediaType), cocoonTypes):
		return h, errCocoon
	case !strings.HasPrefix(kind, "application/vnd.torpor."):
		return h, unreadable(fmt.Errorf("its artifact type is %.80q, which is not Torpor's", kind))
	case kind != artifactType && kind != typeOf(oldestVersion):
		return h, unreadable(fmt.Errorf("its type %.80q is unknown, and may have been %w", kind, durable.ErrNewer))
	case size < 0 || size > maxDescription:
		return h, unreadable(fmt.Errorf("its description is larger than %d MiB", maxDescription>>20))
	}
	h.config.ID, h.config.Writer = h.manifest.Annotations[idAnnotation], h.manifest.Annotations[writerAnnotation]
	var data []byte
	err = s.Read(ctx, h.manifest.Config.Digest, h.manifest.Config.Size, func(blob io.Reader) (err error) {
		data, err = io.ReadAll(blob)
		return err
	}, isMalformed)
	if err != nil {
		return h, err
	}
	h.config, err = durable.Decode[config](data, artifactVersion)
	return h, unreadable(err)
}

// absence is ErrAbsent together with the registry's response. The registry client needs that response,
// because it distrusts a 404 that was given to an anonymous request.
type absence struct{ answer error }

func (absence) Error() string     { return ErrAbsent.Error() }
func (a absence) Unwrap() []error { return []error{ErrAbsent, a.answer} }

// Confirm returns ErrDamaged unless the registry has every blob of a snapshot that Lookup returned.
// Unlike Verify, it downloads none of them.
func (r *Remote) Confirm(ctx context.Context, vm string, stored Stored) error {
	err := r.use(ctx, vm, transport.PullScope, func(s *registry.Session) error {
		lost, err := lacking(ctx, r.requests, stored.layers, func(b pageindex.Blob) (bool, error) { return s.Has(ctx, b.Digest, b.Size) })
		if err == nil && len(lost) > 0 {
			err = fmt.Errorf("%w: blob %s is missing", ErrDamaged, lost[0].Digest)
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("confirm %s: %w", r.Reference(vm), err)
	}
	return nil
}

// lacking returns the blobs for which has returns false. It checks them in parallel.
func lacking(ctx context.Context, requests int, blobs []pageindex.Blob, has func(pageindex.Blob) (bool, error)) ([]pageindex.Blob, error) {
	asking, ctx := errgroup.WithContext(ctx)
	asking.SetLimit(requests)
	lost := slices.Clone(blobs)
	for n, blob := range blobs {
		asking.Go(func() error {
			if err := ctx.Err(); err != nil {
				return err
			}
			held, err := has(blob)
			if held {
				lost[n] = pageindex.Blob{}
			}
			return err
		})
	}
	err := asking.Wait()
	return slices.DeleteFunc(lost, func(b pageindex.Blob) bool { return b == pageindex.Blob{} }), err
}
