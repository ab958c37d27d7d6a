// Package templates caches the snapshots from which clones start.
//
// Each is fetched once, however many pods want it. Anything in the cache can be fetched again.
package templates

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/torpor/torpor/internal/base/locks"
	"github.com/torpor/torpor/snapshot"
)

const keptPrefix = "kept-"

// Cache is a directory on the file system of the VMs, which link to its files.
type Cache struct {
	dir   string
	locks locks.KeyedMutex
}

// Open removes what an earlier daemon had in use.
func Open(dir string) (*Cache, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), keptPrefix) {
			err = errors.Join(err, os.RemoveAll(filepath.Join(dir, entry.Name())))
		}
	}
	return &Cache{dir: dir}, err
}

// Scratch returns an empty directory, which the caller removes.
func (s *Cache) Scratch() (string, error) { return os.MkdirTemp(s.dir, "scratch-") }

// Item is a snapshot that can be fetched.
type Item struct {
	// Key names its content and where that comes from.
	Key string
	// NotBefore has the item fetched again if the cached copy is older.
	NotBefore time.Time
	// Fetch creates dir with the snapshot in it.
	Fetch func(dir string) error
}

func nameOf(key string) string { return fmt.Sprintf("%s%.16x", keptPrefix, sha256.Sum256([]byte(key))) }

// IsFirstUse reports whether the cache has no trace of the key, and leaves one.
func (s *Cache) IsFirstUse(key string) bool {
	release, free := s.locks.TryLock(nameOf(key))
	if !free {
		return false
	}
	defer release()
	return os.Mkdir(filepath.Join(s.dir, nameOf(key)), 0o700) == nil
}

// Use calls use with the item's directory, for one caller at a time. It may link
// to the files there, and must not change them.
func (s *Cache) Use(ctx context.Context, item Item, use func(dir string) error) error {
	name := nameOf(item.Key)
	release, err := s.locks.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer release()
	dir := filepath.Join(s.dir, name)
	fetched := filepath.Join(dir, ".fetched")
	_, seal, err := snapshot.Inspect(dir)
	info, missing := os.Stat(fetched)
	if err != nil || missing != nil || seal == snapshot.Touched || info.ModTime().Before(item.NotBefore) {
		if err := os.RemoveAll(dir); err != nil {
			return err
		}
		if err := item.Fetch(dir); err != nil {
			return errors.Join(err, os.RemoveAll(dir))
		}
		if err := errors.Join(os.WriteFile(fetched, nil, 0o600), os.Chtimes(fetched, time.Time{}, time.Now())); err != nil {
			return err
		}
	}
	_ = os.Chtimes(dir, time.Time{}, time.Now()) // At worst it is fetched again too soon.
	return use(dir)
}

// Prune removes what has gone unused for so long. VMs keep the files that they link to.
func (s *Cache) Prune(unused time.Duration) {
	entries, _ := os.ReadDir(s.dir)
	for _, entry := range entries {
		name := strings.TrimSuffix(entry.Name(), snapshot.PartialSuffix)
		if info, err := entry.Info(); err != nil || !strings.HasPrefix(name, keptPrefix) || time.Since(info.ModTime()) < unused {
			continue
		}
		if release, free := s.locks.TryLock(name); free {
			_ = os.RemoveAll(filepath.Join(s.dir, entry.Name())) // What stays only takes space.
			release()
		}
	}
}
