package fork

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot"
)

// So that a burst of forks costs their parent only one pause, the parent waits for a gap between their pods.
const (
	gapAfterOne, gapInBurst = 100 * time.Millisecond, 500 * time.Millisecond
	longestBurst            = 10 * time.Second
)

// captureRetry keeps forks that retry from pausing their parent again and again.
var captureRetry = backoff.Policy{First: time.Second, Max: time.Minute}

// Parent makes the captures of one VM. Only that VM's worker uses it.
type Parent struct {
	Sources *Sources
	Name    spec.Name

	// failures counts the captures in a row that have failed, and retryAt is when the next may be tried.
	failures int
	retryAt  time.Time
}

// DueIn returns how long until a capture is to be made, and false if no request waits for one.
func (p *Parent) DueIn() (wait time.Duration, wanted bool) {
	first, wanted := p.Sources.firstWaiting(p.Name)
	if !wanted {
		return 0, false
	}
	arrivals, gap := p.Sources.config.VMs.PendingForks(p.Name), gapAfterOne
	if len(arrivals) > 1 {
		gap = gapInBurst
	}
	last := slices.MaxFunc(append(arrivals, first), time.Time.Compare)
	burstEnds := min(time.Until(last.Add(gap)), time.Until(first.Add(longestBurst)))
	return max(burstEnds, time.Until(p.retryAt), 0), true
}

// Pause pauses a running guest, writes its device state to dir, calls copyFiles with the names of the
// files that it has written, and lets the guest run on.
type Pause func(dir string, copyFiles func(deviceState []string) error) error

// Capture copies the store's VM for the requests that wait. They get any error, unless ctx has ended, in
// which case they go on waiting. The caller must have locked the directory of a Saved VM.
func (p *Parent) Capture(ctx context.Context, store *state.Store, pause Pause) error {
	c := &capture{Source: Source{Machine: store.Record().Machine}, parent: p.Name, taken: time.Now()}
	err := p.fill(ctx, c, store, pause)
	if err != nil && c.Dir != "" {
		err = errors.Join(err, os.RemoveAll(c.Dir))
	}
	switch {
	case err == nil:
		p.failures = 0
	case ctx.Err() != nil:
		return err
	default:
		p.retryAt = time.Now().Add(captureRetry.Delay(p.failures))
		p.failures++
	}
	p.Sources.deliver(c, err)
	return err
}

func (p *Parent) fill(ctx context.Context, c *capture, store *state.Store, pause Pause) (err error) {
	r, from := store.Record(), store.Dir()
	onNode := store.Files().Err == nil
	if r.Stage == lifecycle.Saved && !onNode {
		c.inRegistry = snapshot.Template{Name: r.Repository(), Tag: snapshot.HibernateTag, Digest: r.Snapshot.Digest}
		return nil
	}
	c.Dir, err = p.Sources.config.Templates.Scratch()
	if err != nil {
		return err
	}
	if err := sparse.Fits(c.Dir, captureBytes(r, from, c.Dir)); err != nil {
		return err
	}
	if r.Stage == lifecycle.Live {
		return pause(c.Dir, func(deviceState []string) error {
			c.Files = slices.Concat(r.Machine.Files(), deviceState)
			return copyFiles(ctx, c.Dir, from, r.Machine.Files())
		})
	}
	saved, _, err := from.OpenSnapshot(r)
	if err != nil {
		return err
	}
	c.Source, err = sourceOf(saved, c.Dir)
	if err != nil {
		return err
	}
	return copyFiles(ctx, c.Dir, from, c.Files)
}

// captureBytes returns the most space that a capture in the directory to can take.
func captureBytes(r state.Record, from state.Dir, to string) (bytes int64) {
	machine, diskPath := r.Machine, from.File(state.DiskFile)
	if r.Stage == lifecycle.Live && (machine.Memory.Shared || machine.Size.HugePages) {
		bytes += machine.Size.MemoryBytes
	}
	if disk, err := os.Stat(diskPath); err == nil && !sparse.Shares(to, diskPath) {
		bytes += machine.Size.MemoryBytes + sparse.Allocated(disk)
	}
	return bytes
}

// copyFiles syncs nothing, since a paused guest may be waiting.
func copyFiles(ctx context.Context, dir string, parent state.Dir, names []string) error {
	copying, ctx := errgroup.WithContext(ctx)
	for _, name := range names {
		copying.Go(func() error {
			from, to := parent.File(name), filepath.Join(dir, name)
			switch {
			case state.Immutable(name):
				return os.Link(from, to)
			case name == state.MemoryFile:
				return sparse.DuplicateApart(ctx, to, from)
			default:
				return duplicate(ctx, to, from)
			}
		})
	}
	copying.Go(func() error { return snapshot.Inherit(dir, parent.Data()) })
	return copying.Wait()
}
