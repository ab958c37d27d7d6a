package snapshot

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/snapshot/internal/pageindex"
	"github.com/torpor/torpor/snapshot/internal/partial"
)

// Seal says how much is known about the integrity of a snapshot's files.
type Seal int

const (
	// Unsealed means that the files have no page index, so only their sizes can be checked.
	Unsealed Seal = iota
	// Sealed means that the files are indexed, and have not been modified since.
	Sealed
	// Touched means that the files were modified after they were indexed. Index finds out whether
	// their content changed.
	Touched
	// Partial means that the files still lack pages, and so must be read only through a pager.
	Partial
)

// local is the state of a snapshot's directory when it was opened.
type local struct {
	Snapshot
	dir   string
	stamp pageindex.Stamp
	seal  Seal
}

func openLocal(dir string) (local, error) {
	data, err := os.ReadFile(filepath.Join(dir, descriptionFile))
	if errors.Is(err, os.ErrNotExist) {
		return local{}, fmt.Errorf("%w in %s", ErrAbsent, dir)
	} else if err != nil {
		return local{}, err
	}
	s, err := decode(data)
	if err != nil {
		return local{}, fmt.Errorf("%s: %w", dir, err)
	}
	l := local{Snapshot: s, dir: dir, stamp: pageindex.Stamp{Snapshot: s.ID}}
	for _, file := range s.Files {
		info, err := os.Stat(filepath.Join(dir, file.Name))
		switch {
		case errors.Is(err, os.ErrNotExist):
			return local{}, fmt.Errorf("%w in %s: %s is missing", ErrAbsent, dir, file.Name)
		case err != nil:
			return local{}, err
		case info.Size() != file.Size:
			return local{}, fmt.Errorf("%s: %w: %s has %d bytes instead of %d", dir, ErrUnreadable, file.Name, info.Size(), file.Size)
		}
		l.stamp.Modified = append(l.stamp.Modified, info.ModTime().UnixNano())
	}
	if lacks, err := partial.Lacks(dir); lacks || err != nil {
		l.seal = Partial
		return l, err
	}

	index, err := pageindex.Find(dir)
	var indexed pageindex.Stamp
	if err == nil {
		if cause, damaged := index.Damage(l.stamp); damaged {
			return local{}, l.damaged(cause)
		}
		indexed, err = index.Stamp()
	}
	switch {
	case err != nil && !errors.Is(err, pageindex.ErrAbsent):
		return local{}, err
	case indexed.Equal(l.stamp):
		l.seal = Sealed
	case indexed.Snapshot == s.ID:
		l.seal = Touched
	}
	return l, nil
}

func (l local) damaged(cause string) error {
	return fmt.Errorf("%s: %w: %s", l.dir, ErrUnreadable, cause)
}

// Inspect is like Open, and also returns the Seal. Its cost does not depend on the snapshot's size.
func Inspect(dir string) (Snapshot, Seal, error) {
	l, err := openLocal(dir)
	return l.Snapshot, l.seal, err
}

// Forget makes the next push from dir upload everything, instead of reusing earlier blobs.
func Forget(dir string) error {
	index, err := pageindex.Open(dir)
	if err != nil {
		return err
	}
	return index.Forget()
}

// Index seals the snapshot in dir. If Touched files differ from their index, it returns ErrUnreadable,
// and so does Open until the files are restored. Progress may be nil.
func Index(ctx context.Context, dir string, progress func(Progress)) error {
	l, err := openLocal(dir)
	if err != nil || l.seal == Sealed {
		return err
	}
	index, err := pageindex.Open(dir)
	if err != nil {
		return err
	}
	return l.buildIndex(ctx, index, &meter{report: progress})
}

// buildIndex reads only what has changed, if that is known, and otherwise everything.
func (l local) buildIndex(ctx context.Context, index *pageindex.Index, m *meter) error {
	build := func(read func(use func([]pageindex.Page) error) error) error {
		draft, err := index.Draft()
		if err != nil {
			return err
		}
		defer draft.Close()
		if err := read(draft.AddPages); err != nil {
			return err
		}
		return draft.KeepAsPages(l.stamp)
	}
	if changes, err := index.Changes(); err == nil && l.seal == Unsealed && changesHold(l.dir, changes) {
		err := build(func(use func([]pageindex.Page) error) error { return l.rescan(ctx, index, changes, m, use) })
		if !errors.Is(err, pageindex.ErrAbsent) {
			return err
		}
	}
	return build(func(use func([]pageindex.Page) error) error {
		_, err := l.scan(ctx, index, m, use)
		return err
	})
}

