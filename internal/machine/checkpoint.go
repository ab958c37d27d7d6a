package machine

import (
	"cmp"
	"context"
	"errors"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/checkpoint"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/internal/machine/transfer"
	"github.com/torpor/torpor/snapshot"
)

// A checkpoint is a job beside the worker, which serves the job's calls in the background step Checkpoint. Any step
// that may change the VM's files ends the job first. The next job goes on from what that one has uploaded.

// checkpointRetry keeps a checkpoint that fails from pausing its guest again and again.
var checkpointRetry = backoff.Policy{First: time.Second, Max: time.Minute}

// checkpoints is what a worker remembers of those that its VM is asked for.
type checkpoints struct {
	job *checkpoint.Job
	// settling is true if the job takes no checkpoint, and only looks after the tags of an earlier attempt.
	settling bool
	// heard has the time at which the worker first saw each request, by its UID. That is zero once it has been served.
	heard map[string]time.Time
	// last is the latest of this daemon. It also serves any request that was heard before it was taken.
	last     checkpoint.Checkpoint
	failures int
	retryAt  time.Time
	// longestPause is that of the job's captures.
	longestPause time.Duration
}

// planCheckpoint starts a job if a checkpoint is due, and returns how soon to look again.
func (w *worker) planCheckpoint(ctx context.Context, in spec.Intent) time.Duration {
	c := &w.checkpoints
	request := c.nextRequest(w.timelyRequests(in))
	if c.job != nil {
		ended, err := c.job.Result()
		if !ended && (c.settling || w.canServeCheckpoint(in)) {
			return lifecycle.ResyncPeriod
		}
		w.stopCheckpoint()
		if ended {
			w.concludeCheckpoint(in.Pod, err)
		}
		return 0
	}
	due, scheduled := w.record().NextCheckpoint(in.Spec)
	c.settling = w.record().Unsettled.UID != ""
	if request.UID != "" || c.settling {
		due = c.retryAt
	}
	switch left := max(time.Until(due), time.Until(c.retryAt)); {
	case !c.settling && request.UID == "" && (!scheduled || w.node.Remote == nil), left > 2*lifecycle.ResyncPeriod:
		return lifecycle.ResyncPeriod
	case left > 0:
		// A rest of a whole period may be drawn out to two.
		return min(left, lifecycle.ResyncPeriod/2)
	case c.settling:
		c.job = checkpoint.Start(ctx, w.mailbox.wake, checkpointJob{w: w, record: w.record(), remote: w.remote(in)}.settle)
		return lifecycle.ResyncPeriod
	case !w.canServeCheckpoint(in):
		return lifecycle.ResyncPeriod
	}
	taking := checkpointJob{w: w, in: in, record: w.record(), remote: w.remote(in), request: request}
	if heard := c.heard[request.UID]; !heard.IsZero() && c.last.Time.After(heard) {
		taking.like = c.last
	}
	c.last, c.longestPause = checkpoint.Checkpoint{}, 0
	c.job = checkpoint.Start(ctx, w.mailbox.wake, taking.run)
	w.publish()
	return lifecycle.ResyncPeriod
}

// canServeCheckpoint is true on a node without a registry, which refuses each.
func (w *worker) canServeCheckpoint(in spec.Intent) bool {
	v := w.view()
	f := v.facts(v.find(in.Pod.UID))
	booting := v.launch.booting() && !f.Answered()
	return w.node.Remote == nil || lifecycle.Checkpointable(in.Want, f) && !booting && !v.seen.pulls.unfinished && (f.Stage != lifecycle.Live || w.run.monitor != nil)
}

// timelyRequests leaves out those for forks until the VM is fit to be a parent.
func (w *worker) timelyRequests(in spec.Intent) []spec.CheckpointRequest {
	return slices.DeleteFunc(slices.Clone(in.Checkpoints), func(r spec.CheckpointRequest) bool { return r.ForFork && !w.view().forkable() })
}

// nextRequest returns the first request that has not been served, or the zero value.
func (c *checkpoints) nextRequest(requests []spec.CheckpointRequest) (next spec.CheckpointRequest) {
	heard := map[string]time.Time{}
	for _, request := range requests {
		at, known := c.heard[request.UID]
		if !known {
			at = time.Now()
		}
		if heard[request.UID] = at; !at.IsZero() {
			next = cmp.Or(next, request)
		}
	}
	c.heard = heard
	return next
}

func (w *worker) stopCheckpoint() {
	if w.checkpoints.job == nil {
		return
	}
	w.checkpoints.job.Stop()
	w.checkpoints.job = nil
	_ = os.RemoveAll(w.dir().Frozen()) // The next capture tries again.
}

