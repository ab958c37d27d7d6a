package checkpoint

import (
	"context"
	"errors"
	"time"

	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/internal/machine/transfer"
	"github.com/torpor/torpor/snapshot"
)

const (
	// MostFrozen is how much a guest may have changed for its pause to copy that. More is first uploaded while it runs.
	MostFrozen = 256 << 20
	// maxPrecopies ends that for a guest which changes faster than the registry can follow.
	maxPrecopies = 3
	// maxCaptures limits the pauses for one attempt. A second is needed only if the registry has lost pages, or needs a repack.
	maxCaptures = 3
)

// Captured is a VM and its stored volumes at one moment.
type Captured struct {
	Record state.Record
	Time   time.Time
	VM     *snapshot.Capture
	// Volumes has an element for each of the machine's disks, which is zero unless that is Checkpointed.
	Volumes []CapturedVolume
}

// CapturedVolume is one stored volume of a Captured.
type CapturedVolume struct {
	Machine state.Machine
	*snapshot.Capture
}

// Guest is a VM that runs or sleeps.
type Guest interface {
	// Backlog returns how much a capture would have to copy, and reports whether the registry may have all the rest.
	Backlog(context.Context) (bytes int64, hasBaseline bool, err error)
	// Capture pauses the guest for a moment. Unless freeze is true, the result is good only for Precopy.
	Capture(ctx context.Context, freeze bool) (Captured, error)
}

// Precopy uploads what a guest has changed while it runs on, until no more than so many bytes are left for its next pause.
func Precopy(ctx context.Context, remote *snapshot.Remote, guest Guest, leave int64) error {
	for n := 0; ; n++ {
		if bytes, hasBaseline, err := guest.Backlog(ctx); err != nil || hasBaseline && bytes <= leave || n == maxPrecopies {
			return err
		}
		captured, err := guest.Capture(ctx, false)
		if err != nil {
			return err
		}
		err = remote.Precopy(ctx, captured.Record.Repository(), captured.VM)
		for n, volume := range captured.Volumes {
			if err == nil && volume.Capture != nil {
				err = remote.Precopy(ctx, spec.StoredName(captured.Record.Machine.Disks[n].Volume).VM, volume.Capture)
			}
		}
		if err != nil && !errors.Is(err, snapshot.ErrOvertaken) {
			return transfer.Failed(err)
		}
	}
}

// Take makes a checkpoint of a guest, which runs or sleeps on.
func Take(ctx context.Context, remote *snapshot.Remote, guest Guest, c Checkpoint) (status Status, err error) {
	for range maxCaptures {
		if err := Precopy(ctx, remote, guest, MostFrozen); err != nil {
			return c.Status, err
		}
		var captured Captured
		if captured, err = guest.Capture(ctx, true); err == nil {
			status, err = captured.push(ctx, remote.At(c.Tag()), c)
		}
		if !errors.Is(err, snapshot.ErrOvertaken) {
			break
		}
	}
	return status, err
}

func (c Captured) push(ctx context.Context, remote *snapshot.Remote, as Checkpoint) (Status, error) {
	set := newSet(as, c.Record.Machine, c.Record.ID, c.Time)
	from := func(capture *snapshot.Capture) store {
		return func(repository string, label snapshot.Label) (snapshot.Stored, error) {
			return remote.PushCapture(ctx, repository, capture, label)
		}
	}
	for n, volume := range c.Volumes {
		if volume.Capture == nil {
			continue
		}
		if err := set.addVolume(n, volume.Machine, from(volume.Capture)); err != nil {
			return as.Status, err
		}
	}
	return set.finish(from(c.VM))
}
