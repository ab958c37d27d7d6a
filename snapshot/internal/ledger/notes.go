package ledger

import (
	"bytes"
	"errors"
	"os"
)

// Base is a whole map that later snapshots can amend.
type Base struct {
	Blob
	Runs int64 `json:"runs"`
}

// KeepAsBase makes the draft, which holds a map, the base.
func (d *Draft) KeepAsBase(b Base) error { return keep(d, baseFile, b) }

// Base shows use the base and its map, or returns ErrAbsent.
func (l *Ledger) Base(use func(Base, []byte) error) error {
	t, err := readTable[Base](l, baseFile)
	if err != nil {
		return err
	}
	defer t.free()
	return use(t.about, t.rows)
}

// Note is a kind of small blob, of which the ledger remembers the latest.
type Note string

// The kinds.
const (
	Amendment Note = "amendment"
	Config    Note = "config"
)

// Remember records that content was sent as b.
func (l *Ledger) Remember(kind Note, content []byte, b Blob) error {
	d, err := l.Draft()
	if err != nil {
		return err
	}
	defer d.Close()
	address := l.Address(content)
	_, _ = d.Write(address[:]) // keep reports any error.
	return keep(d, string(kind), b)
}

// Recall returns the blob that content was last sent as, if it was.
func (l *Ledger) Recall(kind Note, content []byte) (Blob, bool) {
	t, err := readTable[Blob](l, string(kind))
	if err != nil {
		return Blob{}, false
	}
	defer t.free()
	address := l.Address(content)
	return t.about, bytes.Equal(t.rows, address[:])
}

// Forget drops all that is known of registries, so the next push is a whole one.
func (l *Ledger) Forget() error {
	return errors.Join(l.Retain(nil), os.RemoveAll(l.path(baseFile)), os.RemoveAll(l.path(string(Amendment))), os.RemoveAll(l.path(string(Config))))
}
