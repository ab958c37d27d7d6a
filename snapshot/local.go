package snapshot

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/snapshot/internal/ledger"
)

// Seal says what can be proven of a snapshot's files.
type Seal int

const (
	// Unsealed means that only their lengths are known.
	Unsealed Seal = iota
	// Sealed means that their content is indexed, and has not been written to since.
	Sealed
	// Touched means that they may differ from their index, which Index would find out.
	Touched
)

// local is a snapshot's directory as it was at one moment.
type local struct {
	Snapshot
	dir   string
	stamp ledger.Stamp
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
	l := local{Snapshot: s, dir: dir, stamp: ledger.Stamp{Snapshot: s.ID}}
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

	book, err := ledger.Find(dir)
	var indexed ledger.Stamp
	if err == nil {
		if cause, damaged := book.Damage(l.stamp); damaged {
			return local{}, l.damaged(cause)
		}
		indexed, err = book.Stamp()
	}
	switch {
	case err != nil && !errors.Is(err, ledger.ErrAbsent):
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

// Inspect is Open, and also returns the seal. Its cost does not depend on the snapshot's size.
func Inspect(dir string) (Snapshot, Seal, error) {
	l, err := openLocal(dir)
	return l.Snapshot, l.seal, err
}

// Unseal must come before a hypervisor opens the files, since even one that never
// lets its guest run may write to them.
func Unseal(dir string) error {
	book, err := ledger.Find(dir)
	if errors.Is(err, ledger.ErrAbsent) {
		return nil
	} else if err != nil {
		return err
	}
	return book.DropIndex()
}

// Forget makes the next push from dir rely on no blob that was sent before.
func Forget(dir string) error {
	book, err := ledger.Open(dir)
	if err != nil {
		return err
	}
	return book.Forget()
}

// Index seals the snapshot in dir. Touched files that differ from their index
// are ErrUnreadable, also to Open, until they are put back. Progress may be nil.
func Index(ctx context.Context, dir string, progress func(Progress)) error {
	l, err := openLocal(dir)
	if err != nil || l.seal == Sealed {
		return err
	}
	book, err := ledger.Open(dir)
	if err != nil {
		return err
	}
	return l.index(ctx, book, &meter{report: progress})
}

func (l local) index(ctx context.Context, book *ledger.Ledger, m *meter) error {
	draft, err := book.Draft()
	if err != nil {
		return err
	}
	defer draft.Close()
	if _, err := l.scan(ctx, book, m, draft.AddPages); err != nil {
		return err
	}
	return draft.KeepAsIndex(l.stamp)
}

// Verify reads the whole snapshot in dir, and reports whether there was an index
// to compare it with. A difference has the effect that it has in Index.
func Verify(ctx context.Context, dir string, progress func(Progress)) (compared bool, err error) {
	l, err := openLocal(dir)
	if err != nil || l.seal == Unsealed {
		return false, err
	}
	book, err := ledger.Find(dir)
	if err != nil {
		return false, err
	}
	return l.scan(ctx, book, &meter{report: progress}, func([]ledger.Page) error { return nil })
}

// scan passes on the pages of the files, and compares them with the index if there is one.
func (l local) scan(ctx context.Context, book *ledger.Ledger, m *meter, use func([]ledger.Page) error) (compared bool, err error) {
	files, err := openFiles(l.dir, l.Files, os.O_RDONLY)
	if err != nil {
		return false, err
	}
	defer files.close()
	want, free, err := book.Index(l.ID)
	if compared = err == nil; compared {
		defer free()
	} else if !errors.Is(err, ledger.ErrAbsent) {
		return false, err
	}

	m.begin(Scanning, files.allocated())
	var differs *ledger.Page
	err = book.Scan(ctx, files, func(pages []ledger.Page, read int64) error {
		m.add(Progress{Done: read})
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
	if now, err := openLocal(l.dir); err != nil || !now.stamp.Equal(l.stamp) || now.seal != l.seal {
		return false, errors.Join(&os.PathError{Op: "read", Path: l.dir, Err: errors.New("the snapshot was changed or woken meanwhile")}, err)
	}
	if differs == nil && len(want) > 0 {
		differs = &want[0]
	}
	if differs != nil {
		return true, l.differs(book, *differs)
	}
	return compared, nil
}

// differs records that a page is not as indexed.
func (l local) differs(book *ledger.Ledger, page ledger.Page) error {
	cause := fmt.Sprintf("%s differs from what was saved, at byte %d", l.Files[page.At.File()].Name, page.At.Offset())
	return errors.Join(l.damaged(cause), book.NoteDamage(l.stamp, cause))
}

// files are those of a snapshot, in the order of its description.
type files []*os.File

func openFiles(dir string, listed []File, flags int) (opened files, err error) {
	for _, file := range listed {
		f, err := os.OpenFile(filepath.Join(dir, file.Name), flags, 0o600)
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
		_ = f.Close() // Whoever writes, syncs.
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

// Inherit lets the first push from dir reuse the blobs that are known in from,
// which must not be pushed meanwhile.
func Inherit(dir, from string) error {
	book, err := ledger.Find(from)
	if errors.Is(err, ledger.ErrAbsent) {
		return nil
	} else if err != nil {
		return err
	}
	return book.CopyTo(dir)
}
