package pageindex

import (
	"bytes"
	"errors"
	"iter"
	"os"
	"slices"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/torpor/torpor/snapshot/internal/pagemap"
)

// Base is the blob of a whole page map, which later snapshots can amend.
type Base struct {
	Blob
	Runs int64 `json:"runs"`
}

// KeepAsBase stores the draft, which holds a page map, as the base.
func (d *Draft) KeepAsBase(b Base) error { return keep(d, baseFile, b) }

// Base calls use with the base and its encoded map, or returns ErrAbsent.
func (x *Index) Base(use func(Base, []byte) error) error {
	t, err := readTable[Base](x, baseFile)
	if err != nil {
		return err
	}
	defer t.free()
	return use(t.about, t.rows)
}

const lastMapFile = "last-map"

// KeepLastMap stores the whole map of the snapshot that has just been pushed or pulled, with the packs that it has.
func (x *Index) KeepLastMap(packs []Pack, runs iter.Seq[pagemap.Run]) error {
	d, err := x.Draft()
	if err != nil {
		return err
	}
	defer d.Close()
	var digests []v1.Hash
	for _, pack := range packs {
		digests = append(digests, pack.Digest)
	}
	if _, err := pagemap.Write(d, runs); err != nil {
		return err
	}
	return keep(d, lastMapFile, digests)
}

// LastMap yields the runs of that map. It yields none if one of the given packs has come since, which must not be passed over.
func (x *Index) LastMap(packs []Pack) iter.Seq[pagemap.Run] {
	return func(yield func(pagemap.Run) bool) {
		t, err := readTable[[]v1.Hash](x, lastMapFile)
		if err != nil {
			return
		}
		defer t.free()
		if !slices.ContainsFunc(packs, func(p Pack) bool { return !slices.Contains(t.about, p.Digest) }) {
			pagemap.NewReader(bytes.NewReader(t.rows), pagemap.Limit).All()(yield)
		}
	}
}

// Note is a kind of small blob. The index remembers the last one of each kind that was uploaded.
type Note string

// These are the kinds of Note.
const (
	Amendment Note = "amendment"
	Config    Note = "config"
)

// Remember records that content was uploaded as b.
func (x *Index) Remember(kind Note, content []byte, b Blob) error {
	d, err := x.Draft()
	if err != nil {
		return err
	}
	defer d.Close()
	address := x.Address(content)
	_, _ = d.Write(address[:]) // keep reports any error.
	return keep(d, string(kind), b)
}

// Recall returns the last blob of a kind, and reports whether it had the given content.
func (x *Index) Recall(kind Note, content []byte) (Blob, bool) {
	t, err := readTable[Blob](x, string(kind))
	if err != nil {
		return Blob{}, false
	}
	defer t.free()
	address := x.Address(content)
	return t.about, bytes.Equal(t.rows, address[:])
}

// Forget drops every record of uploaded blobs, so that the next push uploads everything.
func (x *Index) Forget() error {
	// With no repository that holds the packs, the file of the origin says that they were forgotten.
	err := errors.Join(x.Retain(nil), os.WriteFile(x.path(originFile), nil, 0o600))
	return errors.Join(err, os.RemoveAll(x.path(baseFile)), os.RemoveAll(x.path(string(Amendment))), os.RemoveAll(x.path(string(Config))))
}

// Forgotten reports whether nothing has been pushed since Forget.
func (x *Index) Forgotten() bool {
	origin, err := os.ReadFile(x.path(originFile))
	return err == nil && len(origin) == 0
}
