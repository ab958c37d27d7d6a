package image

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/durable"
)

const (
	// keepUnused is how long an unused image stays in the cache, and keepWhenFull how long when the
	// disk is full.
	keepUnused   = 7 * 24 * time.Hour
	keepWhenFull = 10 * time.Minute
	// verdictHolds is how long an unusable image is remembered before it is fetched again.
	verdictHolds = 15 * time.Minute
	// cachedSuffix ends the name of every cache entry, and changes with the conversion's version. Open
	// removes everything else.
	cachedSuffix = ".v2"
	cacheVersion = 1
)

// An entry's directory holds its description, and either a raw disk or a file tree. A tree also has an
// ext4 disk for each size that was requested.
const (
	entryFile = "image.json"
	rootDir   = "root"
	rawDisk   = "disk.raw"

	formattedSuffix = ".ext4"
	// formatVersion is part of an ext4 disk's name, so that disks made with other ext4 features are
	// not reused.
	formatVersion = ".v2"
)

// entry is a converted image.
type entry struct {
	Version int    `json:"version"`
	Config  Config `json:"config"`
	Disk    bool   `json:"disk,omitempty"`
	// Kernel and Initramfs are paths within the tree. They are set if the image can boot as a full-OS
	// guest.
	Kernel    string `json:"kernel,omitempty"`
	Initramfs string `json:"initramfs,omitempty"`

	dir string
}

func (e entry) path(parts ...string) string { return filepath.Join(e.dir, filepath.Join(parts...)) }

// entryName includes the source as well as the digest. Otherwise a registry that only copies another's
// manifest could obtain its cached layers, or block or corrupt their conversion.
func entryName(source, digest string) string {
	return fmt.Sprintf("%s-%.8x%s", strings.ReplaceAll(digest, ":", "-"), sha256.Sum256([]byte(source)), cachedSuffix)
}

func formattedName(size int64) string { return fmt.Sprint(size, formatVersion, formattedSuffix) }

// Disk returns the path of the disk from which the node makes VMs of the image with the given digest, at the given size.
// It is empty if the node has none. The file never changes, but may be removed at any time.
func (s *Store) Disk(digest string, size int64) string {
	entries, _ := os.ReadDir(s.dir)
	for _, entry := range entries {
		if digest == "" || !strings.HasPrefix(entry.Name(), strings.ReplaceAll(digest, ":", "-")+"-") {
			continue
		}
		for _, name := range []string{formattedName(size), rawDisk} {
			if _, err := os.Stat(filepath.Join(s.dir, entry.Name(), name)); err == nil {
				return filepath.Join(s.dir, entry.Name(), name)
			}
		}
	}
	return ""
}

// entry reads a cache entry, and marks it as recently used.
func (s *Store) entry(name string) (entry, error) {
	dir := filepath.Join(s.dir, name)
	e, err := durable.Read[entry](filepath.Join(dir, entryFile), cacheVersion)
	e.dir = dir
	return e, errors.Join(err, os.Chtimes(dir, time.Time{}, time.Now()))
}

// add converts an image unless it is already cached. A failure is remembered for each disk size,
// because a larger disk may fit the image.
func (s *Store) add(ctx context.Context, name string, size int64, convert func(*entry) error) error {
	release, err := s.locks.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer release()
	if _, err := s.entry(name); err == nil {
		return nil
	}
	return s.once(fmt.Sprint(name, " ", size), func() error {
		e := entry{Version: cacheVersion}
		e.dir, err = os.MkdirTemp(s.dir, "converting-")
		if err != nil {
			return err
		}
		defer os.RemoveAll(e.dir)
		if err := convert(&e); err != nil {
			return err
		}
		final := filepath.Join(s.dir, name)
		if err := errors.Join(syncAll(e.dir), durable.Write(e.path(entryFile), e), os.RemoveAll(final)); err != nil {
			return err
		}
		return durable.Rename(e.dir, final)
	})
}

// syncAll syncs the whole file system, which is much faster than syncing each file of a tree.
func syncAll(dir string) error {
	f, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer f.Close()
	return unix.Syncfs(int(f.Fd()))
}

type verdict struct {
	error
	reached time.Time
}

// once runs work, unless it recently returned ErrUnusable for the same key. It then returns that error
// again.
func (s *Store) once(key string, work func() error) error {
	s.mu.Lock()
	maps.DeleteFunc(s.unusable, func(_ string, v verdict) bool { return time.Since(v.reached) > verdictHolds })
	known, has := s.unusable[key]
	s.mu.Unlock()
	if has {
		return known.error
	}
	err := work()
	if errors.Is(err, ErrUnusable) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.unusable[key] = verdict{err, time.Now()}
	}
	return err
}

// origin records which cache entry an image reference last resolved to.
type origin struct {
	Version int    `json:"version"`
	Entry   string `json:"entry"`
	// ETag and Modified are the validators for a conditional request to a web server.
	ETag     string `json:"etag,omitempty"`
	Modified string `json:"modified,omitempty"`
}

func (s *Store) originFile(owner, reference string) string {
	return filepath.Join(s.dir, fmt.Sprintf("name-%x%s", sha256.Sum256([]byte(owner+"\x00"+reference)), cachedSuffix))
}

// recall returns the origin of a reference, or the zero origin if its image is no longer cached.
func (s *Store) recall(owner, reference string) origin {
	known, err := durable.Read[origin](s.originFile(owner, reference), cacheVersion)
	if err == nil {
		_, err = s.entry(known.Entry)
	}
	if err != nil {
		return origin{}
	}
	return known
}

func (s *Store) remember(owner, reference string, known origin) error {
	known.Version = cacheVersion
	return durable.Write(s.originFile(owner, reference), known)
}

// pin keeps an entry in the cache until unpin is called.
func (s *Store) pin(name string) (unpin func()) {
	change := func(by int) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.pinned[name] += by
		if s.pinned[name] == 0 {
			delete(s.pinned, name)
		}
	}
	change(1)
	return func() { change(-1) }
}

func (s *Store) isPinned(name string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.pinned[name] > 0
}

// prune removes entries and disks that have been unused for the given time. Errors are ignored,
// because leftovers only take space.
func (s *Store) prune(unused time.Duration) {
	old := func(path string) bool {
		info, err := os.Lstat(path)
		return err == nil && time.Since(info.ModTime()) > unused
	}
	entries, _ := os.ReadDir(s.dir)
	for _, entry := range entries {
		if !strings.HasSuffix(entry.Name(), cachedSuffix) || s.isPinned(entry.Name()) {
			continue
		}
		release, free := s.locks.TryLock(entry.Name())
		if !free {
			continue
		}
		dir := filepath.Join(s.dir, entry.Name())
		if old(dir) {
			// Remove the description first, so that a half-deleted tree is never taken for an image.
			_ = errors.Join(os.Remove(filepath.Join(dir, entryFile)), os.RemoveAll(dir))
		}
		parts, _ := os.ReadDir(dir)
		for _, part := range parts {
			if path := filepath.Join(dir, part.Name()); strings.HasSuffix(path, formattedSuffix) && old(path) {
				_ = os.Remove(path)
			}
		}
		release()
	}
}
