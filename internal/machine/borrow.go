package machine

import (
	"context"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/torpor/torpor/snapshot"
)

// lookAtParent is how often a child that waits finds out why.
const lookAtParent = time.Second

// loan is a machine as it was at one moment, for its children to copy.
type loan struct {
	original
	of    vmName
	taken time.Time
	// stored stands in for the files of a hibernated machine that are only in the registry.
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
		err := m.fromRegistry(ctx, l.stored, q)
		// It cost nothing, and the parent may since have woken and lost that snapshot.
		m.mu.Lock()
		defer m.mu.Unlock()
		m.loans = slices.DeleteFunc(m.loans, func(other *loan) bool { return other == l })
		return err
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
	for _, l := range slices.Backward(m.loans) {
		if l.of == b.of && !l.taken.Before(b.notBefore) {
			l.users++
			return l, parent, ""
		}
	}
	switch w := m.byName[b.of]; {
	case w == nil:
		return nil, parent, fmt.Sprintf("this node has no VM %s in the pod's namespace, and a fork must run on its parent's node", b.of.name)
	case !w.lends() && (w.stopIdling == nil || w.watch == nil):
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

// endLoans removes those that no one needs.
func (m *Manager) endLoans() {
	var ended []string
	m.mu.Lock()
	newest := map[vmName]*loan{}
	for _, l := range m.loans {
		newest[l.of] = l
	}
	m.loans = slices.DeleteFunc(m.loans, func(l *loan) bool {
		serves := func(came time.Time) bool { return !l.taken.Before(came) }
		needed := l.users > 0 || newest[l.of] == l && (slices.ContainsFunc(m.children(l.of), serves) ||
			slices.ContainsFunc(m.borrowers, func(b *borrower) bool { return b.of == l.of && serves(b.notBefore) }))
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