func (w *worker) concludeCheckpoint(pod spec.Pod, err error) {
	c := &w.checkpoints
	switch {
	case c.settling && err == nil:
		return
	case c.settling:
		c.retryAt = time.Now().Add(lifecycle.ResyncPeriod)
		return
	case err == nil, errors.Is(err, context.Canceled):
		c.failures, c.retryAt = 0, time.Time{}
		return
	}
	if errors.Is(err, syscall.ENOSPC) {
		w.node.diskFull.Notify()
	}
	w.node.Metrics.Checkpointed(false)
	if c.failures == 0 {
		w.events.Warning(pod, "CheckpointFailed", "%v; the node keeps trying", err)
	}
	c.retryAt = time.Now().Add(checkpointRetry.Delay(c.failures))
	c.failures++
}

// checkpointJob is the work of one checkpoint.Job. Of the worker, it uses only the constant fields, except within a call.
type checkpointJob struct {
	w      *worker
	in     spec.Intent
	record state.Record
	remote *snapshot.Remote
	// request is zero for a scheduled checkpoint. Like, unless zero, is a checkpoint whose state serves it.
	request spec.CheckpointRequest
	like    checkpoint.Checkpoint
}

func (t checkpointJob) run(ctx context.Context, job *checkpoint.Job) error {
	c, err := t.find(ctx)
	if err == nil && !c.Taken() && !c.Refused {
		c, err = t.take(ctx, c, job.Call)
	}
	if err != nil && !errors.Is(err, checkpoint.ErrGone) {
		return err
	}
	if c.Kind == checkpoint.Scheduled && c.Taken() && t.in.Spec.CheckpointEvery > 0 {
		// The next scheduled checkpoint tries again.
		_ = checkpoint.Expire(ctx, t.w.node.Checkpoints, t.in.Pod, c, t.in.Spec.KeepCheckpoints)
	}
	return job.Call(ctx, func() error {
		t.w.noteCheckpoint(c, t.request)
		return nil
	})
}

// find returns the checkpoint that is asked for.
func (t checkpointJob) find(ctx context.Context) (checkpoint.Checkpoint, error) {
	catalog, pod := t.w.node.Checkpoints, t.in.Pod
	if t.request.UID == "" {
		name := checkpoint.NameFor(pod.Name, "auto", pod.UID, t.record.Scheduled.Time.UTC().Format(time.RFC3339Nano))
		return catalog.Ask(ctx, pod, checkpoint.Checkpoint{
			Namespace: pod.Namespace, Name: name, Pod: pod.Name, Kind: checkpoint.Scheduled, Owner: t.record.Machine.Lifetime.Controller,
		})
	}
	c, err := catalog.Get(ctx, pod.Namespace, t.request.Name)
	if err == nil && c.UID != t.request.UID {
		return checkpoint.Checkpoint{}, checkpoint.ErrGone
	}
	return c, err
}

// take returns the checkpoint as the cluster has it in the end.
func (t checkpointJob) take(ctx context.Context, c checkpoint.Checkpoint, onWorker func(context.Context, func() error) error) (checkpoint.Checkpoint, error) {
	n := t.w.node
	if t.remote == nil {
		c.Refused, c.Message = true, "a checkpoint needs a registry, and the pod's node has none; see --oci-registry"
		return c, n.Checkpoints.Save(ctx, t.in.Pod, c)
	}
	// This comes before the push, for the repository, and again after it. So no VM that has lost its name adds to that name's history.
	holdsName := func() error {
		err := t.w.mover.PrepareToPush(ctx, t.in)
		t.record = t.w.record()
		return err
	}
	err := onWorker(ctx, holdsName)
	if err == nil {
		err = t.begin(ctx, &c)
	}
	if err == nil {
		err = onWorker(ctx, func() error {
			r := t.w.record()
			r.Unsettled = state.CheckpointTags{Name: c.Name, UID: c.UID, Repositories: c.Repositories}
			return t.w.store.Save(r)
		})
	}
	taken := c
	if err == nil {
		err = n.transfers.Run(ctx, lifecycle.Checkpoint, "", func() (err error) {
			taken.Status, err = t.push(ctx, c, liveGuest{t.w, onWorker})
			return err
		})
	}
	if err == nil {
		err = onWorker(ctx, holdsName)
	}
	if err == nil {
		err = n.Checkpoints.Save(ctx, t.in.Pod, taken)
	}
	switch {
	case err == nil:
		n.Metrics.Checkpointed(true)
		return taken, nil
	case errors.Is(err, checkpoint.ErrGone):
	case lifecycle.ReasonOf(err) == lifecycle.VolumeChanged:
		c.Refused, c.Message = true, lifecycle.Clean(err.Error())
		return c, n.Checkpoints.Save(ctx, t.in.Pod, c)
	case ctx.Err() == nil:
		c.Message = lifecycle.Clean(err.Error())
		// A checkpoint whose last save had an effect after all is not changed by this.
		_ = n.Checkpoints.Save(ctx, t.in.Pod, c)
	}
	return c, err
}

