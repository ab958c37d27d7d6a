package image

import (
	"context"
	"fmt"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/torpor/torpor/internal/registry"
)

const (
	maxConfig = 1 << 20
	maxLayers = 512
	// MaxBootFile bounds a kernel or an initramfs.
	MaxBootFile = 1 << 30
	// diskDir is where a KubeVirt containerDisk has its one file.
	diskDir = "disk"
)

// pull fetches an OCI image. It contacts the registry even for a cached image, because only the
// registry can authorise the pull.
func (s *Store) pull(ctx context.Context, r Request) (name string, err error) {
	ref, err := s.client.Parse(r.Reference)
	if err != nil {
		return "", fmt.Errorf("%w: %w", ErrUnusable, err)
	}
	err = s.client.Use(ctx, registry.Access{Repository: ref.Context(), Keychains: r.Keychains}, func(session *registry.Session) error {
		img, err := remote.Image(ref, session.Options(ctx)...)
		if err != nil {
			return err
		}
		config, err := describe(img)
		if err != nil {
			return err
		}
		name = entryName(ref.Context().RegistryStr(), config.Digest)
		return s.add(ctx, name, r.Size, func(e *entry) error {
			e.Config = config
			if err := unpack(ctx, img, e.path(rootDir), r.Size); err != nil {
				return err
			}
			return e.classify(ctx, r.Size)
		})
	})
	return name, err
}

func describe(img v1.Image) (Config, error) {
	manifest, err := img.Manifest()
	if err != nil {
		return Config{}, err
	}
	if !manifest.Config.MediaType.IsConfig() {
		return Config{}, fmt.Errorf("%w: it is a %.80q, not a container image", ErrUnusable, manifest.Config.MediaType)
	}
	if manifest.Config.Size < 0 || manifest.Config.Size > maxConfig || len(manifest.Layers) > maxLayers {
		return Config{}, fmt.Errorf("%w: it has over %d layers or over %d MiB of configuration", ErrUnusable, maxLayers, maxConfig>>20)
	}
	file, err := img.ConfigFile()
	if err != nil {
		return Config{}, err
	}
	if (file.OS != "" && file.OS != "linux") || (file.Architecture != "" && file.Architecture != "amd64") {
		return Config{}, fmt.Errorf("%w: it is built for %.20q on %.20q, and guests are linux on amd64", ErrUnusable, file.OS, file.Architecture)
	}
	digest, err := img.Digest()
	c := file.Config
	return Config{Digest: digest.String(), Entrypoint: c.Entrypoint, Cmd: c.Cmd, Env: c.Env, Dir: c.WorkingDir, User: c.User, StopSignal: c.StopSignal}, err
}
