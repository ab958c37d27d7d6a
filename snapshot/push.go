package snapshot

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/partial"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/torpor/torpor/internal/registry"
)

// ErrConflict means that a tag holds state that this VM does not descend from.
var ErrConflict = errors.New("the tag holds other state, which is not overwritten")

// Lineage says which snapshots a machine has run past, and so may replace.
type Lineage struct {
	// Writer is the machine itself.
	Writer string
	// Parent is the ID of the snapshot from which it was started, if any.
	Parent string
}

// superseded returns the tag's snapshot, if there is one and the lineage has run past it.
func (r *Remote) superseded(ctx context.Context, ref name.Reference, by Lineage) (Stored, error) {
	held, err := r.lookup(ctx, ref)
	if errors.Is(err, ErrUnreadable) {
		return Stored{}, fmt.Errorf("%w: %w", ErrConflict, err)
	}
	if err == nil && held.Writer != by.Writer && held.ID != by.Parent {
		return Stored{}, fmt.Errorf("%w: it was saved by machine %q at %s", ErrConflict, held.Writer, held.Created.Format(time.RFC3339))
	}
	return held, err
}

// Push uploads the snapshot in dir, and then moves the VM's tag to it.
func (r *Remote) Push(ctx context.Context, vm, dir string, lineage Lineage) (Stored, error) {
	ref, err := r.tag(vm)
	if err != nil {
		return Stored{}, err
	}
	stored, err := r.push(ctx, ref, dir, lineage)
	if err != nil {
		return Stored{}, fmt.Errorf("push %s: %w", ref.Name(), err)
	}
	return stored, nil
}

func (r *Remote) push(ctx context.Context, ref name.Reference, dir string, lineage Lineage) (Stored, error) {
	s, err := Open(dir)
	if err != nil {
		return Stored{}, err
	}
	// Asked before the upload to save its cost, and after because it takes long.
	mayReplace := func() error {
		if _, err := r.superseded(ctx, ref, lineage); !errors.Is(err, ErrAbsent) {
			return err
		}
		return nil
	}
	if err := mayReplace(); err != nil {
		return Stored{}, err
	}

	stored := Stored{Snapshot: s}
	for _, file := range s.Files {
		layer, err := r.pushFile(ctx, ref.Context(), dir, file)
		if err != nil {
			return Stored{}, fmt.Errorf("%s: %w", file.Name, err)
		}
		stored.layers, stored.Bytes = append(stored.layers, layer), stored.Bytes+layer.Size
	}
	description, err := json.Marshal(s)
	if err != nil {
		return Stored{}, err
	}
	config, err := r.pushBlob(ctx, ref.Context(), static.NewLayer(description, configType))
	if err != nil {
		return Stored{}, err
	}
	if err := mayReplace(); err != nil {
		return Stored{}, err
	}
	stored.Digest, err = r.putManifest(ctx, ref, v1.Manifest{
		ArtifactType: artifactType,
		Config:       config,
		Layers:       stored.layers,
		Annotations:  map[string]string{"org.opencontainers.image.created": s.Created.Format(time.RFC3339)},
	})
	return stored, err
}

func (r *Remote) pushFile(ctx context.Context, repo name.Repository, dir string, file File) (v1.Descriptor, error) {
	staged, err := stageLayer(ctx, filepath.Join(dir, file.Name), file.Size)
	if err != nil {
		return v1.Descriptor{}, err
	}
	defer staged.file.Close()
	layer, err := partial.CompressedToLayer(staged)
	if err != nil {
		return v1.Descriptor{}, err
	}
	descriptor, err := r.pushBlob(ctx, repo, layer)
	descriptor.Annotations = map[string]string{"org.opencontainers.image.title": file.Name}
	return descriptor, err
}

// pushBlob sends nothing that the repository already has.
func (r *Remote) pushBlob(ctx context.Context, repo name.Repository, blob v1.Layer) (v1.Descriptor, error) {
	descriptor, err := partial.Descriptor(blob)
	if err != nil {
		return v1.Descriptor{}, err
	}
	return *descriptor, remote.WriteLayer(repo, blob, r.client.Options(ctx)...)
}

type rawManifest []byte

func (m rawManifest) RawManifest() ([]byte, error)        { return m, nil }
func (m rawManifest) MediaType() (types.MediaType, error) { return types.OCIManifestSchema1, nil }

func (r *Remote) putManifest(ctx context.Context, ref name.Reference, manifest v1.Manifest) (string, error) {
	manifest.SchemaVersion, manifest.MediaType = 2, types.OCIManifestSchema1
	raw, err := json.Marshal(manifest)
	if err != nil {
		return "", err
	}
	digest, err := partial.Digest(rawManifest(raw))
	if err != nil {
		return "", err
	}
	return digest.String(), remote.Put(ref, rawManifest(raw), r.client.Options(ctx)...)
}

// Retire removes the VM's tag if the lineage has run past it, so that no later
// pod mistakes it for the newest state. Any other snapshot stays.
func (r *Remote) Retire(ctx context.Context, vm string, lineage Lineage) error {
	ref, err := r.tag(vm)
	if err == nil {
		err = r.retire(ctx, ref, lineage)
	}
	if err != nil && !errors.Is(err, ErrAbsent) && !errors.Is(err, ErrConflict) {
		return fmt.Errorf("remove the outdated snapshot %s: %w", r.Reference(vm), err)
	}
	return nil
}

func (r *Remote) retire(ctx context.Context, ref name.Reference, lineage Lineage) error {
	held, err := r.superseded(ctx, ref, lineage)
	if err != nil {
		return err
	}
	// Some registries delete only by digest, some only by tag, and some not at all.
	for _, target := range []name.Reference{ref.Context().Digest(held.Digest), ref} {
		if err := remote.Delete(target, r.client.Options(ctx)...); err != nil && !registry.IsRefused(err) {
			return err
		}
		if _, err := r.superseded(ctx, ref, lineage); err != nil {
			return err
		}
	}
	empty, err := r.pushBlob(ctx, ref.Context(), static.NewLayer([]byte("{}"), "application/vnd.oci.empty.v1+json"))
	if err == nil {
		_, err = r.putManifest(ctx, ref, v1.Manifest{ArtifactType: retiredType, Config: empty, Layers: []v1.Descriptor{empty}})
	}
	return err
}