// begin says where the checkpoint's tags will be. It first removes those of an attempt for a VM with other repositories.
func (t checkpointJob) begin(ctx context.Context, c *checkpoint.Checkpoint) error {
	if err := t.w.node.settleCheckpoint(ctx, t.remote, t.record); err != nil {
		return err
	}
	repositories := checkpoint.Repositories(t.record)
	if !slices.Equal(c.Repositories, repositories) {
		if err := checkpoint.Untag(ctx, t.remote, *c); err != nil {
			return transfer.Failed(err)
		}
	}
	c.VM, c.Node, c.Repositories, c.PullSecrets = t.w.name.VM, t.w.node.Node, repositories, t.in.Spec.PullSecrets
	return t.w.node.Checkpoints.Save(ctx, t.in.Pod, *c)
}

func (t checkpointJob) push(ctx context.Context, c checkpoint.Checkpoint, guest liveGuest) (checkpoint.Status, error) {
	r := t.record
	// For a guest that runs, this only shows that the registry answers, before the guest is paused.
	stored := ownership.LookUpSnapshot(ctx, t.remote, r.Repository(), r.Snapshot.ID)
	if t.like.Taken() {
		stored = checkpoint.Open(ctx, t.remote, t.like)
	}
	switch {
	case stored.Unanswered():
		return c.Status, stored.Failure()
	case stored.Readable() && (t.like.Taken() || r.Hibernated()):
		return checkpoint.Copy(ctx, t.remote, stored, c, r.ID)
	case r.Hibernated():
		return c.Status, stored.Failure()
	}
	var status checkpoint.Status
	done, err := transfer.WithProgress(func(string) {}, func(report func(snapshot.Progress)) (err error) {
		remote := t.remote.With(report, func(s snapshot.Snapshot) []snapshot.Base { return t.w.node.basesOf(r.ID, s) })
		status, err = checkpoint.Take(ctx, remote, guest, c)
		return err
	})
	t.w.node.Metrics.Transferred("push", done.Moved)
	return status, err
}

func (t checkpointJob) settle(ctx context.Context, job *checkpoint.Job) error {
	if err := t.w.node.settleCheckpoint(ctx, t.remote, t.record); err != nil {
		return err
	}
	return job.Call(ctx, func() error {
		r := t.w.record()
		r.Unsettled = state.CheckpointTags{}
		t.w.store.Note(r)
		return nil
	})
}

// settleCheckpoint comes after an attempt that has not ended well, and before the record forgets that. The remote may be nil.
func (n *node) settleCheckpoint(ctx context.Context, remote *snapshot.Remote, r state.Record) error {
	if r.Unsettled.UID == "" || remote == nil {
		return nil
	}
	return checkpoint.UntagIfGone(ctx, n.Checkpoints, remote, r.Pod.Namespace, r.Unsettled)
}

// noteCheckpoint is for a checkpoint that needs no more work.
func (w *worker) noteCheckpoint(c checkpoint.Checkpoint, request spec.CheckpointRequest) {
	if _, asked := w.checkpoints.heard[request.UID]; asked {
		w.checkpoints.heard[request.UID] = time.Time{}
	}
	r := w.record()
	// A scheduled one that someone has deleted too soon counts too, since its name would otherwise be asked for again and again.
	if request.UID == "" || c.Kind == checkpoint.Scheduled {
		r.Scheduled = state.Scheduled{Time: time.Now(), Snapshot: savedAt(r)}
	}
	if c.Taken() && c.UID == r.Unsettled.UID {
		r.Unsettled = state.CheckpointTags{}
	}
	if c.Taken() && c.Kind != checkpoint.ForFork {
		r.NotePushed(c.Time)
	}
	w.store.Note(r)
	if c.Refused {
		w.events.Warning(r.Pod, "CheckpointFailed", "the checkpoint %s is refused: %s", c.Name, c.Message)
	}
	if !c.Taken() {
		return
	}
	w.checkpoints.last = c
	pause := w.checkpoints.longestPause
	if pause > 0 {
		w.node.Metrics.PausedForCheckpoint(pause)
	}
	// An event for each scheduled one would crowd out all others.
	if c.Kind != checkpoint.Scheduled {
		w.events.Normal(r.Pod, "Checkpointed", "the registry has the checkpoint %s%s", c.Name, textIf(pause > 0, ", for which the guest was paused for "+pause.Round(time.Millisecond).String()))
	}
}

// UntagCheckpoint removes a checkpoint of any VM from the registry, which the node must have.
func (m *Manager) UntagCheckpoint(ctx context.Context, c checkpoint.Checkpoint) error {
	var caller snapshot.Caller
	for _, secret := range c.PullSecrets {
		caller.Keychains = append(caller.Keychains, m.node.PullSecret(c.Namespace, secret))
	}
	return checkpoint.Untag(ctx, m.node.Remote.For(caller), c)
}
