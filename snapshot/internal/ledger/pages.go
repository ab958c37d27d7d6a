package ledger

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
	// stalePagesFile saves a wake the time to remove a large file.
	stalePagesFile = "pages.stale"
	damageFile     = "damage"
)

// Page is one that is not all zero.
type Page struct {
	At      pagemap.Place
	Address Address
}

// Stamp tells whether a snapshot's files have been written to.
type Stamp struct {
	Snapshot string `json:"snapshot"`
	// Modified has each file's time, in nanoseconds.
	Modified []int64 `json:"modified"`
}

// Equal reports whether both are of the same files at the same time.
func (s Stamp) Equal(other Stamp) bool {
	return s.Snapshot == other.Snapshot && slices.Equal(s.Modified, other.Modified)
}

// AddPages appends to the draft of an index.
func (d *Draft) AddPages(pages []Page) error {
	_, err := d.Write(scratch.Bytes(pages))
	return err
}

// KeepAsIndex makes the draft the list of a snapshot's pages.
func (d *Draft) KeepAsIndex(stamp Stamp) error {
	return errors.Join(os.RemoveAll(d.ledger.path(stalePagesFile)), keep(d, pagesFile, stamp))
}

// Stamp returns that of the index, or ErrAbsent.
func (l *Ledger) Stamp() (Stamp, error) {
	t, err := openTable[Stamp](l, pagesFile)
	if err != nil {
		return Stamp{}, err
	}
	defer t.free()
	return t.about, nil
}

// Index returns the pages of the given snapshot in ascending order, or ErrAbsent.
// They last until free is called.
func (l *Ledger) Index(snapshot string) (pages []Page, free func(), err error) {
	t, err := readTable[Stamp](l, pagesFile)
	if err != nil {
		return nil, nil, err
	}
	if t.about.Snapshot != snapshot {
		t.free()
		return nil, nil, ErrAbsent
	}
	return scratch.As[Page](t.rows), t.free, nil
}

// DropIndex is durable, since files that differ from their index count as damaged.
func (l *Ledger) DropIndex() error {
	if err := os.Rename(l.path(pagesFile), l.path(stalePagesFile)); errors.Is(err, os.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return durable.Sync(l.dir)
}

type damage struct {
	Stamp Stamp  `json:"stamp"`
	Cause string `json:"cause"`
}

// NoteDamage records why the files with this stamp are not the snapshot.
func (l *Ledger) NoteDamage(stamp Stamp, cause string) error {
	d, err := l.Draft()
	if err != nil {
		return err
	}
	defer d.Close()
	return keep(d, damageFile, damage{stamp, cause})
}

// Damage returns that cause, until the files are replaced.
func (l *Ledger) Damage(stamp Stamp) (cause string, damaged bool) {
	t, err := readTable[damage](l, damageFile)
	if err != nil {
		return "", false
	}
	defer t.free()
	return t.about.Cause, t.about.Stamp.Equal(stamp)
}
