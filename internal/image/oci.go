package image

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	securejoin "github.com/cyphar/filepath-securejoin"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/torpor/torpor/internal/durable"
	"github.com/torpor/torpor/internal/process"
	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/internal/sparse"
)

const (
	maxConfig = 1 << 20
	maxLayers = 512
	// MaxBootFile bounds a kernel or an initramfs.
	MaxBootFile = 1 << 30
	// diskDir is where a KubeVirt containerDisk has its one file.
	diskDir = "disk"
)

// pull asks the registry even for an image that is converted, since only it can give permission.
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

// classify finds out how an unpacked image can boot.
func (e *entry) classify(ctx context.Context, size int64) error {
	root := e.path(rootDir)
	// Some name a command that does not exist, to quiet tools that want one.
	runsNothing := len(e.Config.Entrypoint)+len(e.Config.Cmd) == 0 || len(list(root, ".")) == 1
	if disks := list(root, diskDir); len(disks) == 1 && runsNothing {
		if file, info := plainFile(root, diskDir, disks[0].Name()); info != nil {
			e.Disk = true
			return errors.Join(convertDisk(ctx, e.path(rootDir, file), e.path(rawDisk), size), os.RemoveAll(root))
		}
	}
	if _, init := plainFile(root, "sbin/init"); init == nil {
		return nil
	}
	var newest time.Time
	for _, dir := range []string{"boot", "."} {
		for _, file := range list(root, dir) {
			release, isKernel := strings.CutPrefix(file.Name(), "vmlinuz")
			kernel, info := plainFile(root, dir, file.Name())
			if !isKernel || info == nil || info.Size() > MaxBootFile || info.ModTime().Before(newest) {
				continue
			}
			for _, name := range []string{"initrd.img" + release, "initramfs" + release + ".img", "initramfs" + release} {
				if initramfs, found := plainFile(root, dir, name); found != nil && found.Size() <= MaxBootFile {
					e.Kernel, e.Initramfs, newest = kernel, initramfs, info.ModTime()
				}
			}
		}
	}
	return nil
}

// list and plainFile follow links as the guest would.
func list(root, dir string) []fs.DirEntry {
	path, err := securejoin.SecureJoin(root, dir)
	if info, statErr := os.Lstat(path); err != nil || statErr != nil || !info.IsDir() {
		return nil
	}
	entries, _ := os.ReadDir(path)
	return entries
}

// plainFile returns no information for anything else, such as a device.
func plainFile(root string, parts ...string) (within string, info fs.FileInfo) {
	path, err := securejoin.SecureJoin(root, filepath.Join(parts...))
	if err == nil {
		info, err = os.Lstat(path)
	}
	if err != nil || !info.Mode().IsRegular() {
		return "", nil
	}
	return strings.TrimPrefix(path, root), info
}

// format makes an ext4 disk of a tree.
func (s *Store) format(ctx context.Context, root string, size int64, path string) error {
	work, err := os.MkdirTemp(s.dir, "formatting-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(work)
	disk := filepath.Join(work, "disk")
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
		return tooLarge(size)
	} else if err != nil {
		return cmp.Or(checkRoom(disk), fmt.Errorf("make a disk of %d MiB: %w: %.400s", size>>20, err, said.String()))
	}
	return durable.Rename(disk, path)
}

func tooLarge(size int64) error {
	return fmt.Errorf("%w: it is too large for a disk of %d MiB; raise ephemeral-storage", ErrUnusable, size>>20)
}
