package partial

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/snapshot/internal/pageindex"
	"github.com/torpor/torpor/snapshot/internal/pagemap"
	"github.com/torpor/torpor/snapshot/internal/scratch"
)

// Sync makes the pages that are present now outlast a restart of the host. Any process may call it at any time.
func Sync(dir string) error {
	source, err := ReadSource(dir)
	if err == nil {
		err = source.sync(dir)
	}
	// The copy may have become whole meanwhile.
	if lacks, unknown := Lacks(dir); !lacks && unknown == nil {
		return nil
	}
	return err
}

func (s Source) sync(dir string) error {
	if !thisBoot(dir) {
		return nil
	}
	synced, err := os.OpenFile(path(dir, syncedFile), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer synced.Close()
	// The lock keeps an older bitmap from replacing a newer one.
	if err := unix.Flock(int(synced.Fd()), unix.LOCK_EX); err != nil {
		return err
	}
	defer func() { _ = unix.Flock(int(synced.Fd()), unix.LOCK_UN) }() // A child that is just starting would keep it.
	// A bit is set only after its page has been written, so the bitmap is read first.
	now, nowErr := os.ReadFile(path(dir, liveFile))
	before, beforeErr := os.ReadFile(synced.Name())
	if err := errors.Join(nowErr, beforeErr); err != nil || len(now) != len(before) {
		return errors.Join(fmt.Errorf("read %s", synced.Name()), err)
	}
	if err := s.syncFiles(dir); err != nil {
		return err
	}
	for at := 0; at < len(now); at += pageSize {
		if end := min(at+pageSize, len(now)); !bytes.Equal(now[at:end], before[at:end]) {
			if _, err := synced.WriteAt(now[at:end], int64(at)); err != nil {
				return err
			}
		}
	}
	return synced.Sync()
}

// SyncLayout makes the files that Begin has made, and their sizes, outlast a restart of the host.
func SyncLayout(dir string) error {
	s, err := ReadSource(dir)
	for _, name := range []string{liveFile, syncedFile, s.addressesFile()} {
		err = errors.Join(err, durable.Sync(path(dir, name)))
	}
	return errors.Join(err, s.syncFiles(dir))
}

// Settle makes the files that are not paged, which must lack nothing, outlast a restart of the host. A download never
// writes to them again, so they may be replaced.
func (c *Copy) Settle(paged []string) error {
	settled := make(bitmap, len(c.present))
	for n, file := range c.Files {
		if slices.Contains(paged, file.Name) {
			continue
		}
		if err := c.files[n].Sync(); err != nil {
			return err
		}
		for s := range c.spansIn(n, 0, file.Size) {
			settled.set(s.first, s.end)
		}
	}
	synced, err := c.open(path(c.dir, syncedFile))
	if err != nil {
		return err
	}
	_, err = synced.WriteAt(scratch.Bytes(settled), 0)
	return errors.Join(err, synced.Sync())
}

func (s Source) syncFiles(dir string) error {
	for _, file := range s.Files {
		if err := durable.Sync(filepath.Join(dir, file.Name)); err != nil {
			return err
		}
	}
	return nil
}

// Finish syncs files that lack nothing any more, and makes their directory whole. Moved is for the Status.
func (c *Copy) Finish(moved int64) error {
	if absent := c.Absent(); absent > 0 {
		return fmt.Errorf("the copy still lacks %d pages", absent)
	}
	// These descriptors have been open all along, so they report each write that has failed since.
	for _, f := range c.files {
		if err := f.Sync(); err != nil {
			return err
		}
	}
	_ = Status{Began: ReadStatus(c.dir).Began, Ended: time.Now(), Pages: c.Pages, Moved: moved}.Write(c.dir) // It is only shown.
	if err := errors.Join(os.Remove(path(c.dir, sourceFile)), durable.Sync(filepath.Join(c.dir, Dir))); err != nil {
		return err
	}
	entries, _ := os.ReadDir(filepath.Join(c.dir, Dir))
	for _, entry := range entries {
		if entry.Name() != statusFile && !strings.HasPrefix(entry.Name(), Foreign) {
			_ = os.Remove(path(c.dir, entry.Name())) // What stays only takes space.
		}
	}
	return nil
}

// Foreign begins the names of the files in Dir that Finish leaves to their owners.
const Foreign = "pager"

// Describe tells the page index of the packs, and adds the snapshot's pages to the draft. A page whose frame has never
// been needed has the zero address, and exact is true if there is none.
func (c *Copy) Describe(index *pageindex.Index, pages *pageindex.Draft) (exact bool, err error) {
	data, err := c.mapped(c.addresses, unix.PROT_READ)
	if err != nil {
		return false, err
	}
	stored := scratch.As[pageindex.StoredPage](data)
	if len(stored) < c.plan.firstFrames[len(c.Packs)]*FramePages {
		return false, fmt.Errorf("%s is cut short", c.addresses.Name())
	}
	for n, pack := range c.Packs {
		if err := index.AddPack(pack, stored[c.plan.firstFrames[n]*FramePages:][:pack.Pages]); err != nil {
			return false, err
		}
	}
	if err := index.KeepLastMap(c.Packs, pagemap.Join(c.runs)); err != nil {
		return false, err
	}
	exact = true
	var batch []pageindex.Page
	for n := range len(c.pieces) - 1 {
		s := c.span(n)
		batch = slices.Grow(batch[:0], FramePages)
		for k := range s.end - s.first {
			batch = append(batch, pageindex.Page{At: s.at + pagemap.Place(k), Address: stored[s.slot+k].Address})
			exact = exact && batch[k].Address != pageindex.Address{}
		}
		if err := pages.AddPages(batch); err != nil {
			return false, err
		}
	}
	return exact, nil
}

func (c *Copy) runs(yield func(pagemap.Run) bool) {
	for n := range len(c.pieces) - 1 {
		s := c.span(n)
		f := c.frameOf(s.slot)
		if !yield(pagemap.Run{At: s.at, Count: uint64(s.end - s.first), Number: c.Packs[f.Pack].First + uint64(f.N*FramePages) + uint64(s.slot%FramePages)}) {
			return
		}
	}
}

// BasePath returns where the directory keeps a link to the base file with the given key, until it is whole.
func BasePath(dir, key string) string { return path(dir, "base-"+key) }
