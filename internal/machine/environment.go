package machine

import (
	"context"
	"errors"

	"github.com/torpor/torpor/internal/guest"
)

// The command of a fork, a clone or a replacement pod was started for another pod, and has that
// pod's environment. Programs that are run beside it must get their own pod's. An agent of
// guest.OwnEnvironmentVersion sees to that itself. For an older one, the node does it here.

var errEnvironmentUnknown = errors.New("the node does not have the pod's environment yet; try again")

// suppliedForAnother reports whether the guest's files and environment are still those of an earlier pod.
func (h heard) suppliedForAnother(pod Pod) bool {
	return h.agent.Supplied.Pod != "" && h.agent.Supplied.Pod != pod.UID
}

// wouldInherit reports whether the agent would give a program another pod's environment. It needs the lock.
func (w *worker) wouldInherit() bool {
	h, r := w.heard, w.record
	if h.agent.Version >= guest.OwnEnvironmentVersion || r.Machine.Config.System() {
		return false
	}
	// Earlier releases did not record which run a copy began with.
	copied := r.Machine.Memory.FirstMAC != "" && h.agent.Started.Before(r.Launched)
	return copied || h.suppliedForAnother(r.Pod) || r.Machine.Memory.Inherited == h.run(false)
}

// withOwnEnvironment returns a call whose program gets the environment of the VM's present pod.
func (w *worker) withOwnEnvironment(ctx context.Context, t *watch, call guest.Exec) (guest.Exec, error) {
	var answered, inherits bool
	w.locked(func() { answered, inherits = w.heard.agent.Command != "", w.wouldInherit() })
	own := t.workload.Load()
	switch {
	case !answered && !t.system:
		return call, guest.ErrNoAgent
	case !inherits:
		return call, nil
	case own == nil:
		return call, errEnvironmentUnknown
	default:
		return t.link.WithEnvironment(ctx, call, *own)
	}
}
