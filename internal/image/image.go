// Package image turns container images and disk images into root disks.
//
// An image is fetched and converted once for each digest, and every VM gets a private copy. Images are
// untrusted: nothing in one can write outside its disk, and no host file that one names is opened.
package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"

	"github.com/torpor/torpor/internal/base/filetree"
	"github.com/torpor/torpor/internal/base/locks"
	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/registry"
)

// ErrUnusable marks an image that cannot be turned into a disk. Retrying does not help.
var ErrUnusable = errors.New("unusable image")

// Boot is how a VM starts.
type Boot string

const (
	// Container boots the node's guest kernel, with torpor-guest as init.
	Container Boot = "container"
	// Kernel boots the image's own kernel and init.
	Kernel Boot = "kernel"
	// Firmware boots a disk image through UEFI firmware.
	Firmware Boot = "firmware"
)

// Pull is an image pull policy, as in Kubernetes.
type Pull string

// These are the pull policies. The empty one means Always.
const (
	Always       Pull = "Always"
	IfNotPresent Pull = "IfNotPresent"
	Never        Pull = "Never"
)

// Config is the metadata of an image.
type Config struct {
	Digest string `json:"digest"`
	// Boot is empty for a container.
	Boot       Boot     `json:"boot,omitempty"`
	Entrypoint []string `json:"entrypoint,omitempty"`
	Cmd        []string `json:"cmd,omitempty"`
	Env        []string `json:"env,omitempty"`
	Dir        string   `json:"dir,omitempty"`
	User       string   `json:"user,omitempty"`
	StopSignal string   `json:"stopSignal,omitempty"`
}

// FullOS reports whether the image boots as a full-OS guest.
func (c Config) FullOS() bool { return c.Boot != "" }

// ForGuest returns what a guest needs to know of the image with the given reference.
func (c Config) ForGuest(reference string) guest.Image {
	return guest.Image{
		Origin:     guest.Origin{Reference: Redact(reference), Digest: c.Digest},
		Entrypoint: c.Entrypoint, Cmd: c.Cmd, Env: c.Env, Dir: c.Dir, User: c.User, StopSignal: c.StopSignal,
	}
}

// Request asks for one VM's files.
type Request struct {
	// Reference is that of an OCI image, or the URL of a disk image.
	Reference string
	// Owner scopes the cache. An image counts as present only for an owner who has been allowed to
	// pull it.
	Owner     string
	Pull      Pull
	Keychains []authn.Keychain
	// Boot is detected from the image if it is empty. With HasCommand, an image that could boot its
	// own kernel runs as a container.
	Boot       Boot
	HasCommand bool
	// Accept is optional, and can reject the image before the VM's files are written.
	Accept func(Config) error

	Size int64
	// Disk, Kernel and Initramfs are the paths to write. The last two are written only for an image
	// that boots its own kernel.
	Disk, Kernel, Initramfs string
}

// Store is a directory of converted images.
type Store struct {
	dir    string
	client *registry.Client

	locks locks.KeyedMutex

	mu sync.Mutex
	// unusable remembers recent ErrUnusable results, so that retries do not repeat the work.
	unusable map[string]verdict
	// pinned counts the readers of each entry, which keep it from being pruned.
	pinned map[string]int
}

// Open returns the store in dir, and removes unfinished work from it. Only one store may use a
// directory at a time.
func Open(dir string, client *registry.Client) (*Store, error) {
	if _, err := exec.LookPath("mke2fs"); err != nil {
		return nil, fmt.Errorf("find mke2fs (Debian's e2fsprogs): %w", err)
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	s := &Store{dir: dir, client: client, unusable: map[string]verdict{}, pinned: map[string]int{}}
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if !strings.HasSuffix(entry.Name(), cachedSuffix) {
			err = errors.Join(err, os.RemoveAll(filepath.Join(dir, entry.Name())))
		}
	}
	s.prune(keepUnused)
	return s, err
}

// Make fetches the image if needed, and writes the files that the request names.
func (s *Store) Make(ctx context.Context, r Request) (config Config, err error) {
	err = s.use(ctx, r, func(e entry) (err error) {
		config, err = s.make(ctx, r, e)
		return err
	})
	return config, err
}

