package gc

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot/pager"
)

// EraseFiles removes all of a discarded VM's files but its record. On a full disk, the record may not say yet that the VM is
// discarded, so it is stored as soon as there is room. The data goes last, since a record that still
// counted on it would keep a replacement pod waiting.
func EraseFiles(ctx context.Context, store *state.Store) error {
	dir := store.Dir()
	if err := pager.AwaitEnd(ctx, dir.Data()); err != nil {
		return err
	}
	entries, err := os.ReadDir(string(dir))
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	var others []string
	for _, entry := range entries {
		if path := filepath.Join(string(dir), entry.Name()); path != dir.Record() && path != dir.Data() {
			others = append(others, path)
		}
	}
	for _, paths := range [][]string{others, {dir.Data()}} {
		for _, path := range paths {
			if err := os.RemoveAll(path); err != nil {
				return err
			}
		}
		if stored, err := dir.ReadRecord(); err == nil && stored.Stage != lifecycle.Discarded {
			store.Note(store.Record())
		}
	}
	return nil
}
