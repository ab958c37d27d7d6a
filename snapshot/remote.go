package snapshot

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/torpor/torpor/internal/durable"
	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/internal/sparse"
)

const (
	tag          = "hibernate"
	artifactType = "application/vnd.torpor.snapshot.v1+json"
	// retiredType stands in for a deleted snapshot where a registry deletes nothing.
	retiredType = "application/vnd.torpor.retired.v1+json"
	configType  = "application/vnd.torpor.snapshot.config.v1+json"

	// MaxName is the longest VM name. With the longest prefix it fits the 255
	// bytes that registries allow a repository.
	MaxName   = 150
	maxPrefix = 100
)

// component is one part of a repository's path, as the distribution specification has it.
var component = regexp.MustCompile(`^[a-z0-9]+((\.|_|__|-+)[a-z0-9]+)*$`)

// CheckName says why a VM of this name could not have a repository.
func CheckName(vm string) error {
	if len(vm) > MaxName || !component.MatchString(vm) {
		return fmt.Errorf("%.160q must be up to %d lower-case letters and digits, with '.', '_' or '-' between them", vm, MaxName)
	}
	return nil
}

// Remote keeps the newest snapshot of each VM as <prefix>/<VM name>:hibernate.
type Remote struct {
	prefix string
	client *registry.Client
}

// Stored is a snapshot in a registry.
type Stored struct {
	Snapshot
	// Digest names its manifest.
	Digest string
	// Bytes is the size of its layers.
	Bytes int64

	layers []v1.Descriptor
}

// NewRemote checks prefix, which is host[:port][/path], and makes no call. The
// hosts listed as insecure may be reached by plain HTTP.
func NewRemote(prefix string, insecure []string) (*Remote, error) {
	r := &Remote{prefix: strings.TrimRight(prefix, "/"), client: registry.New(insecure)}
	if strings.Contains(prefix, "://") {
		return nil, fmt.Errorf("%q must be host[:port][/path], without a scheme", prefix)
	}
	// Otherwise guests' memory would go to Docker Hub for want of a dot.
	parts := strings.Split(r.prefix, "/")
	if !strings.ContainsAny(parts[0], ".:") && parts[0] != "localhost" {
		return nil, fmt.Errorf("%q must start with a host name that has a dot or a port", prefix)
	}
	for _, part := range parts[1:] {
		if !component.MatchString(part) || len(r.prefix) > maxPrefix {
			return nil, fmt.Errorf("%q must be up to %d bytes, and its path lower-case letters and digits with '.', '_' or '-' between them", prefix, maxPrefix)
		}
	}
	if _, err := r.tag("vm"); err != nil {
		return nil, fmt.Errorf("%q is not host[:port][/path]: %w", prefix, err)
	}
	return r, nil
}

// Reference is where the named VM's snapshot is kept.
func (r *Remote) Reference(vm string) string { return r.prefix + "/" + vm + ":" + tag }

func (r *Remote) tag(vm string) (name.Reference, error) {
	if err := CheckName(vm); err != nil {
		return nil, err
	}
	return r.client.Parse(r.Reference(vm))
}

// Lookup returns the VM's snapshot with the given digest or, if that is empty,
// the one that its tag names.
func (r *Remote) Lookup(ctx context.Context, vm, digest string) (Stored, error) {
	ref, err := r.tag(vm)
	if err != nil {
		return Stored{}, err
	}
	if digest != "" {
		ref = ref.Context().Digest(digest)
	}
	stored, err := r.lookup(ctx, ref)
	if err != nil {
		return Stored{}, fmt.Errorf("look up %s: %w", ref.Name(), err)
	}
	return stored, nil
}

