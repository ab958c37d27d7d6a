package pageindex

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

// Blob is a blob that has been uploaded to a registry.
type Blob struct {
	Digest v1.Hash `json:"digest"`
	Size   int64   `json:"size"`
	// Key is the ID of the key that encrypts it, if any.
	Key string `json:"key,omitempty"`
}

// Pack is a blob of consecutively numbered stored pages.
type Pack struct {
	Blob
	First uint64    `json:"first"`
	Pages int64     `json:"pieces"`
	Noted time.Time `json:"noted"`
	// Table is the end of the blob, which lists its frames. A pack of artifact version 2 has none.
	Table Table `json:"table,omitzero"`
	// Base is the ID of the base file that the pack is a part of, if it is.
	Base string `json:"base,omitempty"`
}

// Table describes the last bytes of a pack.
type Table struct {
	Digest v1.Hash `json:"digest"`
	Size   int64   `json:"size"`
}

// End returns the number after the pack's last stored page.
func (p Pack) End() uint64 { return p.First + uint64(p.Pages) }

func (p Pack) file() string { return packPrefix + p.Digest.Hex }

// Add appends to the draft of a pack's table.
func (d *Draft) Add(storedPages []StoredPage) error {
	_, err := d.Write(scratch.Bytes(storedPages))
	return err
}

// KeepAsPack stores the draft as the list of a pack's stored pages.
func (d *Draft) KeepAsPack(p Pack) error {
	p.Noted = time.Now()
	return keep(d, p.file(), p)
}

// AddPack stores the list of a pack's stored pages.
func (x *Index) AddPack(p Pack, storedPages []StoredPage) error {
	p.Noted = time.Now()
	return keepRows(x, p.file(), p, scratch.Bytes(storedPages))
}

// HasPacks reports whether any pack with the given key is known.
func (x *Index) HasPacks(key string) bool {
	packs, _ := x.Packs()
	return slices.ContainsFunc(packs, func(p Pack) bool { return p.Key == key })
}

// Packs returns the known packs, newest first.
func (x *Index) Packs() (packs []Pack, err error) {
	entries, err := os.ReadDir(x.dir)
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), packPrefix) {
			continue
		}
		t, err := openTable[Pack](x, entry.Name())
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

// PackPages returns the stored pages of a pack, which are valid until free is called, or ErrAbsent.
func (x *Index) PackPages(p Pack) (stored []StoredPage, free func(), err error) {
	t, err := readTable[Pack](x, p.file())
	if err != nil {
		return nil, nil, err
	}
	stored = scratch.As[StoredPage](t.rows)
	if int64(len(stored)) != p.Pages {
		t.free()
		return nil, nil, ErrAbsent
	}
	return stored, t.free, nil
}

// Retain forgets all packs except the given ones, and removes drafts that a crash left behind. No
// draft may be open.
func (x *Index) Retain(packs []Pack) error {
	entries, err := os.ReadDir(x.dir)
	for _, entry := range entries {
		name := entry.Name()
		wanted := slices.ContainsFunc(packs, func(p Pack) bool { return p.file() == name })
		if !wanted && (strings.HasPrefix(name, packPrefix) || strings.HasPrefix(name, draftPrefix)) {
			err = errors.Join(err, os.Remove(x.path(name)))
		}
	}
	return err
}

// CopyTo gives the snapshot in dir an index that knows the same packs. Tables are never modified in
// place, so the two indexes share them as hard links.
func (x *Index) CopyTo(dir string) error {
	other := &Index{dir: filepath.Join(dir, Dir)}
	entries, err := os.ReadDir(x.dir)
	err = errors.Join(err, os.RemoveAll(other.dir), os.Mkdir(other.dir, 0o700))
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if name := entry.Name(); strings.HasPrefix(name, packPrefix) || name == baseFile || name == workingSetFile {
			err = errors.Join(err, os.Link(x.path(name), other.path(name)))
		}
	}
	return errors.Join(err, other.SetOrigin(x.Origin()), os.WriteFile(other.path(keyFile), x.key, 0o600))
}
