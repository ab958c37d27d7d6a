package snapshot

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sync/errgroup"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/snapshot/internal/pageindex"
)

// A capture pushes files that their guest goes on using. Its page list becomes the baseline, so that the next capture or
// hibernation reads only what has changed since. Only the changes are copied during the pause. Any other page that the
// registry needs is read from the guest's own file, and checked against the page list.

// ErrOvertaken means that the guest has overwritten a page of a capture before that was sent. The next capture has that page among its changes.
var ErrOvertaken = errors.New("the guest has changed pages before they were sent")

// Capture is the state of a directory's files at one moment. Nothing else may use the directory's page index until its push has ended.
type Capture struct {
	dir     string
	files   []File
	index   *pageindex.Index
	changes pageindex.Changes
	// frozen, unless empty, is the directory that has the changed parts of each file.
	frozen string
	// atRest is true if no hypervisor has the files.
	atRest bool
}

// baselineChanges returns the changes since a baseline that the index has.
func baselineChanges(index *pageindex.Index) (_ pageindex.Changes, known bool) {
	changes, err := index.Changes()
	return changes, err == nil && index.HasBaseline(changes.Baseline)
}

// Backlog returns how much of the named files a capture would have to read, and reports whether the last one, or a snapshot, is known to have the rest.
func Backlog(dir string, names []string, changed map[string]sparse.Set) (bytes int64, hasBaseline bool) {
	c := &Capture{dir: dir}
	if index, err := pageindex.Find(dir); err == nil {
		c.changes, hasBaseline = baselineChanges(index)
		c.changes.Add(changed)
	}
	for _, name := range names {
		if info, err := os.Stat(filepath.Join(dir, name)); err == nil {
			bytes += min(c.changes.Of(name).Bytes(info.Size()), sparse.Allocated(info))
		}
	}
	return bytes, hasBaseline
}

// BeginCapture is like Track for a guest that is paused and will run on. Its hypervisor must then forget what it has
// tracked. Unless Freeze follows within the same pause, the capture is good only for Precopy.
func BeginCapture(dir string, names []string, changed map[string]sparse.Set) (*Capture, error) {
	c, err := openCapture(dir, names)
	if err != nil {
		return nil, err
	}
	if c.changes.Baseline == "" {
		return c, c.index.DropChanges()
	}
	c.changes.Add(changed)
	c.changes.Modified = nil
	return c, c.index.KeepChanges(c.changes)
}

// CaptureAtRest is for files that no hypervisor has, and that stay as they are until the capture's push has ended.
func CaptureAtRest(dir string, names []string) (*Capture, error) {
	c, err := openCapture(dir, names)
	if err != nil {
		return nil, err
	}
	c.atRest = true
	if !changesHold(dir, c.changes) {
		c.changes = pageindex.Changes{}
	}
	return c, nil
}

func openCapture(dir string, names []string) (c *Capture, err error) {
	if IsPartial(dir) {
		return nil, ErrPartial
	}
	c = &Capture{dir: dir}
	if c.index, err = pageindex.Open(dir); err != nil {
		return nil, err
	}
	if changes, known := baselineChanges(c.index); known {
		c.changes = changes
	}
	c.files, err = sizesOf(dir, names)
	return c, err
}

func sizesOf(dir string, names []string) (files []File, err error) {
	for _, name := range names {
		info, err := os.Stat(filepath.Join(dir, name))
		if err != nil {
			return nil, err
		}
		files = append(files, File{Name: name, Size: info.Size()})
	}
	return files, nil
}

// Freeze copies the changes into the directory to, which the caller removes after the push. The capture also gets the
// named files that are there already. Freeze syncs nothing.
func (c *Capture) Freeze(ctx context.Context, to string, present []string) error {
	copying, ctx := errgroup.WithContext(ctx)
	for _, file := range c.files {
		copying.Go(func() error {
			return sparse.DuplicateParts(ctx, filepath.Join(to, file.Name), filepath.Join(c.dir, file.Name), c.changes.Of(file.Name))
		})
	}
	more, err := sizesOf(to, present)
	err = errors.Join(err, copying.Wait())
	c.files, c.frozen = append(c.files, more...), to
	return err
}

// Precopy uploads the pages of a capture that the registry lacks, and moves no tag. The next push reuses them.
func (r *Remote) Precopy(ctx context.Context, vm string, c *Capture) error {
	_, err := r.pushFrom(ctx, vm, Lineage{Any: true}, func(p *push) (func(), error) {
		p.precopy = true
		return c.open(ctx, p, Label{ID: NewID()})
	})
	return err
}

// PushCapture is like Push for a capture that is frozen or at rest. It replaces whatever the tag holds.
func (r *Remote) PushCapture(ctx context.Context, vm string, c *Capture, label Label) (Stored, error) {
	return r.pushFrom(ctx, vm, Lineage{Any: true}, func(p *push) (func(), error) { return c.open(ctx, p, label) })
}

// open makes the capture's page list the baseline, and gives the push that and the files.
func (c *Capture) open(ctx context.Context, p *push, label Label) (free func(), err error) {
	p.local, p.index, p.capture = local{Snapshot: label.on(c.files), dir: c.dir}, c.index, c
	p.files, err = openFiles(cmp.Or(c.frozen, c.dir), c.files)
	if err != nil {
		return nil, err
	}
	if err := c.rebase(ctx, p); err != nil {
		return nil, err
	}
	p.pages, free, err = c.index.Baseline(p.ID)
	return free, err
}

func (c *Capture) rebase(ctx context.Context, p *push) error {
	draft, err := c.index.Draft()
	if err != nil {
		return err
	}
	defer draft.Close()
	p.meter.begin(Scanning, p.files.allocated())
	use := func(pages []pageindex.Page, read int64) error {
		p.meter.add(Progress{Done: read, Read: read})
		return draft.AddPages(pages)
	}
	if c.changes.Baseline == "" {
		err = c.index.Scan(ctx, p.files, use)
	} else if err = c.index.Rescan(ctx, p.files, c.changes, use); errors.Is(err, pageindex.ErrAbsent) {
		// The baseline is damaged, so the next capture reads everything.
		return errors.Join(ErrOvertaken, c.index.DropChanges())
	}
	if err != nil {
		return err
	}
	next := pageindex.Changes{Baseline: p.ID, Files: p.Names()}
	if c.atRest {
		next.Modified = modified(c.dir, next.Files)
	}
	return cmp.Or(draft.KeepAsBaseline(p.ID), c.index.KeepChanges(next))
}

// readUnfrozen fills in those pages of a run that Freeze has left in the guest's own file.
func (c *Capture) readUnfrozen(file int, data []byte, offset int64) error {
	name := c.files[file].Name
	changed := c.changes.Of(name).From(offset)
	if c.frozen == "" || len(changed) > 0 && changed[0].Start <= offset && changed[0].End >= offset+int64(len(data)) {
		return nil
	}
	own, err := os.Open(filepath.Join(c.dir, name))
	if err != nil {
		return err
	}
	defer own.Close()
	for ; len(data) > 0 && err == nil; data, offset = data[pageSize:], offset+pageSize {
		if !changed.Has(offset) {
			err = pageindex.ReadPages(own, data[:pageSize], offset)
		}
	}
	return err
}
