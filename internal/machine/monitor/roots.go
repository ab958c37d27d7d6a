package monitor

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
)

// pullDelay is the back-off between attempts to get a container its image.
var pullDelay = backoff.Policy{First: 2 * time.Second, Max: time.Minute}

// ExportImage fetches a container's image for a pod, and calls send as image.Store.Export does.
type ExportImage func(ctx context.Context, c spec.Container, send func(image.Archive) error) error

// supplyRoots gives the guest the image of each container that has no root yet, or one of another image. They go one at a time
// and in order, as on a kubelet, but one that fails does not hold up the next.
func (m *Monitor) supplyRoots(in spec.Intent, now Status, export ExportImage) {
	var key []string
	if in.Want == lifecycle.Run && !now.Agent.Ended() {
		for _, c := range in.Spec.Others {
			if now.Agent.Container(c.Name).Command != "" {
				key = append(key, c.Name, c.Image)
			}
		}
	}
	m.ensure(taskName{kind: rootTask}, keyIf(len(key) > 0, key...), func(ctx context.Context) {
		waiting := slices.Clone(in.Spec.Others)
		for failures := 0; ; failures++ {
			waiting = slices.DeleteFunc(waiting, func(c spec.Container) bool { return m.supplyRoot(ctx, in.Pod, c, failures, export) })
			if len(waiting) == 0 || pullDelay.Sleep(ctx, failures) != nil {
				return
			}
		}
	})
}

// supplyRoot reports whether there is nothing more to do for the container.
func (m *Monitor) supplyRoot(ctx context.Context, pod spec.Pod, c spec.Container, failures int, export ExportImage) (done bool) {
	if said := m.Status().Agent.Container(c.Name); said.Command == "" || said.Command == guest.Exited || said.Root.Reference == image.Redact(c.Image) {
		m.note(c.Name, func(f *findings) { f.pull = lifecycle.Problem{} })
		return true
	}
	err := export(ctx, c, func(archive image.Archive) error {
		described := archive.ForGuest(c.Image)
		described.Bytes = archive.Bytes
		for {
			// A guest that has lost its connection is either ending, or will answer again.
			err := m.link.SendRoot(ctx, c.Name, described, archive.Pack)
			if ctx.Err() != nil || !errors.Is(err, guest.ErrClosed) && !errors.Is(err, guest.ErrNoAgent) {
				return err
			}
			wait.For(ctx, lifecycle.RetryDelay.First)
		}
	})
	var problem lifecycle.Problem
	switch {
	case ctx.Err() != nil:
		return true
	case err == nil:
		m.config.Events.Normal(pod, "Pulled", "the container %s has a root made from %s", c.Name, image.Redact(c.Image))
	case failures == 0:
		problem = lifecycle.Problem{Reason: lifecycle.ImagePull, Message: err.Error()}
		m.config.Events.Warning(pod, string(problem.Reason), "the container %s: %v", c.Name, err)
		m.config.Metrics.Failed(string(problem.Reason))
	default:
		problem = lifecycle.Problem{Reason: lifecycle.ImagePullBackOff, Message: err.Error()}
	}
	m.note(c.Name, func(f *findings) { f.pull = problem })
	return err == nil
}
