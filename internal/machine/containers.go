package machine

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/monitor"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
)

// ContainerStatus describes one container of a pod.
type ContainerStatus struct {
	lifecycle.ContainerReport
	// Name is guest.Main for the pod's first ordinary container.
	Name string
	// Began is true once the command has run, and Released once an init container no longer holds up those after it.
	Began, Released bool
	// Root is zero until the container has one.
	Root guest.Origin
	// Launched is when the current run began.
	Launched time.Time
	Restarts int
	// Last and LastCode describe the last run that ended, if one has.
	Last     guest.Exit
	LastCode uint8
}

// containerStatuses describes a pod's containers, in the order in which they start.
func (v *view) containerStatuses(pod *claimant, report lifecycle.Report) []ContainerStatus {
	r, said := v.guest.Apply(v.record), v.guest
	if r.Pod.UID != pod.Pod.UID {
		r, said = state.Record{}, monitor.Status{}
	}
	known := said.Containers(r, pod.Spec)
	main := &known[slices.IndexFunc(known, func(c lifecycle.Container) bool { return c.Name == guest.Main })]
	// Only the agent says when a command begins. A full-OS guest has none, and earlier releases did not store it.
	main.Began = main.Began || r.Machine.FullOS() && r.Used() || len(r.Machine.Containers) == 0 && (r.Stage == lifecycle.Saved || r.Machine.Memory.Restored)
	if report.Reason == lifecycle.ImagePull && !report.Live {
		main.Problem.Reason = lifecycle.ImagePull
		if v.attempt.failures > 1 {
			main.Problem.Reason = lifecycle.ImagePullBackOff
		}
	}
	statuses := make([]ContainerStatus, len(known))
	for n, rendered := range lifecycle.RenderContainers(report, known) {
		c, stored := known[n], r.Container(known[n].Name)
		s := ContainerStatus{
			ContainerReport: rendered, Name: c.Name, Released: c.Released, Root: stored.Root, Launched: stored.Started,
			// A command that is still settling has not begun for its pod, which would otherwise be Running with a container that waits.
			Began:    c.Began && (c.Command != guest.Starting || !stored.Exit.Ended.IsZero()),
			Restarts: stored.Restarts + stored.Reruns, Last: stored.Exit, LastCode: stored.ExitCode,
		}
		if c.Name == guest.Main && r.ID != "" {
			s.Launched = v.runBegan()
		}
		// A run that the end of its VM has cut short has no exit of its own.
		if s.Done && !stored.Done && (c.Name != guest.Main || stored.Exit.Ended.IsZero()) {
			s.Last, s.LastCode = guest.Exit{Started: s.Launched, Ended: r.Ended}, cmp.Or(report.ExitCode, lifecycle.Killed)
		}
		statuses[n] = s
	}
	return statuses
}

// awaitsImage reports whether the pod has a container that the guest has yet to start with its image. Such a guest must be awake.
func (v *view) awaitsImage(wanted spec.VM) bool {
	if !v.record.Machine.RunsContainers() {
		return false
	}
	r := v.guest.Apply(v.record)
	if !r.Done && r.Machine.MainRootFor(wanted) != r.Machine.MainRoot.Reference {
		return true
	}
	return slices.ContainsFunc(wanted.Others, func(c spec.Container) bool {
		stored := r.Container(c.Name)
		// An ephemeral container can be neither corrected nor removed, so a wrong image would keep the guest awake for ever.
		givenUp := c.Role == guest.Ephemeral && stored.Blocked != ""
		return !stored.Done && !givenUp && stored.Root.Reference != image.Redact(c.Image)
	})
}

// exportImage returns the function by which the monitor gets a pod's images.
func (w *worker) exportImage(in spec.Intent) monitor.ExportImage {
	request := image.Request{Owner: in.Pod.Namespace, Size: w.record().Machine.Size.DiskBytes}
	secrets := w.record().PullSecretsFor(in)
	return func(ctx context.Context, wanted spec.Image, send func(image.Archive) error) error {
		request := request
		request.Reference, request.Pull, request.Keychains = wanted.Reference, wanted.Pull, w.credentials.Keychains(secrets)
		return w.node.Images.Export(ctx, request, send)
	}
}

// afterCrash returns the record of a VM that has ended under its containers, with the given exit code. If it is to
// boot again, its init containers run again, as on a kubelet that has lost a pod's sandbox.
func afterCrash(r state.Record, wanted spec.VM, code uint8, reboots bool) state.Record {
	now := time.Now()
	interrupt := func(c *state.Container, role guest.Role, ran bool) {
		if ran && !c.Done {
			// A container that was told to end for a reboot may have its own exit code.
			if r.Machine.Memory.Rebooting.IsZero() || !c.Exit.Started.Equal(c.Started) || c.Exit.Ended.IsZero() {
				c.ExitCode, c.Exit = code, guest.Exit{Started: cmp.Or(c.Started, r.Launched), Ended: now}
			}
			c.Done = role == guest.Ephemeral || !reboots || slices.Contains(wanted.RunOnce, c.Name)
		}
		if !reboots {
			return
		}
		c.Restarts, c.Reruns = c.Restarts+c.Reruns, 0
		if role.Initializes() || !c.Done {
			if ran {
				c.Restarts++
			}
			c.Started, c.Done = time.Time{}, false
		}
	}
	main := r.Container(guest.Main)
	interrupt(&main, guest.Ordinary, !main.Started.IsZero() || len(r.Machine.Containers) == 0)
	r.SetMain(main)
	r.Machine.ChangeOthers(func(c *state.Container) {
		var role guest.Role
		if n := slices.IndexFunc(wanted.Others, func(other spec.Container) bool { return other.Name == c.Name }); n >= 0 {
			role = wanted.Others[n].Role
		}
		interrupt(c, role, !c.Started.IsZero())
	})
	return r
}
