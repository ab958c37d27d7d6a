package image

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/durable"
)

const (
	// keepUnused is how long a converted image stays without a VM made from it.
	keepUnused = 7 * 24 * time.Hour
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

func entryName(digest string) string { return strings.ReplaceAll(digest, ":", "-") + cachedSuffix }

// entry also counts as a use.
func (s *Store) entry(digest string) (entry, error) {
	dir := filepath.Join(s.dir, entryName(digest))
	e, err := durable.Read[entry](filepath.Join(dir, entryFile), cacheVersion)
	e.dir = dir
	return e, errors.Join(err, os.Chtimes(dir, time.Time{}, time.Now()))
}

// add converts an image unless the store has it. Whether it fits depends on size.
func (s *Store) add(ctx context.Context, digest string, size int64, convert func(*entry) error) error {
	release, err := s.hold(ctx, entryName(digest))
	if err != nil {
		return err
	}
	defer release()
	if _, err := s.entry(digest); err == nil {
		return nil
	}
	s.prune(func(string) bool { return false })
	return s.once(fmt.Sprint(digest, " ", size), func() error {
		e := entry{Version: cacheVersion, Config: Config{Digest: digest}}
		if e.dir, err = os.MkdirTemp(s.dir, "converting-"); err != nil {
			return err
		}
		defer os.RemoveAll(e.dir)
		if err := convert(&e); err != nil {
			return err
		}
		final := filepath.Join(s.dir, entryName(digest))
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

// once does not repeat work that has proven an image unusable.
func (s *Store) once(key string, work func() error) error {
	if known, ok := s.unusable.Load(key); ok {
		return known.(error)
	}
	err := work()
	if errors.Is(err, ErrUnusable) {
		s.unusable.Store(key, err)
	}
	return err
}

// origin is what a reference last stood for.
type origin struct {
	Version int    `json:"version"`
	Digest  string `json:"digest"`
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
		_, err = s.entry(known.Digest)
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

// hold waits until no one else works on the named thing.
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
			// The description goes first, so that half a tree never passes for an image.
			_ = os.Remove(filepath.Join(s.dir, entry.Name(), entryFile))
			_ = os.RemoveAll(filepath.Join(s.dir, entry.Name()))
		}
	}
}