func (l local) rescan(ctx context.Context, index *pageindex.Index, changes pageindex.Changes, m *meter, use func([]pageindex.Page) error) error {
	files, err := openFiles(l.dir, l.Files)
	if err != nil {
		return err
	}
	defer files.close()
	m.begin(Scanning, files.allocated())
	err = index.Rescan(ctx, files, changes, func(pages []pageindex.Page, read int64) error {
		m.add(Progress{Done: read, Read: read})
		return use(pages)
	})
	if err != nil {
		return err
	}
	return l.checkUnchanged()
}

func (l local) checkUnchanged() error {
	if now, err := openLocal(l.dir); err != nil || !now.stamp.Equal(l.stamp) || now.seal != l.seal {
		return errors.Join(&os.PathError{Op: "read", Path: l.dir, Err: errors.New("the snapshot was changed, or its VM was woken, while it was being read")}, err)
	}
	return nil
}

// Verify reads the whole snapshot in dir and compares it with its page index. It reports whether there
// was an index to compare with. A difference is handled as in Index.
func Verify(ctx context.Context, dir string, progress func(Progress)) (compared bool, err error) {
	l, err := openLocal(dir)
	if err != nil || l.seal == Unsealed || l.seal == Partial {
		return false, err
	}
	index, err := pageindex.Find(dir)
	if err != nil {
		return false, err
	}
	return l.scan(ctx, index, &meter{report: progress}, func([]pageindex.Page) error { return nil })
}

// scan hashes the pages of the files and passes them to use. It also compares them with the page
// index, if there is one.
func (l local) scan(ctx context.Context, index *pageindex.Index, m *meter, use func([]pageindex.Page) error) (compared bool, err error) {
	if l.seal == Partial {
		return false, fmt.Errorf("%s: %w", l.dir, ErrPartial)
	}
	files, err := openFiles(l.dir, l.Files)
	if err != nil {
		return false, err
	}
	defer files.close()
	want, free, err := index.Pages(l.ID)
	compared = err == nil
	if compared {
		defer free()
	} else if !errors.Is(err, pageindex.ErrAbsent) {
		return false, err
	}

	m.begin(Scanning, files.allocated())
	var differs *pageindex.Page
	err = index.Scan(ctx, files, func(pages []pageindex.Page, read int64) error {
		m.add(Progress{Done: read, Read: read})
		for n := 0; compared && differs == nil && n < len(pages); n++ {
			switch {
			case len(want) == 0 || pages[n].At < want[0].At:
				differs = &pages[n]
			case pages[n] != want[0]:
				differs = &want[0]
			default:
				want = want[1:]
			}
		}
		return use(pages)
	})
	if err != nil {
		return false, err
	}
	if err := l.checkUnchanged(); err != nil {
		return false, err
	}
	if differs == nil && len(want) > 0 {
		differs = &want[0]
	}
	if differs != nil {
		return true, l.differs(index, *differs)
	}
	return compared, nil
}

// differs records that a page does not match the index, and returns the error for that.
func (l local) differs(index *pageindex.Index, page pageindex.Page) error {
	cause := fmt.Sprintf("%s differs from what was saved, at byte %d", l.Files[page.At.File()].Name, page.At.Offset())
	return errors.Join(l.damaged(cause), index.NoteDamage(l.stamp, cause))
}

// files are the open files of a snapshot, in the order of its description.
type files []*os.File

func openFiles(dir string, listed []File) (opened files, err error) {
	for _, file := range listed {
		f, err := os.Open(filepath.Join(dir, file.Name))
		if err != nil {
			opened.close()
			return nil, err
		}
		opened = append(opened, f)
	}
	return opened, nil
}

func (fs files) close() {
	for _, f := range fs {
		_ = f.Close()
	}
}

func (fs files) allocated() (bytes int64) {
	for _, f := range fs {
		if info, err := f.Stat(); err == nil {
			bytes += sparse.Allocated(info)
		}
	}
	return bytes
}

// Inherit copies the page index of the snapshot in from, so that the first push from dir can reuse its
// blobs. No push from that directory may run at the same time.
func Inherit(dir, from string) error {
	index, err := pageindex.Find(from)
	if errors.Is(err, pageindex.ErrAbsent) {
		return nil
	} else if err != nil {
		return err
	}
	return index.CopyTo(dir)
}
