package pageindex

import (
	"errors"
	"os"
	"slices"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/snapshot/internal/pagemap"
	"github.com/torpor/torpor/snapshot/internal/scratch"
)

const (
	pagesFile = "pages"
	// baselineFile is what DropPages renames pagesFile to.
	baselineFile = "pages.stale"
	damageFile   = "damage"
)

// Page is a non-zero page of a snapshot's files.
type Page struct {
	At      pagemap.Place
	Address Address
}

// Stamp records the modification times of a snapshot's files, to detect later writes.
type Stamp struct {
	Snapshot string `json:"snapshot"`
	// Modified holds each file's modification time, in nanoseconds.
	Modified []int64 `json:"modified"`
}

// Equal reports whether both stamps have the same snapshot and the same times.
func (s Stamp) Equal(other Stamp) bool {
	return s.Snapshot == other.Snapshot && slices.Equal(s.Modified, other.Modified)
}

// AddPages appends to the draft of a snapshot's page list.
func (d *Draft) AddPages(pages []Page) error {
	_, err := d.Write(scratch.Bytes(pages))
	return err
}

// KeepAsPages stores the draft as the snapshot's page list.
func (d *Draft) KeepAsPages(stamp Stamp) error {
	return errors.Join(d.index.DropChanges(), os.RemoveAll(d.index.path(baselineFile)), keep(d, pagesFile, stamp))
}

// Stamp returns the stamp of the page list, or ErrAbsent.
func (x *Index) Stamp() (Stamp, error) {
	t, err := openTable[Stamp](x, pagesFile)
	if err != nil {
		return Stamp{}, err
	}
	defer t.free()
	return t.about, nil
}

// Pages returns the page list of the given snapshot in ascending order, or ErrAbsent. The slice is
// valid until free is called.
func (x *Index) Pages(snapshot string) (pages []Page, free func(), err error) {
	return x.pageList(pagesFile, snapshot)
}

func (x *Index) pageList(name, snapshot string) (pages []Page, free func(), err error) {
	t, err := readTable[Stamp](x, name)
	if err != nil {
		return nil, nil, err
	}
	if t.about.Snapshot != snapshot {
		t.free()
		return nil, nil, ErrAbsent
	}
	return scratch.As[Page](t.rows), t.free, nil
}

// DropPages makes the page list the baseline. It syncs the directory, because files that differed from a list
// which reappeared after a crash would count as damaged.
func (x *Index) DropPages() error {
	if err := os.Rename(x.path(pagesFile), x.path(baselineFile)); errors.Is(err, os.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return durable.Sync(x.dir)
}

type damage struct {
	Stamp Stamp  `json:"stamp"`
	Cause string `json:"cause"`
}

// NoteDamage records that the files with this stamp are damaged, and why.
func (x *Index) NoteDamage(stamp Stamp, cause string) error {
	d, err := x.Draft()
	if err != nil {
		return err
	}
	defer d.Close()
	return keep(d, damageFile, damage{stamp, cause})
}

// Damage returns the cause that NoteDamage recorded, unless the files have been modified since.
func (x *Index) Damage(stamp Stamp) (cause string, damaged bool) {
	t, err := readTable[damage](x, damageFile)
	if err != nil {
		return "", false
	}
	defer t.free()
	return t.about.Cause, t.about.Stamp.Equal(stamp)
}