// MakeEmpty writes a disk of the given size that has a file system and no files.
func (s *Store) MakeEmpty(ctx context.Context, disk string, size int64) error {
	work, err := os.MkdirTemp(s.dir, "empty-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(work)
	root, formatted := filepath.Join(work, rootDir), filepath.Join(work, rawDisk)
	if err := os.Mkdir(root, 0o755); err != nil {
		return err
	}
	if err := s.format(ctx, root, "", size, formatted); err != nil {
		return err
	}
	return sparse.Copy(ctx, disk, formatted)
}

// Archive is a container image's files, on their way into a running guest.
type Archive struct {
	Config
	// Bytes is about how much of a disk the files take.
	Bytes int64
	// Pack writes the files as a tar archive.
	Pack func(io.Writer) error
}

// Export fetches a container image if needed, and calls send with it. It uses none of the request's paths.
func (s *Store) Export(ctx context.Context, r Request, send func(Archive) error) error {
	var found entry
	if err := s.use(ctx, r, func(e entry) error { found = e; return nil }); err != nil {
		return err
	}
	if found.Disk {
		return fmt.Errorf("image %.256q: %w: it is a disk image, which runs only as the one container of its pod", Redact(r.Reference), ErrUnusable)
	}
	// The entry is not locked meanwhile, so that a slow guest holds up no other pod. It is pinned instead.
	defer s.pin(filepath.Base(found.dir))()
	root := found.path(rootDir)
	return send(Archive{found.Config, filetree.Size(root), func(w io.Writer) error { return filetree.Pack(w, root) }})
}

// use fetches the image if needed, and calls work while it holds the lock of the image's cache entry.
func (s *Store) use(ctx context.Context, r Request, work func(entry) error) (err error) {
	s.prune(keepUnused)
	defer func() {
		if errors.Is(err, syscall.ENOSPC) {
			s.prune(keepWhenFull)
		}
		if err != nil {
			err = fmt.Errorf("image %.256q: %w", Redact(r.Reference), err)
		}
	}()
	name, err := s.obtain(ctx, r)
	if err != nil {
		return err
	}
	release, err := s.locks.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer release()
	e, err := s.entry(name)
	if err != nil {
		return err
	}
	return work(e)
}

func (s *Store) make(ctx context.Context, r Request, e entry) (_ Config, err error) {
	e.Config.Boot, err = e.choose(r)
	if err == nil && r.Accept != nil {
		err = r.Accept(e.Config)
	}
	if err != nil {
		return Config{}, err
	}

	if e.Config.Boot == Firmware {
		return e.Config, copyDisk(ctx, r.Disk, e.path(rawDisk), r.Size)
	}
	formatted := e.path(formattedName(r.Size))
	// Marking the disk as recently used fails if it has not been built yet.
	if err := os.Chtimes(formatted, time.Time{}, time.Now()); err != nil {
		if err := s.once(formatted, func() error { return s.format(ctx, e.path(rootDir), e.Config.Digest, r.Size, formatted) }); err != nil {
			return Config{}, err
		}
	}
	if e.Config.Boot == Kernel {
		for to, from := range map[string]string{r.Kernel: e.Kernel, r.Initramfs: e.Initramfs} {
			if err := sparse.Copy(ctx, to, e.path(rootDir, from)); err != nil {
				return Config{}, err
			}
		}
	}
	return e.Config, sparse.Copy(ctx, r.Disk, formatted)
}

// choose decides how the image boots. It returns the empty Boot for a container.
func (e entry) choose(r Request) (Boot, error) {
	// An image with an entrypoint of its own is a container, even if it has a kernel among its files.
	startsInit := len(e.Config.Entrypoint) == 0 || isInit(e.Config.Entrypoint[0])
	switch {
	case e.Disk && (r.Boot == "" || r.Boot == Firmware):
		return Firmware, nil
	case e.Disk:
		return "", fmt.Errorf("%w: it is a disk image, which only firmware boots", ErrUnusable)
	case r.Boot == Firmware:
		return "", fmt.Errorf("%w: firmware boots a disk image, and this is neither a URL nor an image with one file in /%s and no command", ErrUnusable, diskDir)
	case r.Boot == Kernel && e.Kernel == "":
		return "", fmt.Errorf("%w: it lacks /sbin/init, or a vmlinuz with its initrd.img in /boot or /", ErrUnusable)
	case r.Boot == Kernel, r.Boot == "" && e.Kernel != "" && startsInit && !r.HasCommand:
		return Kernel, nil
	default:
		return "", nil
	}
}

func isInit(program string) bool {
	return filepath.Base(program) == "init" || filepath.Base(program) == "systemd"
}

// obtain fetches the image as its pull policy requires, and returns the name of its cache entry.
func (s *Store) obtain(ctx context.Context, r Request) (name string, err error) {
	// The lock makes concurrent requests for one reference share a download.
	release, err := s.locks.Lock(ctx, "reference "+r.Reference)
	if err != nil {
		return "", err
	}
	defer release()
	known := s.recall(r.Owner, r.Reference)
	switch {
	case known.Entry != "" && (r.Pull == IfNotPresent || r.Pull == Never):
	case r.Pull == Never:
		return "", errors.New("it is not on this node, and imagePullPolicy is Never")
	case isURL(r.Reference):
		known, err = s.download(ctx, r)
	default:
		known.Entry, err = s.pull(ctx, r)
	}
	if err != nil {
		return "", err
	}
	return known.Entry, s.remember(r.Owner, r.Reference, known)
}
