// Package snapshot stores saved VMs locally and in OCI registries.
//
// A snapshot is a flat directory of files and a description of them. The description is written last,
// on disk as in a registry, so an interrupted write leaves garbage but no broken snapshot. Data from a
// registry is untrusted: it cannot choose a path, and is verified before it replaces anything.
//
// A push sends only the pages that the registry lacks. It finds them with a page index in the
// snapshot's directory, which survives Revoke and which Pull fills in. A lazy pull leaves a
// directory whose files lack pages, and which package pager serves until a Filler has fetched them.
package snapshot

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"time"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/snapshot/internal/partial"
)

const (
	version         = 1
	descriptionFile = "snapshot.json"

	maxFiles       = 32
	maxFileBytes   = 16 << 40
	maxDescription = 4 << 20
)

var (
	// ErrAbsent proves that there is no snapshot. No other error does.
	ErrAbsent = errors.New("no snapshot")
	// ErrUnreadable marks a snapshot that is damaged, is not Torpor's, or comes
	// from a newer release. Trying again does not help.
	ErrUnreadable = errors.New("unreadable snapshot")
)

var fileName = regexp.MustCompile(`^[a-z0-9][a-z0-9._-]{0,63}$`)

// Snapshot describes one saved state of a VM.
type Snapshot struct {
	Version int `json:"version"`
	// ID is random, and differs for every save.
	ID string `json:"id"`
	// Writer is the id of the VM that was saved.
	Writer  string    `json:"writer"`
	Created time.Time `json:"created"`
	// Machine describes the VM, so that it can be run again. This package does not interpret it.
	Machine json.RawMessage `json:"machine"`
	Files   []File          `json:"files"`
}

// File is one file of a snapshot.
type File struct {
	Name string `json:"name"`
	// Size is the file's length, including holes.
	Size int64 `json:"size"`
}

// Commit syncs the named files in dir and writes their description, which makes them a snapshot. They
// must not change until Revoke.
func Commit(dir, writer string, machine json.RawMessage, names []string) (Snapshot, error) {
	for _, name := range names {
		if err := durable.Sync(filepath.Join(dir, name)); err != nil {
			return Snapshot{}, err
		}
	}
	files, err := sizesOf(dir, names)
	if err != nil {
		return Snapshot{}, err
	}
	s := Label{ID: NewID(), Writer: writer, Created: time.Now(), Machine: machine}.on(files)
	if err := s.check(); err != nil {
		return Snapshot{}, err
	}
	if err := partial.Sync(dir); err != nil {
		return Snapshot{}, err
	}
	return s, durable.Write(filepath.Join(dir, descriptionFile), s)
}

// Revoke durably removes the description in dir, if there is one. The files stay, but are no longer a
// snapshot.
func Revoke(dir string) error {
	if err := os.RemoveAll(filepath.Join(dir, descriptionFile)); err != nil {
		return err
	}
	return durable.Sync(dir)
}

// Open returns the snapshot in dir. It returns ErrAbsent if the description or any file is missing.
func Open(dir string) (Snapshot, error) {
	l, err := openLocal(dir)
	return l.Snapshot, err
}

func decode(data []byte) (Snapshot, error) {
	s, err := durable.Decode[Snapshot](data, version)
	if err == nil {
		err = s.check()
	}
	if err != nil {
		return Snapshot{}, fmt.Errorf("%w: %w", ErrUnreadable, err)
	}
	return s, nil
}

// Names lists the snapshot's files.
func (s Snapshot) Names() (names []string) {
	for _, file := range s.Files {
		names = append(names, file.Name)
	}
	return names
}

func (s Snapshot) check() error {
	if s.ID == "" || len(s.ID) > 64 || len(s.Writer) > 64 {
		return errors.New("its id or writer is missing or longer than 64 bytes")
	}
	if len(s.Files) == 0 || len(s.Files) > maxFiles {
		return fmt.Errorf("it has %d files, and may have 1 to %d", len(s.Files), maxFiles)
	}
	taken := map[string]bool{descriptionFile: true, descriptionFile + ".tmp": true}
	for _, file := range s.Files {
		if !fileName.MatchString(file.Name) || taken[file.Name] {
			return fmt.Errorf("the file name %.80q is not allowed or is repeated", file.Name)
		}
		if file.Size < 0 || file.Size > maxFileBytes {
			return fmt.Errorf("%s has %d bytes, and may have up to %d TiB", file.Name, file.Size, maxFileBytes>>40)
		}
		taken[file.Name] = true
	}
	return nil
}
