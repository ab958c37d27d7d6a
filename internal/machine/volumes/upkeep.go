package volumes

import (
	"context"
	"errors"
	"os"
	"syscall"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/gc"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
)

// maxStartOvers is how often in a row a step is repeated at once because it has to start over.
const maxStartOvers = 8

// keep pushes, checks and in the end removes the copy. It returns when there is none, or ctx ends.
func (v *stored) keep(ctx context.Context) {
	for ctx.Err() == nil {
		rest, needed := v.pass(ctx)
		if !needed {
			return
		}
		if rest > 0 {
			select {
			case <-ctx.Done():
			case <-v.wake:
			case <-time.After(rest):
			}
		}
	}
}

// pass takes one step, and returns how long to rest.
func (v *stored) pass(ctx context.Context) (rest time.Duration, needed bool) {
	unlock, err := v.m.busy.Lock(ctx, v.name.VM)
	if err != nil {
		return 0, false
	}
	defer unlock()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	v.m.mu.Lock()
	awaited, empty := v.m.waiting[v.name] > 0, v.store.Record().Stage == lifecycle.None
	if v.interrupt = cancel; empty && !awaited {
		delete(v.m.stored, v.name)
	}
	v.m.mu.Unlock()
	if awaited || empty {
		return lifecycle.ResyncPeriod, awaited
	}
	// A command must not remove the snapshot between the look at it and the step. Whatever keeps that lock away shows in the step.
	if unlock, err := v.store.Dir().Lock(ctx); err == nil {
		defer unlock()
	}

	step := v.next()
	if step == lifecycle.Idle {
		v.conclude(nil)
		// A check that is due and yet not taken must not make the goroutine spin.
		return max(min(v.upkeep.Plan(v.checks()), lifecycle.ResyncPeriod), time.Millisecond), true
	}
	err = v.perform(ctx, step)
	if ctx.Err() != nil {
		return 0, true
	}
	return v.conclude(err), true
}

func (v *stored) next() lifecycle.Step {
	v.inspect()
	step := lifecycle.VolumeStep(useOf(v.store.Record()), v.facts())
	v.upkeep.Postpone()
	if step != lifecycle.Discard {
		v.upkeep.RevokePermit()
	}
	return step
}

func (v *stored) facts() lifecycle.Facts { return v.upkeep.Known().Facts(lifecycle.Keep, v.m.Schedule) }

func (v *stored) checks() lifecycle.Checks {
	r, owned := v.store.Record(), v.owner.Status()
	return lifecycle.VolumeChecks(useOf(r), v.facts(), owned.MayRun(r))
}

// conclude records how a step has ended, and returns how long to wait before the next.
func (v *stored) conclude(err error) time.Duration {
	v.inspect()
	if err == nil {
		v.failures = 0
		v.update(func(p *published) { p.problem = nil })
		return 0
	}
	v.failures++
	if (errors.Is(err, lifecycle.ErrStartOver) || errors.Is(err, ownership.ErrLeaseChanged)) && v.failures <= maxStartOvers {
		return 0
	}
	if errors.Is(err, syscall.ENOSPC) {
		v.m.DiskFull.Notify()
	}
	reason := lifecycle.ReasonOf(err)
	if last := v.view().problem; last == nil || lifecycle.ReasonOf(last) != reason {
		v.m.Log.Warn("cannot keep a volume; retrying", "volume", v.name.Volume(), "error", lifecycle.Clean(err.Error()))
	}
	v.m.Metrics.Failed(string(reason))
	v.update(func(p *published) { p.problem = err })
	return lifecycle.RetryDelay.Delay(v.failures - 1)
}

// tidy takes the steps that must come before a VM gets the volume, because they end or complete the node's copy.
func (v *stored) tidy(ctx context.Context) error {
	for v.store.Record().Stage != lifecycle.None {
		v.upkeep.RevokePermit()
		switch step := v.next(); step {
		case lifecycle.Save, lifecycle.SetAside, lifecycle.Discard, lifecycle.Erase:
			if err := v.perform(ctx, step); err != nil {
				return err
			}
		default:
			return nil
		}
	}
	return nil
}

func (v *stored) perform(ctx context.Context, step lifecycle.Step) error {
	v.m.Log.Debug(string(step), "vm", v.name.VM)
	in := keeperOf(v.store.Record())
	mover := v.mover(func(text string) { v.update(func(p *published) { p.progress = text }) })
	return v.m.Transfers.Run(ctx, step, "", func() error {
		switch step {
		case lifecycle.Save:
			return v.commit(v.store.Record(), "")
		case lifecycle.Push:
			summary, err := mover.Push(ctx, in)
			if err == nil {
				v.owner.Events.Normal(in.Pod, "VolumePushed", "%s", summary)
			}
			return err
		case lifecycle.Announce:
			_, err := v.owner.Sync(ctx, in)
			return err
		case lifecycle.Confirm:
			return v.upkeep.Confirm(ctx, in)
		case lifecycle.Verify:
			return v.upkeep.Verify(ctx, in)
		case lifecycle.Fetch:
			return v.complete(ctx, mover, in)
		case lifecycle.CheckLease, lifecycle.CheckTag, lifecycle.CheckPull:
			v.upkeep.Check(ctx, step, in)
			return nil
		case lifecycle.SetAside:
			return v.setAside(ctx)
		case lifecycle.Discard:
			return v.discard(ctx, in)
		case lifecycle.Erase:
			return v.erase(ctx, in)
		default:
			// Only Inspect is left, which shows why the files cannot be read.
			return v.store.Files().Err
		}
	})
}

// setAside keeps a copy whose name has gone on without its state.
func (v *stored) setAside(ctx context.Context) error {
	r := v.store.Record().SetAside()
	if err := v.handOff(ctx, r); err != nil {
		return err
	}
	v.owner.Events.Warning(r.Pod, "Superseded", "it has gone on without this node's copy, which is not pushed, and stays on the node as %s", r.Name)
	v.m.StaleLeases.Notify()
	v.m.Grown.Notify()
	return nil
}

func (v *stored) discard(ctx context.Context, in spec.Intent) error {
	r, files := v.store.Record(), v.store.Files()
	permit := v.upkeep.Status().Permit
	if !permit.Covers(r, files) {
		var err error
		givenUp := files.Discarded || v.owner.Status().Verdict == ownership.DiscardedElsewhere
		permit, err = gc.CopyOf(v.store.Dir(), r).MayGo(ctx, v.remote(in), gc.Grounds{GivenUp: givenUp})
		if err != nil {
			return err
		}
	}
	return permit.Discard(v.store)
}

// erase removes the record last, so that whatever is left always has an owner.
func (v *stored) erase(ctx context.Context, in spec.Intent) error {
	if err := gc.EraseFiles(ctx, v.store); err != nil {
		return err
	}
	if err := v.owner.Leave(ctx, in); err != nil {
		return err
	}
	if err := os.RemoveAll(string(v.store.Dir())); err != nil {
		return err
	}
	v.m.Log.Info("removed a copy of a volume", "volume", v.name.Volume(), "id", v.store.Record().ID)
	v.forget()
	return nil
}
