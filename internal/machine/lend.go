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

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
)

// A child sees all that its parent did before the child's pod came. So that a burst
// of children costs one pause all the same, the parent waits for a gap between them.
const (
	gapAfterOne, gapInBurst = 100 * time.Millisecond, 500 * time.Millisecond
	longestBurst            = 10 * time.Second
	// lookAtParent is how often a child that waits finds out why.
	lookAtParent = time.Second
)

// loan is a machine as it was at one moment, for its children to copy.
type loan struct {
	original
	of    vmName
	taken time.Time
	// stored stands in for the files of a sleeping machine that are only in the registry.
	stored snapshot.Template
	users  int
}

// borrower waits for a loan.
type borrower struct {
	of        vmName
	notBefore time.Time
	// answered yields nil when there may be one, or why it could not be made.
	answered chan error
}

func (m *Manager) fromParent(ctx context.Context, parent vmName, q request) error {
	l, err := m.borrow(ctx, parent, q)
	if err != nil {
		return err
	}
	defer func() {
		m.mu.Lock()
		l.users--
		m.mu.Unlock()
		signal(m.returned)
	}()
	if l.dir == "" {
		return m.fromRegistry(ctx, l.stored, q)
	}
	if err := q.accept(l.machine); err != nil {
		return err
	}
	return q.use(l.original)
}

func (m *Manager) borrow(ctx context.Context, parent vmName, q request) (*loan, error) {
	b := &borrower{parent, q.notBefore, make(chan error, 1)}
	defer func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.borrowers = slices.DeleteFunc(m.borrowers, func(other *borrower) bool { return other == b })
	}()
	for {
		l, machine, why := m.findLoan(b)
		if l != nil {
			return l, nil
		}
		if why != "" {
			if err := q.waiting(why); err != nil {
				return nil, err
			}
		} else if err := q.accept(machine); err != nil {
			return nil, err // A parent is not paused for a child that could not use it.
		} else {
			m.enlist(b)
		}
		select {
		case err := <-b.answered:
			if err != nil {
				return nil, err
			}
		case <-time.After(lookAtParent):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// findLoan returns one that is new enough, or else the parent, or else why that cannot lend.
func (m *Manager) findLoan(b *borrower) (found *loan, parent identity, why string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, l := range m.loans {
		if l.of == b.of && !l.taken.Before(b.notBefore) {
			l.users++
			return l, parent, ""
		}
	}
	switch w := m.byName[b.of]; {
	case w == nil:
		return nil, parent, fmt.Sprintf("this node has no VM %s in the pod's namespace, and a fork must run on its parent's node", b.of.name)
	case !w.lends():
		return nil, parent, fmt.Sprintf("the VM %s is neither ready nor hibernated", b.of.name)
	default:
		return nil, w.record.Machine, ""
	}
}

func (m *Manager) enlist(b *borrower) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !slices.Contains(m.borrowers, b) {
		m.borrowers = append(m.borrowers, b)
	}
	if w := m.byName[b.of]; w != nil {
		signal(w.wake)
	}
}

// lends reports whether the machine is fit to be copied. It needs the lock.
func (w *worker) lends() bool {
	pod := w.find(w.record.Pod.UID)
	if pod == nil || pod.Want == lifecycle.Unknown {
		return false
	} else if w.record.Stage == lifecycle.Saved {
		return w.presence == lifecycle.Absent && (w.localErr == nil || w.pushed())
	}
	return w.watch != nil && w.report(pod).State == lifecycle.Ready
}

// children returns when each pod came that is still to be copied from the named machine. It needs the lock.
func (m *Manager) children(parent vmName) (came []time.Time) {
	for uid, w := range m.byPod {
		pod := w.find(uid)
		if w.namespace == parent.namespace && pod.Spec.From.Parent == parent.name && !pod.Want.Leaving() && pod.Spec.Refusal == "" &&
			(w.record.Stage == lifecycle.None || w.record.Stage == lifecycle.Blank) {
			came = append(came, pod.since)
		}
	}
	return came
}

// endLoans removes those that no one needs.
func (m *Manager) endLoans() {
	var ended []string
	m.mu.Lock()
	m.loans = slices.DeleteFunc(m.loans, func(l *loan) bool {
		needed := l.users > 0 || slices.ContainsFunc(m.children(l.of), func(came time.Time) bool { return !l.taken.Before(came) }) ||
			slices.ContainsFunc(m.borrowers, func(b *borrower) bool { return b.of == l.of && !l.taken.Before(b.notBefore) })
		if !needed && l.dir != "" {
			ended = append(ended, l.dir)
		}
		return !needed
	})
	m.mu.Unlock()
	for _, dir := range ended {
		_ = os.RemoveAll(dir) // The next start-up tries again.
	}
}

// tidyLoans ends loans soon after their last use, which a child's start should not wait for.
func (m *Manager) tidyLoans(ctx context.Context) {
	for ctx.Err() == nil {
		select {
		case <-m.returned:
			pause(ctx, lookAtParent)
		case <-time.After(lookAgain):
		case <-ctx.Done():
		}
		m.endLoans()
	}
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
	if first.IsZero() || !w.lends() {
		return 0, false
	}
	came, gap := w.children(w.vmName), gapAfterOne
	if len(came) > 1 {
		gap = gapInBurst
	}
	last := slices.MaxFunc(append(came, first), time.Time.Compare)
	return min(time.Until(last.Add(gap)), time.Until(first.Add(longestBurst))), true
}

// lend serves the children of a machine that has nothing else to do, and returns how soon
// it has more to do. What goes wrong is their problem, and leaves no mark on the parent.
func (w *worker) lend(ctx context.Context) time.Duration {
	copying, cancel := context.WithCancel(ctx)
	defer cancel()
	var wait time.Duration
	var wanted bool
	if w.locked(func() { wait, wanted = w.dueIn(); w.stopLending = cancel }); !wanted {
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
		if err == nil {
			w.loans = append(w.loans, l)
		} else if copying.Err() != nil {
			return // Its pod wants something else first.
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
	if r.Stage == lifecycle.Saved {
		return w.fillFromSnapshot(copying, l)
	}

	// A probe would take the pause for a failure.
	t := w.watch
	t.keep("probe", "", nil)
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
	_ = t.instance.Resume(resuming) // The next pass finds a guest that is still paused.
	t.workers.Go(func() { _ = t.link.Tell(t.ctx, guest.Call{Time: time.Now()}) })
	w.tell(r.Pod, false, "Copied", "the guest was paused for %s, to copy it for a fork or a template", time.Since(began).Round(time.Millisecond))
	return err
}

func (w *worker) fillFromSnapshot(ctx context.Context, l *loan) error {
	release, err := hold(ctx, w.path())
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
			if name == kernelFile || name == initramfsFile || name == firmwareFile {
				return os.Link(from, to)
			}
			return duplicate(ctx, to, from)
		})
	}
	copying.Go(func() error { return snapshot.Inherit(l.dir, w.path(dataDir)) })
	return copying.Wait()
}
