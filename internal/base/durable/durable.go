// Package durable reads and writes small versioned JSON files.
//
// After a crash, a file has either its old or its new content. A file from a newer release is rejected
// rather than partly understood.
package durable

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
)

// MaxSize limits the size of a document. The largest real one, a full table of DHCP leases, is a few
// megabytes.
const MaxSize = 32 << 20

// ErrNewer marks a document whose version this release does not know.
var ErrNewer = errors.New("written by a newer release of Torpor; upgrade this node")

// Write replaces path with doc. Only one writer may use a path at a time.
func Write[T any](path string, doc T) error {
	data, err := json.MarshalIndent(doc, "", "  ")
	if err != nil {
		return fmt.Errorf("encode %s: %w", path, err)
	}
	return WriteFile(path, append(data, '\n'))
}

// WriteFile replaces path with data, readable by the owner alone.
func WriteFile(path string, data []byte) error {
	tmp := path + ".tmp"
	if err := os.WriteFile(tmp, data, 0o600); err != nil {
		return errors.Join(err, os.RemoveAll(tmp))
	}
	return Rename(tmp, path)
}

// Rename syncs from, renames it to to, and syncs the directory that holds to.
func Rename(from, to string) error {
	if err := Sync(from); err != nil {
		return err
	}
	if err := os.Rename(from, to); err != nil {
		return err
	}
	return Sync(filepath.Dir(to))
}

// Sync flushes a file or a directory.
func Sync(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	return f.Sync()
}

// Read decodes path, whose "version" field must lie between 1 and newest.
func Read[T any](path string, newest int) (T, error) {
	var doc T
	f, err := os.Open(path)
	if err != nil {
		return doc, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, MaxSize+1))
	if err != nil {
		return doc, err
	}
	doc, err = Decode[T](data, newest)
	if err != nil {
		return doc, fmt.Errorf("%s: %w", path, err)
	}
	return doc, nil
}

// Decode is like Read for a document that is already in memory.
func Decode[T any](data []byte, newest int) (T, error) {
	var doc T
	if len(data) > MaxSize {
		return doc, fmt.Errorf("larger than the limit of %d bytes", MaxSize)
	}
	// A file that was edited on Windows may have a byte-order mark.
	data = bytes.TrimPrefix(data, []byte("\ufeff"))

	// Read only the version first, because a newer format may not decode at all.
	var head struct {
		Version int `json:"version"`
	}
	if err := json.Unmarshal(data, &head); err != nil {
		return doc, fmt.Errorf("not valid JSON: %w", err)
	}
	if head.Version < 1 {
		return doc, errors.New("no format version")
	}
	if head.Version > newest {
		return doc, fmt.Errorf("format version %d, but this release reads up to %d: %w", head.Version, newest, ErrNewer)
	}
	if err := json.Unmarshal(data, &doc); err != nil {
		return doc, fmt.Errorf("not a version %d document: %w", head.Version, err)
	}
	return doc, nil
}
