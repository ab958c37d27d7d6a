package machine

import (
	"context"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
)

// checkController spares a VM whose controller has ended the save and the push. Without an answer, the VM is kept,
// and the checks of its Lease ask again.
func (w *worker) checkController(ctx context.Context, in spec.Intent) error {
	asking, cancel := context.WithTimeout(ctx, lifecycle.QueryTimeout)
	defer cancel()
	var over bool
	slot, err := w.owner.Sync(asking, in)
	if err == nil {
		if over, err = w.owner.CheckLifetime(asking, slot); err != nil {
			w.owner.WarnOfUnknownController(in.Pod, err)
		}
	}
	w.history.controllerChecked = in.Pod
	if over {
		w.events.Normal(in.Pod, "ControllerEnded", "%.320s has ended, and the VM's state goes with it", w.record().Machine.Lifetime.Name)
		w.mailbox.giveUp(in.Pod.UID)
	}
	return nil
}

func (v *view) controllerUnchecked(pod *claimant) bool {
	r := v.record
	return r.Used() && v.controllerChecked != pod.Pod && (r.Lifetime.Limited() || r.LifetimeChanged(pod.Intent))
}

// giveUp has a leaving pod count as deleted on purpose from now on.
func (b *mailbox) giveUp(uid string) {
	b.update(func() {
		if pod := b.inbox.find(uid); pod.Want.Leaving() {
			pod.Want, pod.givenUp = lifecycle.Delete, true
		}
	})
}

// CollectFor discards the state of a Lease whose lifetime is over, if the node that would do so is gone.
func (m *Manager) CollectFor(ctx context.Context, lease ownership.Lease, gone func(node string) bool) error {
	return m.node.leaseCollector().CollectFor(ctx, lease, gone)
}
