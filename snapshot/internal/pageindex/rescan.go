package pageindex

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sort"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/snapshot/internal/pagemap"
)

// Rescan is like Scan, but reads only what has changed, and takes all other pages from the baseline. It returns ErrAbsent,
// possibly after calls of use, if the baseline does not have them.
func (x *Index) Rescan(ctx context.Context, files []*os.File, c Changes, use func(pages []Page, bytes int64) error) error {
	baseline, free, err := x.Baseline(c.Baseline)
	if err != nil {
		return err
	}
	defer free()
	for n, f := range files {
		m := merge{file: n, use: use, changed: Everything}
		info, err := f.Stat()
		if err != nil {
			return err
		}
		if was := slices.Index(c.Files, filepath.Base(f.Name())); was >= 0 {
			m.changed = c.Extents[was]
			m.old = before(baseline, pagemap.At(was, info.Size()+pagemap.PageSize-1))[len(before(baseline, pagemap.At(was, 0))):]
		}
		err = x.scanParts(ctx, files, func(yield func(int, sparse.Set) bool) { yield(n, m.changed) }, m.add)
		if err == nil {
			err = m.carry(pagemap.Limit)
		}
		if err := errors.Join(err, m.flush(0)); err != nil {
			return err
		}
	}
	return nil
}

// before returns the pages that come before a place.
func before(pages []Page, at pagemap.Place) []Page {
	return pages[:sort.Search(len(pages), func(n int) bool { return pages[n].At >= at })]
}

// merge puts the pages that were read from one file in order with those that it has had all along.
type merge struct {
	file int
	// old is the rest of the file's pages in the baseline, and changed the rest of its changes.
	old     []Page
	changed sparse.Set
	batch   []Page
	use     func(pages []Page, bytes int64) error
}

func (m *merge) add(read []Page, bytes int64) error {
	for _, page := range read {
		if err := m.carry(page.At); err != nil {
			return err
		}
		m.batch = append(m.batch, page)
	}
	return m.flush(bytes)
}

// carry passes on the unchanged pages that come before a place.
func (m *merge) carry(until pagemap.Place) error {
	for len(m.old) > 0 {
		offset, was := m.old[0].At.Offset(), m.old[0].At.File()
		if pagemap.At(m.file, offset) >= until {
			break
		}
		m.changed = m.changed.From(offset)
		if len(m.changed) > 0 && m.changed[0].Start < offset+pagemap.PageSize {
			m.old = m.old[1:]
			continue
		}
		// A page that was read lies in a change, so none comes before the next of those.
		same := m.old[:min(len(m.old), carryPages)]
		if len(m.changed) > 0 {
			same = before(same, pagemap.At(was, m.changed[0].Start))
		}
		m.old = m.old[len(same):]
		for _, page := range same {
			if page.Address == (Address{}) {
				return ErrAbsent
			}
			m.batch = append(m.batch, Page{page.At - pagemap.At(was, 0) + pagemap.At(m.file, 0), page.Address})
		}
		if len(m.batch) >= carryPages {
			if err := m.flush(0); err != nil {
				return err
			}
		}
	}
	return nil
}

// carryPages is how many pages are passed on at a time.
const carryPages = 8192

func (m *merge) flush(bytes int64) error {
	batch := m.batch
	m.batch = batch[:0]
	return m.use(batch, bytes)
}
