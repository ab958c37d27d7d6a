package machine

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/snapshot"
)

// disownedFile, in the data directory, says that the registry's copy does not
// count, whatever the record says. Another process can leave it for the worker.
const disownedFile = ".disowned"

// discardedFile, beside it, says that the state has been given up on purpose.
const discardedFile = ".discarded"

// busyTimeout outlasts a worker's look at its files, but not a transfer.
const busyTimeout = 2 * time.Second

var lockPoll = backoff.Policy{First: time.Millisecond, Max: 50 * time.Millisecond}

// lockFiles keeps other processes and goroutines from a saved machine's files.
func lockFiles(ctx context.Context, dir string) (release func(), err error) {
	f, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	err = lockPoll.Until(ctx, func() (bool, error) {
		if err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); !errors.Is(err, unix.EWOULDBLOCK) {
			return true, err
		}
		return false, nil
	})
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return func() {
		_ = unix.Flock(int(f.Fd()), unix.LOCK_UN) // A child that is just starting shares the descriptor.
		_ = f.Close()
	}, nil
}

// Copy is what a state directory holds under one VM name. Its methods are safe
// whether or not a manager runs.
type Copy struct {
	// Name is the VM's in the registry.
	Name string
	Pod  Pod
	// Left is when it was first seen without that pod, if it has been.
	Left time.Time
	// Displaced is true if the node has another VM under the same name, which is the one that counts.
	Displaced bool
	// Saved means that the snapshot with the given ID is the VM's newest state. One that sleeps counts as running.
	Saved bool
	ID    string
	// Pushed is the reference under which the registry took that snapshot, if it did.
	Pushed string
	// Dir holds a saved VM's files, which take Bytes. Absence is why they are not its snapshot.
	Dir     string
	Bytes   int64
	Absence error
	// Snapshot is set if they are.
	Snapshot snapshot.Snapshot

	record record
}

// Copies lists those in a manager's directory, the longest hibernated first. It
// changes nothing, and returns all that it can read even with an error.
func Copies(root string) (copies []Copy, problems error) {
	entries, err := os.ReadDir(root)
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		if !entry.IsDir() {
			continue
		}
		if c, err := readCopy(filepath.Join(root, entry.Name())); err == nil {
			copies = append(copies, c)
		} else if !errors.Is(err, os.ErrNotExist) {
			problems = errors.Join(problems, err)
		}
	}
	slices.SortStableFunc(copies, func(a, b Copy) int { return a.Snapshot.Created.Compare(b.Snapshot.Created) })
	return copies, problems
}

func readCopy(dir string) (Copy, error) {
	r, err := readRecord(dir)
	if err != nil {
		return Copy{}, err
	}
	return copyOf(dir, r), nil
}

func copyOf(dir string, r record) Copy {
	c := Copy{Name: r.repository(), Pod: r.Pod, Left: r.Left, Displaced: r.Displaced, Saved: r.hibernated(), Dir: filepath.Join(dir, dataDir), Absence: snapshot.ErrAbsent, record: r}
	if !c.Saved {
		return c
	}
	if c.ID = r.Snapshot.ID; !marked(c.Dir, disownedFile) {
		c.Pushed = r.Snapshot.Reference
	}
	c.Snapshot, _, c.Absence = r.openSnapshot(c.Dir)
	for _, part := range c.parts() {
		_ = filepath.WalkDir(part, func(_ string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() {
				if info, err := entry.Info(); err == nil {
					c.Bytes += sparse.Allocated(info)
				}
			}
			return nil // What vanishes meanwhile takes no space.
		})
	}
	return c
}

func marked(dir, marker string) bool {
	_, err := os.Stat(filepath.Join(dir, marker))
	return err == nil
}

func (c Copy) parts() []string { return []string{c.Dir, c.Dir + snapshot.PartialSuffix} }

// RanPast reports whether the VM has newer state than the given snapshot, which it descends from.
func (c Copy) RanPast(s snapshot.Snapshot) bool { return c.record.ranPast(s) }

// CheckSpare returns nil only if the registry's copy has just been read and found whole,
// and otherwise ErrMayBeOnlyCopy. One that is damaged is marked to be sent again.
func (c Copy) CheckSpare(ctx context.Context, remote *snapshot.Remote) error {
	err := c.mayGo(ctx, remote, grounds{})
	if errors.Is(err, snapshot.ErrDamaged) && c.Absence == nil {
		return errors.Join(err, c.Resend(ctx))
	}
	return err
}

// change calls do while the VM is still as it was listed, and no one else has its files.
func (c Copy) change(ctx context.Context, do func() error) error {
	waiting, cancel := context.WithTimeout(ctx, busyTimeout)
	defer cancel()
	release, err := lockFiles(waiting, filepath.Dir(c.Dir))
	if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("the node is working on %s; try again", c.Name)
	} else if err != nil {
		return err
	}
	defer release()
	now, err := readCopy(filepath.Dir(c.Dir))
	if err != nil {
		return err
	} else if now.Saved != c.Saved || now.ID != c.ID || now.Pushed != c.Pushed {
		return fmt.Errorf("%s has woken or changed meanwhile", c.Name)
	}
	return do()
}

// Drop removes the files of a copy that passes CheckSpare, which takes no room on the disk. A wake then pulls them.
func (c Copy) Drop(ctx context.Context, remote *snapshot.Remote) error {
	if err := c.CheckSpare(ctx, remote); err != nil {
		return err
	}
	return c.change(ctx, c.remove)
}

func (c Copy) remove() error {
	if !c.Saved {
		return fmt.Errorf("%s is not hibernated", c.Name)
	}
	if err := snapshot.Revoke(c.Dir); err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return errors.Join(os.RemoveAll(c.parts()[0]), os.RemoveAll(c.parts()[1]))
}

// ForceDrop removes the files although they may be the only copy. The cluster goes on remembering the VM.
func (c Copy) ForceDrop(ctx context.Context) error {
	return c.change(ctx, func() error { return c.giveUp(ctx) })
}

// Discard removes the files and gives up the VM's state for good, once first has succeeded.
// The node then forgets a VM that has no pod.
func (c Copy) Discard(ctx context.Context, first func() error) error {
	return c.change(ctx, func() error {
		if err := first(); err != nil {
			return err
		}
		if err := c.giveUp(ctx); err != nil {
			return err
		}
		return durable.WriteFile(filepath.Join(c.Dir, discardedFile), nil)
	})
}

func (c Copy) giveUp(ctx context.Context) error {
	if err := c.mayGo(ctx, nil, grounds{discarded: true}); err != nil {
		return err
	}
	if err := c.remove(); err != nil {
		return err
	}
	return errors.Join(os.Mkdir(c.Dir, 0o700), c.disown())
}

// Resend has the node push the whole VM, now if it is saved and otherwise when it
// is, and keep its copy until then.
func (c Copy) Resend(ctx context.Context) error {
	return c.change(ctx, func() error { return errors.Join(snapshot.Forget(c.Dir), c.disown()) })
}

func (c Copy) disown() error { return durable.WriteFile(filepath.Join(c.Dir, disownedFile), nil) }
