package monitor

import (
	"context"
	"errors"
	"fmt"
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

// ExportImage fetches an image for a pod, and calls send as image.Store.Export does.
type ExportImage func(ctx context.Context, wanted spec.Image, send func(image.Archive) error) error

// need is an image that the agent asks for on behalf of a container.
type need struct {
	container string
	guest.ImageUse
}

// delivery is the attempts to meet a need. One that succeeds is repeated too, if the agent goes on asking.
type delivery struct {
	attempts, failures int
	retry              time.Time
}

// supplyImages gives the guest the images that it asks for, if the pod names them. They go one at a time
// and in order, as on a kubelet, but one that fails does not hold up the next.
func (m *Monitor) supplyImages(in spec.Intent, now Status, export ExportImage) {
	var key string
	beyondDisk := len(in.Spec.Others)+len(in.Spec.ImageVolumes) > 0 || m.config.Record.Machine.MainRootFor(in.Spec) != ""
	if beyondDisk && in.Want == lifecycle.Run && !now.Agent.Ended() {
		key = fmt.Sprint(in.Spec.ImageVolumes)
		for _, c := range in.Spec.Containers() {
			key += fmt.Sprintln(c.Name, c.Image)
		}
	}
	m.ensure(taskName{kind: imageTask}, key, func(ctx context.Context) {
		deliveries := map[need]delivery{}
		for ctx.Err() == nil {
			var retry <-chan time.Time
			for _, c := range in.Spec.Containers() {
				n := need{c.Name, m.Status().Agent.Container(c.Name).Needs}
				wanted, named := in.Spec.ImageFor(c, n.ImageUse)
				d := deliveries[n]
				if !named {
					continue
				}
				if !time.Now().Before(d.retry) {
					if !m.supplyImage(ctx, in.Pod, n, wanted, d.failures, export) {
						d.failures++
					}
					d.retry, d.attempts = time.Now().Add(pullDelay.Delay(d.attempts)), d.attempts+1
					deliveries[n] = d
				}
				retry = time.After(pullDelay.First)
			}
			select {
			case <-m.agentSpoke:
			case <-retry:
			case <-ctx.Done():
			}
		}
	})
}

// supplyImage reports whether the guest has taken the image.
func (m *Monitor) supplyImage(ctx context.Context, pod spec.Pod, n need, wanted spec.Image, failures int, export ExportImage) (done bool) {
	err := export(ctx, wanted, func(archive image.Archive) error {
		described := archive.ForGuest(wanted.Reference)
		described.Bytes, described.Volume = archive.Bytes, n.Volume
		for {
			// A guest that has lost its connection is either ending, or will answer again.
			err := m.link.SendImage(ctx, n.container, described, archive.Pack)
			if ctx.Err() != nil || !errors.Is(err, guest.ErrClosed) && !errors.Is(err, guest.ErrNoAgent) {
				return err
			}
			wait.For(ctx, lifecycle.RetryDelay.First)
		}
	})
	var problem lifecycle.Problem
	switch {
	case ctx.Err() != nil:
		return false
	case err == nil:
		m.config.Events.Normal(pod, "Pulled", "%sthe guest has the image %s", about(n.container), n.Reference)
	case failures == 0:
		problem = lifecycle.Problem{Reason: lifecycle.ImagePull, Message: err.Error()}
		m.config.Events.Warning(pod, string(problem.Reason), "%s%v", about(n.container), err)
		m.config.Metrics.Failed(string(problem.Reason))
	default:
		problem = lifecycle.Problem{Reason: lifecycle.ImagePullBackOff, Message: err.Error()}
	}
	m.note(n.container, func(f *findings) { f.pull, f.pulled = problem, n.ImageUse })
	return err == nil
}
