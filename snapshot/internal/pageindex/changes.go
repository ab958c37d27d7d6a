package pageindex

import (
	"errors"
	"math"
	"os"
	"slices"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/snapshot/internal/pagemap"
	"github.com/torpor/torpor/snapshot/internal/scratch"
)

const (
	changesFile    = "changes"
	workingSetFile = "working-set"
)

// Everything is the change of a file that is not tracked.
var Everything = sparse.Set{{End: math.MaxInt64}}

// Changes say where the files may differ from the baseline, which is the page list of an earlier snapshot.
type Changes struct {
	// Baseline is that snapshot's ID, and Files names its files.
	Baseline string   `json:"baseline"`
	Files    []string `json:"files"`
	// Modified has the times of those files when the changes were noted, as a Stamp does. It is empty while a guest may be
	// changing them further.
	Modified []int64 `json:"modified,omitempty"`
	// Pulling is true until a guest is started on files that are still being pulled.
	Pulling bool `json:"pulling,omitempty"`
	// Extents has those of each of Files. It may be empty.
	Extents []sparse.Set `json:"-"`
}

// Add adds the changes of the named files. Any other file may have changed anywhere.
func (c *Changes) Add(changed map[string]sparse.Set) {
	for n, name := range c.Files {
		more, known := changed[name]
		if !known {
			more = Everything
		}
		c.Extents[n] = c.Extents[n].Union(wholePages(more))
	}
}

func wholePages(s sparse.Set) (pages sparse.Set) {
	const within = pagemap.PageSize - 1
	for _, e := range s {
		pages = pages.Append(sparse.Extent{Start: e.Start &^ within, End: (min(e.End, math.MaxInt64-within) + within) &^ within})
	}
	return pages
}

// Of returns the changes of the named file.
func (c *Changes) Of(name string) sparse.Set {
	if n := slices.Index(c.Files, name); n >= 0 {
		return c.Extents[n]
	}
	return Everything
}

type changeRow struct {
	file int64
	sparse.Extent
}

// KeepChanges replaces the changes. If that fails, there are none.
func (x *Index) KeepChanges(c Changes) error {
	if err := x.DropChanges(); err != nil {
		return err
	}
	var rows []changeRow
	for n, set := range c.Extents {
		for _, e := range set {
			rows = append(rows, changeRow{int64(n), e})
		}
	}
	// Without changes, the next scan only takes longer.
	_ = keepRows(x, changesFile, c, scratch.Bytes(rows))
	return nil
}

// DropChanges makes the next scan read everything.
func (x *Index) DropChanges() error { return os.RemoveAll(x.path(changesFile)) }

// Changes returns what KeepChanges has stored, with an element of Extents for each file, or ErrAbsent.
func (x *Index) Changes() (Changes, error) {
	t, err := readTable[Changes](x, changesFile)
	if err != nil {
		return Changes{}, err
	}
	defer t.free()
	c := t.about
	c.Extents = make([]sparse.Set, len(c.Files))
	for _, row := range scratch.As[changeRow](t.rows) {
		c.Extents[row.file] = append(c.Extents[row.file], row.Extent)
	}
	return c, nil
}

// KeepAsBaseline stores the draft of a page list as the baseline.
func (d *Draft) KeepAsBaseline(snapshot string) error {
	return keep(d, baselineFile, Stamp{Snapshot: snapshot})
}

// HasBaseline reports whether the baseline is the page list of the given snapshot. It reads none of that.
func (x *Index) HasBaseline(snapshot string) bool {
	t, err := openTable[Stamp](x, baselineFile)
	if err != nil {
		return false
	}
	defer t.free()
	return t.about.Snapshot == snapshot
}

// Baseline is like Pages for the baseline.
func (x *Index) Baseline(snapshot string) (pages []Page, free func(), err error) {
	return x.pageList(baselineFile, snapshot)
}

// WorkingSet is the part of one file that a guest needs first when it wakes.
type WorkingSet struct {
	File    string     `json:"file"`
	Extents sparse.Set `json:"-"`
}

// KeepWorkingSet replaces the working set.
func (x *Index) KeepWorkingSet(w WorkingSet) error {
	return keepRows(x, workingSetFile, w, scratch.Bytes(w.Extents))
}

// WorkingSet returns the zero value if there is none.
func (x *Index) WorkingSet() WorkingSet {
	t, err := readTable[WorkingSet](x, workingSetFile)
	if err != nil {
		return WorkingSet{}
	}
	defer t.free()
	return WorkingSet{t.about.File, append(sparse.Set(nil), scratch.As[sparse.Extent](t.rows)...)}
}

func keepRows[T any](x *Index, name string, about T, rows []byte) error {
	d, err := x.Draft()
	if err != nil {
		return err
	}
	defer d.Close()
	_, err = d.Write(rows)
	return errors.Join(err, keep(d, name, about))
}
