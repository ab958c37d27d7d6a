package machine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
)

// A child sees all that its parent did before the child's pod came. So that a burst
// of children costs one pause all the same, the parent waits for a gap between them.
const (
	gapAfterOne, gapInBurst = 100 * time.Millisecond, 500 * time.Millisecond
	longestBurst            = 10 * time.Second
)

// lendAgain keeps children that retry from pausing their parent again and again.
var lendAgain = backoff.Policy{First: time.Second, Max: time.Minute}

// lends reports whether the machine is fit to be copied. It needs the lock.
func (w *worker) lends() bool {
	pod := w.find(w.record.Pod.UID)
	if pod == nil || pod.Want == lifecycle.Unknown {
		return false
	} else if w.record.Stage == lifecycle.Saved {
		return (w.presence == lifecycle.Absent || w.record.asleep()) && (w.localErr == nil || w.pushed())
	}
	return (w.watch != nil || w.roused) && w.report(pod).State == lifecycle.Ready
}

// children returns when each pod came that is still to be copied from the named machine. It needs the lock.
func (m *Manager) children(parent vmName) (came []time.Time) {
	for uid, w := range m.byPod {
		pod := w.find(uid)
		if w.namespace == parent.namespace && pod.Spec.From.Parent == parent.name && !pod.Want.Leaving() && !w.problem.Reason.Permanent() &&
			(w.record.Stage == lifecycle.None || w.record.Stage == lifecycle.Blank) {
			came = append(came, pod.since)
		}
	}
	return came
}

// dueIn returns how long until a loan is to be made, if anyone waits for one. It needs the lock.
func (w *worker) dueIn() (wait time.Duration, wanted bool) {
	var first time.Time
	for _, b := range w.borrowers {
		served := slices.ContainsFunc(w.loans, func(l *loan) bool { return l.of == b.of && !l.taken.Before(b.notBefore) })
		if b.of == w.vmName && !served && len(b.answered) == 0 && (first.IsZero() || b.notBefore.Before(first)) {
			first = b.notBefore
		}
	}
	if first.IsZero() || !w.lends() || w.record.Stage == lifecycle.Live && w.watch == nil {
		return 0, false
	}
	came, gap := w.children(w.vmName), gapAfterOne
	if len(came) > 1 {
		gap = gapInBurst
	}
	last := slices.MaxFunc(append(came, first), time.Time.Compare)
	return max(min(time.Until(last.Add(gap)), time.Until(first.Add(longestBurst))), time.Until(w.lendAgain)), true
}

// lend serves the children of a machine that has nothing else to do, and returns how soon
// it has more to do. What goes wrong is their problem, and leaves no mark on the parent.
func (w *worker) lend(ctx context.Context) time.Duration {
	copying, cancel := context.WithCancel(ctx)
	defer cancel()
	var wait time.Duration
	var wanted bool
	w.locked(func() {
		if wait, wanted = w.dueIn(); wanted && wait <= 0 {
			w.idleUntil(cancel)
		}
	})
	if !wanted {
		return lookAgain
	} else if wait > 0 {
		return wait
	}

	l := &loan{original: original{machine: w.record.Machine}, of: w.vmName, taken: time.Now()}
	err := w.fill(ctx, copying, l)
	if err != nil && l.dir != "" {
		err = errors.Join(err, os.RemoveAll(l.dir))
	}
	w.locked(func() {
		if w.stopIdling = nil; err == nil {
			w.loans, w.failedLoans = append(w.loans, l), 0
		} else if copying.Err() != nil {
			return // Its pod wants something else first.
		} else {
			w.lendAgain = time.Now().Add(lendAgain.Delay(w.failedLoans))
			w.failedLoans++
		}
		for _, b := range w.borrowers {
			if b.of == w.vmName && len(b.answered) == 0 {
				b.answered <- err
			}
		}
	})
	return 0
}

// fill gives up when copying ends, but lets the guest run on for as long as ctx lasts.
func (w *worker) fill(ctx, copying context.Context, l *loan) (err error) {
	r := w.record
	if r.Stage == lifecycle.Saved && w.localErr != nil {
		l.stored = snapshot.Template{Name: r.repository(), Tag: snapshot.HibernateTag, Digest: r.Snapshot.Digest}
		return nil
	}
	if l.dir, err = w.Shelf.Scratch(); err != nil {
		return err
	}
	if err := sparse.Fits(l.dir, w.loanBytes(l.dir)); err != nil {
		signal(w.diskFull)
		return err
	}
	if r.Stage == lifecycle.Saved {
		return w.fillFromSnapshot(copying, l)
	}

	// A probe would take the pause for a failure.
	t := w.watch
	t.keep("probe", "", nil)
	w.closeGate(false)
	began := time.Now()
	saving, cancel := context.WithTimeout(ctx, stepTimeout)
	own, err := t.instance.Save(saving, l.dir)
	if cancel(); err == nil {
		l.files = slices.Concat(r.Machine.files(), own)
		err = w.copyFiles(copying, l, r.Machine.files())
	} else {
		err = because(lifecycle.Hypervisor, fmt.Errorf("save the VM %s: %w", w.name, err))
	}
	resuming, cancel := context.WithTimeout(context.WithoutCancel(ctx), stateTimeout)
	defer cancel()
	_ = w.resumeGated(resuming) // The next pass finds a guest that is still paused.
	w.tell(r.Pod, false, "Copied", "the guest was paused for %s, to copy it for a fork or a template", time.Since(began).Round(time.Millisecond))
	return err
}

// loanBytes is the most that a copy in dir can take.
func (w *worker) loanBytes(dir string) (bytes int64) {
	machine := w.record.Machine
	if w.record.Stage == lifecycle.Live && (machine.Memory.Borrowed || machine.Size.HugePages) {
		bytes += machine.Size.MemoryBytes
	}
	if disk, err := os.Stat(w.path(dataDir, diskFile)); err == nil && !sparse.Shares(dir, w.path(dataDir, diskFile)) {
		bytes += machine.Size.MemoryBytes + sparse.Allocated(disk)
	}
	return bytes
}

func (w *worker) fillFromSnapshot(ctx context.Context, l *loan) error {
	release, err := lockFiles(ctx, w.path())
	if err != nil {
		return err
	}
	defer release()
	s, _, err := w.record.openSnapshot(w.path(dataDir))
	if err == nil {
		l.original, err = originalOf(s, l.dir)
	}
	if err != nil {
		return err
	}
	return w.copyFiles(ctx, l, l.files)
}

// copyFiles syncs nothing, since a guest may be waiting.
func (w *worker) copyFiles(ctx context.Context, l *loan, names []string) error {
	copying, ctx := errgroup.WithContext(ctx)
	for _, name := range names {
		copying.Go(func() error {
			from, to := w.path(dataDir, name), filepath.Join(l.dir, name)
			if unchanging(name) {
				return os.Link(from, to)
			}
			if name == memoryFile {
				return sparse.DuplicateApart(ctx, to, from)
			}
			return duplicate(ctx, to, from)
		})
	}
	copying.Go(func() error { return snapshot.Inherit(l.dir, w.path(dataDir)) })
	return copying.Wait()
}