func (r *Remote) lookup(ctx context.Context, ref name.Reference) (Stored, error) {
	found, err := remote.Get(ref, r.client.Options(ctx)...)
	if registry.IsAbsent(err) {
		return Stored{}, ErrAbsent
	} else if err != nil {
		return Stored{}, err
	}
	var manifest v1.Manifest
	switch err := json.Unmarshal(found.Manifest, &manifest); {
	case err != nil:
		return Stored{}, fmt.Errorf("the answer is not a manifest: %w", err)
	case manifest.ArtifactType == retiredType:
		return Stored{}, ErrAbsent
	case manifest.ArtifactType != artifactType && strings.HasPrefix(manifest.ArtifactType, "application/vnd.torpor."):
		return Stored{}, fmt.Errorf("%w: its type %.80q was %w", ErrUnreadable, manifest.ArtifactType, durable.ErrNewer)
	case manifest.ArtifactType != artifactType:
		return Stored{}, fmt.Errorf("%w: its artifact type is %.80q, which is not Torpor's", ErrUnreadable, manifest.ArtifactType)
	case manifest.Config.Size < 0 || manifest.Config.Size > maxDescription:
		return Stored{}, fmt.Errorf("%w: its description is larger than %d MiB", ErrUnreadable, maxDescription>>20)
	}

	stored := Stored{Digest: found.Digest.String(), layers: manifest.Layers}
	err = r.readBlob(ctx, ref.Context(), manifest.Config, func(blob io.Reader) error {
		data, err := io.ReadAll(blob)
		if err == nil {
			stored.Snapshot, err = decode(data)
		}
		return err
	})
	if err != nil {
		return Stored{}, err
	}
	if len(manifest.Layers) != len(stored.Files) {
		return Stored{}, fmt.Errorf("%w: it has %d layers for %d files", ErrUnreadable, len(manifest.Layers), len(stored.Files))
	}
	for n, layer := range manifest.Layers {
		// No data grows this much by being compressed.
		if layer.MediaType != layerType || layer.Size < 0 || layer.Size > 2*stored.Files[n].Size+1024 {
			return Stored{}, fmt.Errorf("%w: the layer of %s has the wrong type or size", ErrUnreadable, stored.Files[n].Name)
		}
		stored.Bytes += layer.Size
	}
	return stored, nil
}

// readBlob gives read a stream that fails at its end unless it matches the descriptor.
func (r *Remote) readBlob(ctx context.Context, repo name.Repository, want v1.Descriptor, read func(io.Reader) error) error {
	layer, err := remote.Layer(repo.Digest(want.Digest.String()), r.client.Options(ctx)...)
	if err != nil {
		return err
	}
	blob, err := layer.Compressed()
	if err != nil {
		return err
	}
	defer blob.Close()
	limited := &io.LimitedReader{R: blob, N: want.Size + 1}
	if err = read(limited); limited.N == 0 {
		return fmt.Errorf("blob %s is longer than its manifest says", want.Digest)
	}
	return err
}

// Pull replaces dir with a snapshot that Lookup returned. On failure, whatever
// dir held is left as it was.
func (r *Remote) Pull(ctx context.Context, vm string, stored Stored, dir string) error {
	ref, err := r.tag(vm)
	if err != nil {
		return err
	}
	partial := dir + ".partial"
	defer os.RemoveAll(partial)
	if err := errors.Join(os.RemoveAll(partial), os.Mkdir(partial, 0o700)); err != nil {
		return err
	}
	for n, layer := range stored.layers {
		file := stored.Files[n]
		err := sparse.Create(filepath.Join(partial, file.Name), file.Size, func(f *os.File) error {
			return r.readBlob(ctx, ref.Context(), layer, func(blob io.Reader) error { return readLayer(blob, f, file.Size) })
		})
		if err != nil {
			return fmt.Errorf("pull %s of %s: %w", file.Name, ref.Name(), err)
		}
	}
	if err := durable.Write(filepath.Join(partial, descriptionFile), stored.Snapshot); err != nil {
		return err
	}
	if _, err := Open(partial); err != nil {
		return err
	}
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	return durable.Rename(partial, dir)
}
