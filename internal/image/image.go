// Package image turns container images into root disks.
//
// An image is converted once for each disk size, and every VM gets a private
// copy. Layers are untrusted, and nothing in them reaches outside the disk.
package image

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/torpor/torpor/internal/durable"
	"github.com/torpor/torpor/internal/process"
	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/internal/sparse"
)

const (
	// keepUnused is how long a converted image stays without a VM made from it.
	keepUnused = 7 * 24 * time.Hour
	maxConfig  = 1 << 20
	maxLayers  = 512
	// cachedSuffix carries the version of the conversion. Anything else is pruned.
	cachedSuffix = ".v1.ext4"
)

// ErrUnusable marks an image that no retry turns into a disk.
var ErrUnusable = errors.New("unusable image")

// Config is what an image says about its command.
type Config struct {
	Digest     string   `json:"digest"`
	Entrypoint []string `json:"entrypoint,omitempty"`
	Cmd        []string `json:"cmd,omitempty"`
	Env        []string `json:"env,omitempty"`
	Dir        string   `json:"dir,omitempty"`
	User       string   `json:"user,omitempty"`
}

// Store is a directory of converted images.
type Store struct {
	dir    string
	client *registry.Client
	mke2fs string

	mu   sync.Mutex
	busy map[string]chan struct{}
	// unusable spares a download that would end as the last did.
	unusable sync.Map
}

// Open clears dir of unfinished work. Only one store may use it at a time.
func Open(dir string, client *registry.Client) (*Store, error) {
	mke2fs, err := exec.LookPath("mke2fs")
	if err != nil {
		return nil, fmt.Errorf("find mke2fs (Debian's e2fsprogs): %w", err)
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	s := &Store{dir: dir, client: client, mke2fs: mke2fs, busy: map[string]chan struct{}{}}
	s.prune(func(name string) bool { return !strings.HasSuffix(name, cachedSuffix) })
	return s, nil
}

// Disk writes the referenced image to path as an ext4 disk of the given size.
// Even a converted image needs its registry's permission.
func (s *Store) Disk(ctx context.Context, reference string, size int64, path string, keychains ...authn.Keychain) (config Config, err error) {
	ref, err := s.client.Parse(reference)
	if err != nil {
		err = fmt.Errorf("%w: %w", ErrUnusable, err)
	} else {
		err = s.client.Use(ctx, registry.Access{Repository: ref.Context(), Keychains: keychains}, func(session *registry.Session) error {
			img, err := remote.Image(ref, session.Options(ctx)...)
			if err == nil {
				config, err = s.disk(ctx, img, size, path)
			}
			return err
		})
	}
	if err != nil {
		return Config{}, fmt.Errorf("image %.256q: %w", reference, err)
	}
	return config, nil
}

func (s *Store) disk(ctx context.Context, img v1.Image, size int64, path string) (Config, error) {
	config, err := describe(img)
	if err != nil {
		return Config{}, err
	}

	name := fmt.Sprintf("%s-%d%s", strings.ReplaceAll(config.Digest, ":", "-"), size, cachedSuffix)
	release, err := s.hold(ctx, name)
	if err != nil {
		return Config{}, err
	}
	defer release()
	if known, ok := s.unusable.Load(name); ok {
		return Config{}, known.(error)
	}
	cached := filepath.Join(s.dir, name)
	if err = os.Chtimes(cached, time.Time{}, time.Now()); errors.Is(err, os.ErrNotExist) {
		s.prune(func(string) bool { return false })
		if err = s.convert(ctx, img, size, cached); errors.Is(err, ErrUnusable) {
			s.unusable.Store(name, err)
		}
	}
	if err != nil {
		return Config{}, err
	}
	return config, sparse.Copy(ctx, path, cached)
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
	return Config{Digest: digest.String(), Entrypoint: c.Entrypoint, Cmd: c.Cmd, Env: c.Env, Dir: c.WorkingDir, User: c.User}, err
}

// hold waits until no one else works on the named file.
func (s *Store) hold(ctx context.Context, name string) (release func(), err error) {
	for {
		s.mu.Lock()
		done, taken := s.busy[name]
		if !taken {
			done = make(chan struct{})
			s.busy[name] = done
		}
		s.mu.Unlock()
		if !taken {
			return func() {
				s.mu.Lock()
				defer s.mu.Unlock()
				delete(s.busy, name)
				close(done)
			}, nil
		}
		select {
		case <-done:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// prune removes what has long gone unused, and whatever is junk. What it cannot
// remove only takes space.
func (s *Store) prune(junk func(name string) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	entries, _ := os.ReadDir(s.dir)
	for _, entry := range entries {
		info, err := entry.Info()
		if err == nil && s.busy[entry.Name()] == nil && (junk(entry.Name()) || time.Since(info.ModTime()) > keepUnused) {
			_ = os.RemoveAll(filepath.Join(s.dir, entry.Name()))
		}
	}
}

func (s *Store) convert(ctx context.Context, img v1.Image, size int64, path string) error {
	work, err := os.MkdirTemp(s.dir, "converting-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(work)
	root, disk := filepath.Join(work, "root"), filepath.Join(work, "disk")
	if err := unpack(ctx, img, root, size); err != nil {
		return err
	}
	if err := sparse.Create(disk, size, func(*os.File) error { return nil }); err != nil {
		return err
	}
	// The file is one hole, so nothing in it needs to be cleared.
	cmd := exec.CommandContext(ctx, s.mke2fs, "-q", "-t", "ext4", "-b", "4096", "-I", "256", "-m", "0",
		"-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard", "-d", root, disk)
	cmd.Env = append(os.Environ(), "LC_ALL=C")
	var said strings.Builder
	cmd.Stdout, cmd.Stderr = &said, &said
	err = process.RunTied(cmd)
	if err != nil && strings.Contains(said.String(), "Could not allocate") {
		return fmt.Errorf("%w: it is too large for a disk of %d MiB; raise ephemeral-storage", ErrUnusable, size>>20)
	} else if err != nil {
		return fmt.Errorf("make a disk of %d MiB: %w: %.400s", size>>20, err, said.String())
	}
	return durable.Rename(disk, path)
}
