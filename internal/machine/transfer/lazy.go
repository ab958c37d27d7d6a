package transfer

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/snapshot/pager"
)

// pagerPoll is how often a step that waits for a pager looks at its progress.
const pagerPoll = 20 * time.Millisecond

// Lazy says whether a pull may leave pages for later. The zero value asks for a whole pull.
type Lazy struct {
	// Paged names the files that a pager will serve.
	Paged []string
	// Obstacle says why this pull cannot be lazy after all.
	Obstacle error
}

// Lazily tries a lazy pull into the data directory. If that is not possible, it tells the pod why, and reports false.
func (m Mover) Lazily(ctx context.Context, in spec.Intent, remote *snapshot.Remote, pin state.Pin, stored snapshot.Stored, lazy Lazy) (pulled bool, err error) {
	if lazy.Paged == nil {
		return false, nil
	}
	err = lazy.Obstacle
	if err == nil {
		// The record comes first, so that the tag is never forgotten.
		r := m.Owner.Store.Record()
		r.Pin = pin
		if err := m.Owner.Store.Save(r); err != nil {
			return false, err
		}
		err = remote.PullLazily(ctx, pin.Repository, stored, m.Owner.Store.Dir().Data(), snapshot.Lazy{Pin: pin.Tag, Paged: lazy.Paged})
		if !errors.Is(err, snapshot.ErrEager) {
			return err == nil, err
		}
	}
	m.Owner.Events.Normal(in.Pod, "PullingWhole", "the guest runs only once all of its snapshot is on the node: %v", err)
	return false, nil
}

// Fetch returns once the files that a lazy pull has left are whole. If a hypervisor has them, its pager does the work.
// The node must have a registry.
func (m Mover) Fetch(ctx context.Context, in spec.Intent, inUse bool) error {
	store := m.Owner.Store
	data := store.Dir().Data()
	var err error
	if inUse {
		_, err = WithProgress(m.Show, func(report func(snapshot.Progress)) error { return awaitPager(ctx, data, report) })
	} else if err = pager.AwaitEnd(ctx, data); err == nil {
		_, err = m.Run(in, func(remote *snapshot.Remote) error { return remote.Complete(ctx, data) })
	}
	switch {
	case err == nil:
		return nil
	case errors.Is(err, snapshot.ErrDamaged) && !inUse && store.Record().Stage == lifecycle.Saved && store.Pushed():
		// No guest has run on these files, so they hold nothing that a copy elsewhere lacks.
		return errors.Join(snapshot.Revoke(data), os.RemoveAll(data))
	case errors.Is(err, lifecycle.ErrStartOver):
		return err
	default:
		return Failed(err)
	}
}

func awaitPager(ctx context.Context, dir string, report func(snapshot.Progress)) error {
	pager.Hurry(dir)
	for began := time.Now(); snapshot.IsPartial(dir); wait.For(ctx, pagerPoll) {
		s := snapshot.StatusOfPull(dir)
		report(snapshot.ProgressOf(s))
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case pager.StateOf(dir) != pager.Running:
			return lifecycle.ErrStartOver
		case s.Problem != "" && time.Since(began) > time.Second:
			return errors.New(s.Problem)
		}
	}
	return nil
}
