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
	// keepUnused is how long a converted image stays without a VM made from it.
	keepUnused   = 7 * 24 * time.Hour
	keepWhenFull = 10 * time.Minute
	// verdictHolds is how long an image counts as unusable before it is fetched again.
	verdictHolds = 15 * time.Minute
	// cachedSuffix carries the version of the conversion. Anything else is pruned.
	cachedSuffix = ".v2"
	cacheVersion = 1
)

// An entry's directory has its description, and either a tree of files with an
// ext4 disk of each size that was asked for, or a raw disk.
const (
	entryFile = "image.json"
	rootDir   = "root"
	rawDisk   = "disk.raw"

	formattedSuffix = ".ext4"
	// formatVersion is in a disk's name, so that one with other features is not used again.
	formatVersion = ".v2"
)

// entry is a converted image.
type entry struct {
	Version int    `json:"version"`
	Config  Config `json:"config"`
	Disk    bool   `json:"disk,omitempty"`
	// Kernel and Initramfs are plain files in the tree, if it can boot by itself.
	Kernel    string `json:"kernel,omitempty"`
	Initramfs string `json:"initramfs,omitempty"`

	dir string
}

func (e entry) path(parts ...string) string { return filepath.Join(e.dir, filepath.Join(parts...)) }

// entryName keeps sources apart. One that could only repeat another's manifest
// would otherwise get that one's layers, or hold up or spoil their conversion.
func entryName(source, digest string) string {
	return fmt.Sprintf("%s-%.8x%s", strings.ReplaceAll(digest, ":", "-"), sha256.Sum256([]byte(source)), cachedSuffix)
}

// entry also counts as a use.
func (s *Store) entry(name string) (entry, error) {
	dir := filepath.Join(s.dir, name)
	e, err := durable.Read[entry](filepath.Join(dir, entryFile), cacheVersion)
	e.dir = dir
	return e, errors.Join(err, os.Chtimes(dir, time.Time{}, time.Now()))
}

// add converts an image unless the store has it. Whether it fits depends on size.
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
		if e.dir, err = os.MkdirTemp(s.dir, "converting-"); err != nil {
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

// syncAll flushes the whole file system, which is far quicker than each file of a tree.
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

// once does not soon repeat work that has found an image unusable.
func (s *Store) once(key string, work func() error) error {
	s.mu.Lock()
	maps.DeleteFunc(s.unusable, func(_ string, v verdict) bool { return time.Since(v.reached) > verdictHolds })
	known, has := s.unusable[key]
	if s.mu.Unlock(); has {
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

// origin is what a reference last stood for.
type origin struct {
	Version int    `json:"version"`
	Entry   string `json:"entry"`
	// ETag and Modified let a web server say that nothing has changed.
	ETag     string `json:"etag,omitempty"`
	Modified string `json:"modified,omitempty"`
}

func (s *Store) originFile(owner, reference string) string {
	return filepath.Join(s.dir, fmt.Sprintf("name-%x%s", sha256.Sum256([]byte(owner+"\x00"+reference)), cachedSuffix))
}

// recall returns nothing unless the image is still in the store.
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

// prune removes what has gone unused for so long. What it cannot remove only takes space.
func (s *Store) prune(unused time.Duration) {
	old := func(path string) bool {
		info, err := os.Lstat(path)
		return err == nil && time.Since(info.ModTime()) > unused
	}
	entries, _ := os.ReadDir(s.dir)
	for _, entry := range entries {
		if !strings.HasSuffix(entry.Name(), cachedSuffix) {
			continue
		}
		release, free := s.locks.TryLock(entry.Name())
		if !free {
			continue
		}
		dir := filepath.Join(s.dir, entry.Name())
		if old(dir) {
			// The description goes first, so that half a tree never passes for an image.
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
