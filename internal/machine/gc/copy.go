package gc

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot"
)

// busyTimeout is how long a command waits for a VM's files. It outlasts a worker's look at them, but not a transfer.
const busyTimeout = 2 * time.Second

// Copy is what a node has of one VM. Its methods are safe whether or not the daemon runs.
type Copy struct {
	// Name is the VM's name in the registry.
	Name string
	Pod  spec.Pod
	// Left is when the VM was first seen without that pod, if it has been.
	Left time.Time
	// Displaced is true if the node has another VM under the same name, which is the one that counts.
	Displaced bool
	// Saved is true if the VM is hibernated, at the snapshot with the given ID. A sleeping VM counts as running, and so does a volume that is in use.
	Saved bool
	ID    string
	// Pushed is the reference under which the registry took that snapshot, if it did.
	Pushed string
	// Dir holds a saved VM's files, which take Bytes of the disk.
	Dir   string
	Bytes int64
	// Snapshot is what the files hold, unless Absence says why they are not the VM's snapshot.
	Snapshot snapshot.Snapshot
	Absence  error

	dir      state.Dir
	record   state.Record
	disowned bool
}

// Copies lists a node's copies, the longest hibernated first. It changes nothing, and returns
// all that it can read, even with an error.
func Copies(root state.Root) (copies []Copy, problems error) {
	dirs, problems := root.Dirs()
	for _, dir := range dirs {
		r, err := dir.ReadRecord()
		if err == nil {
			copies = append(copies, CopyOf(dir, r))
		} else if !errors.Is(err, os.ErrNotExist) {
			problems = errors.Join(problems, err)
		}
	}
	slices.SortStableFunc(copies, func(a, b Copy) int { return a.Snapshot.Created.Compare(b.Snapshot.Created) })
	return copies, problems
}

// CopyOf looks at the files of the VM with the given directory and record.
func CopyOf(dir state.Dir, r state.Record) Copy {
	c := Copy{
		Name: r.Repository(), Pod: r.Pod, Left: r.Left, Displaced: r.Displaced, Saved: r.Hibernated() && len(r.Users) == 0,
		Dir: dir.Data(), Absence: snapshot.ErrAbsent, dir: dir, record: r,
	}
	if !c.Saved {
		return c
	}
	c.ID = r.Snapshot.ID
	c.disowned = dir.Marked(state.DisownedMarker)
	if !c.disowned {
		c.Pushed = r.Snapshot.Reference
	}
	c.Snapshot, _, c.Absence = dir.OpenSnapshot(r)
	c.Bytes = allocated(c.Dir) + allocated(c.Dir+snapshot.PartialSuffix)
	return c
}

// allocated returns the space that the files below dir take. A file that vanishes meanwhile takes none.
func allocated(dir string) (bytes int64) {
	_ = filepath.WalkDir(dir, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			if info, err := entry.Info(); err == nil {
				bytes += sparse.Allocated(info)
			}
		}
		return nil
	})
	return bytes
}

// RecordID returns the ID by which Leases know the copy. It is empty for a nil copy.
func (c *Copy) RecordID() string {
	if c == nil {
		return ""
	}
	return c.record.ID
}

// hasFiles reports whether a saved VM's directory has any of its state, whole or not.
func (c Copy) hasFiles() bool { return !errors.Is(c.Absence, snapshot.ErrAbsent) || c.dir.HasRemains() }

// RanPast reports whether the VM descends from the given snapshot, and has newer state.
func (c Copy) RanPast(s snapshot.Snapshot) bool { return c.record.RanPast(s) }

// CheckSpare returns nil only if the registry's copy has just been read and found whole, and
// otherwise ErrMayBeOnlyCopy. If the registry's copy is damaged, this one is marked to be sent again.
func (c Copy) CheckSpare(ctx context.Context, remote *snapshot.Remote) error {
	_, err := c.MayGo(ctx, remote, Grounds{})
	if errors.Is(err, snapshot.ErrDamaged) && c.Absence == nil {
		return errors.Join(err, c.Resend(ctx))
	}
	return err
}

// Drop removes the files of a copy that passes CheckSpare. It works on a full disk. A later wake pulls the files.
func (c Copy) Drop(ctx context.Context, remote *snapshot.Remote) error {
	if err := c.CheckSpare(ctx, remote); err != nil {
		return err
	}
	return c.change(ctx, c.removeFiles)
}

// ForceDrop removes the files although they may be the only copy. The cluster goes on remembering the VM.
func (c Copy) ForceDrop(ctx context.Context) error {
	return c.change(ctx, func() error { return c.giveUp(ctx) })
}

// Discard calls first, and if that succeeds, removes the files and gives up the VM's state for good.
// The node then forgets the VM, unless it has a pod.
func (c Copy) Discard(ctx context.Context, first func() error) error {
	return c.change(ctx, func() error {
		if err := first(); err != nil {
			return err
		}
		if err := c.giveUp(ctx); err != nil {
			return err
		}
		return c.mark(state.DiscardedMarker)
	})
}

// Resend has the node push the whole VM again, and keep its copy until then. A running VM is pushed when it is next saved.
func (c Copy) Resend(ctx context.Context) error {
	return c.change(ctx, func() error { return errors.Join(snapshot.Forget(c.Dir), c.mark(state.DisownedMarker)) })
}

// CopyDisk verifies the snapshot, and copies its disk into a new directory.
func (c Copy) CopyDisk(ctx context.Context, dir string, progress func(snapshot.Progress)) error {
	return c.change(ctx, func() error {
		if snapshot.IsPartial(c.Dir) {
			return snapshot.ErrPartial
		}
		if _, err := snapshot.Verify(ctx, c.Dir, progress); err != nil {
			return err
		}
		return errors.Join(os.Mkdir(dir, 0o700), sparse.Copy(ctx, filepath.Join(dir, state.DiskFile), c.dir.File(state.DiskFile)))
	})
}

// change calls do with the VM's files locked, if the VM is still as it was listed.
func (c Copy) change(ctx context.Context, do func() error) error {
	ctx, cancel := context.WithTimeout(ctx, busyTimeout)
	defer cancel()
	unlock, err := c.dir.Lock(ctx)
	if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("the node is working on %s; try again", c.Name)
	}
	if err != nil {
		return err
	}
	defer unlock()
	r, err := c.dir.ReadRecord()
	if err != nil {
		return err
	}
	if now := CopyOf(c.dir, r); now.Saved != c.Saved || now.ID != c.ID || now.Pushed != c.Pushed {
		return fmt.Errorf("%s has woken or changed meanwhile", c.Name)
	}
	return do()
}

func (c Copy) giveUp(ctx context.Context) error {
	if _, err := c.MayGo(ctx, nil, Grounds{GivenUp: true}); err != nil {
		return err
	}
	if err := c.removeFiles(); err != nil {
		return err
	}
	return errors.Join(os.Mkdir(c.Dir, 0o700), c.mark(state.DisownedMarker))
}

func (c Copy) removeFiles() error {
	if !c.Saved {
		return fmt.Errorf("%s is not hibernated", c.Name)
	}
	if err := snapshot.Revoke(c.Dir); err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return errors.Join(os.RemoveAll(c.Dir), os.RemoveAll(c.Dir+snapshot.PartialSuffix))
}

func (c Copy) mark(marker string) error { return durable.WriteFile(c.dir.File(marker), nil) }
