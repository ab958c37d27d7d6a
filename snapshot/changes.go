package snapshot

import (
	"errors"
	"os"
	"path/filepath"
	"slices"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/snapshot/internal/pageindex"
)

// A snapshot's page list becomes the baseline when a hypervisor gets the files. Track adds what that hypervisor has changed,
// and the next scan reads only that. The changes count only while the files have the modification times that Track saw,
// so anything that writes to them unseen brings back the full scan.

// Unseal drops the index of the snapshot's files. Call it before each hypervisor that opens them, because it may write to
// them even if its guest never runs.
func Unseal(dir string) error {
	index, err := pageindex.Find(dir)
	if errors.Is(err, pageindex.ErrAbsent) {
		return nil
	} else if err != nil {
		return err
	}
	// Without a snapshot or changes that can be read, these are zero.
	l, _ := openLocal(dir)
	changes, _ := index.Changes()
	switch {
	case l.seal == Sealed:
		changes = pageindex.Changes{Baseline: l.ID, Files: l.Names()}
	case changes.Pulling && l.seal == Partial, changesHold(dir, changes):
		changes.Modified, changes.Pulling = nil, false
	default:
		return errors.Join(index.DropChanges(), index.DropPages())
	}
	return errors.Join(index.KeepChanges(changes), index.DropPages())
}

// Track notes where the files have changed since Unseal, by their names. Any other file may have changed anywhere.
// Nothing may be writing to them.
func Track(dir string, changed map[string]sparse.Set) error {
	index, err := pageindex.Find(dir)
	var changes pageindex.Changes
	if err == nil {
		changes, err = index.Changes()
	}
	if errors.Is(err, pageindex.ErrAbsent) {
		return nil
	} else if err != nil {
		return err
	}
	changes.Add(changed)
	// A pull that is under way still writes to the files, so their times would prove nothing.
	changes.Modified = nil
	if !IsPartial(dir) {
		changes.Modified = modified(dir, changes.Files)
	}
	return index.KeepChanges(changes)
}

func changesHold(dir string, c pageindex.Changes) bool {
	return len(c.Modified) > 0 && slices.Equal(c.Modified, modified(dir, c.Files))
}

// modified returns the times of the files, or nil if one has none.
func modified(dir string, names []string) (times []int64) {
	for _, name := range names {
		info, err := os.Stat(filepath.Join(dir, name))
		if err != nil {
			return nil
		}
		times = append(times, info.ModTime().UnixNano())
	}
	return times
}

// NoteWorkingSet records the parts of the named file that its guest needs first. A push tells the next pull of them.
func NoteWorkingSet(dir, file string, extents sparse.Set) error {
	index, err := pageindex.Open(dir)
	if err != nil {
		return err
	}
	return index.KeepWorkingSet(pageindex.WorkingSet{File: file, Extents: extents})
}

// InheritWorkingSet gives dir the working set of the snapshot in from, and nothing else of its index.
func InheritWorkingSet(dir, from string) error {
	index, err := pageindex.Find(from)
	if err != nil {
		return nil //nolint:nilerr // A working set only makes a wake faster.
	}
	inherited := index.WorkingSet()
	return NoteWorkingSet(dir, inherited.File, inherited.Extents)
}
