package ledger

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/torpor/torpor/snapshot/internal/scratch"
)

const (
	packPrefix = "pack-"
	baseFile   = "base"
)

// Blob is one that a registry has taken.
type Blob struct {
	Digest v1.Hash `json:"digest"`
	Size   int64   `json:"size"`
	// Key is the ID of the key that encrypts it, if any.
	Key string `json:"key,omitempty"`
}

// Pack is a blob of consecutively numbered pieces.
type Pack struct {
	Blob
	First  uint64    `json:"first"`
	Pieces int64     `json:"pieces"`
	Noted  time.Time `json:"noted"`
}

// End is the number after the pack's last.
func (p Pack) End() uint64 { return p.First + uint64(p.Pieces) }

func (p Pack) file() string { return packPrefix + p.Digest.Hex }

// Add appends to the draft of a pack's table.
func (d *Draft) Add(pieces []Piece) error {
	_, err := d.Write(scratch.Bytes(pieces))
	return err
}

// KeepAsPack makes the draft the list of a pack's pieces.
func (d *Draft) KeepAsPack(p Pack) error {
	p.Noted = time.Now()
	return keep(d, p.file(), p)
}

// Packs lists them, newest first.
func (l *Ledger) Packs() (packs []Pack, err error) {
	entries, err := os.ReadDir(l.dir)
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), packPrefix) {
			continue
		}
		t, err := openTable[Pack](l, entry.Name())
		if errors.Is(err, ErrAbsent) {
			continue
		} else if err != nil {
			return nil, err
		}
		packs = append(packs, t.about)
		t.free()
	}
	slices.SortFunc(packs, func(a, b Pack) int { return b.Noted.Compare(a.Noted) })
	return packs, nil
}

// Pieces shows use the pieces of a pack, or returns ErrAbsent.
func (l *Ledger) Pieces(p Pack, use func([]Piece)) error {
	t, err := readTable[Pack](l, p.file())
	if err != nil {
		return err
	}
	defer t.free()
	use(scratch.As[Piece](t.rows))
	return nil
}

// Retain forgets every pack but the given ones, and clears away what a crash
// left. No draft may be open.
func (l *Ledger) Retain(packs []Pack) error {
	entries, err := os.ReadDir(l.dir)
	for _, entry := range entries {
		name := entry.Name()
		wanted := slices.ContainsFunc(packs, func(p Pack) bool { return p.file() == name })
		if !wanted && (strings.HasPrefix(name, packPrefix) || strings.HasPrefix(name, draftPrefix)) {
			err = errors.Join(err, os.Remove(l.path(name)))
		}
	}
	return err
}

// CopyTo gives the snapshot in dir a ledger that knows the same packs. Tables are
// never changed in place, so both can have the same files.
func (l *Ledger) CopyTo(dir string) error {
	other := &Ledger{dir: filepath.Join(dir, Dir)}
	entries, err := os.ReadDir(l.dir)
	if err = errors.Join(err, os.RemoveAll(other.dir), os.Mkdir(other.dir, 0o700)); err != nil {
		return err
	}
	for _, entry := range entries {
		if name := entry.Name(); strings.HasPrefix(name, packPrefix) || name == baseFile {
			err = errors.Join(err, os.Link(l.path(name), other.path(name)))
		}
	}
	return errors.Join(err, other.SetOrigin(l.Origin()), os.WriteFile(other.path(keyFile), l.key, 0o600))
}
