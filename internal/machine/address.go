package machine

import (
	"context"
	"errors"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/metrics"
	"github.com/torpor/torpor/vm"
)

const (
	// systemRenewal is how often a system renews its lease. A client that notices
	// no prompt, as dhclient does not, learns by that of a move.
	systemRenewal = time.Minute
	// A link is down for a moment at first, and then for longer than NetworkManager overlooks.
	shortFlap, longFlap = time.Second, 8 * time.Second
)

var promptAgain = backoff.Policy{First: 30 * time.Second, Max: 5 * time.Minute}

// confirmed closes the books of a wait.
func (w *worker) confirmed(in Intent) {
	if r := w.record; !r.Wait.Since.IsZero() {
		waited := time.Since(r.Wait.Since)
		if w.launch.restored && !w.launch.cloned && !r.Wait.Warned {
			w.Metrics.Awaited(in.Pod.Namespace, true)
		}
		r.Wait, r.Machine.Memory.Moved, w.expired = lifecycle.Wait{}, false, false
		w.note(r)
		w.Metrics.Confirmed(waited)
		w.tell(in.Pod, false, "AddressConfirmed", "the guest confirmed its address %s after %s", r.Machine.Address, waited.Round(time.Millisecond))
	}
}

// await only changes what is said of a late guest. The watch goes on as before.
func (w *worker) await(in Intent) time.Duration {
	r := w.record
	if r.Wait.Since.IsZero() {
		r.Wait.Since = time.Now()
		w.note(r)
	}
	rest := lookAgain
	if due := w.AddressWarning - time.Since(r.Wait.Since); !r.Wait.Warned && due > 0 {
		rest = due
	} else if !r.Wait.Warned {
		r.Wait.Warned = true
		w.note(r)
		if w.launch.restored && !w.launch.cloned {
			w.Metrics.Awaited(in.Pod.Namespace, false)
		}
		late := "confirmed its address " + r.Machine.Address.String()
		if !r.Machine.Address.IsValid() {
			late = "got a lease from its network's DHCP server"
		}
		w.tell(in.Pod, true, "AddressOverdue", "the guest has not %s within %s; the node keeps waiting, and the pod recovers by itself", late, w.AddressWarning)
	}
	if deadline, ok := w.deadline(in.Spec); ok && time.Now().Before(deadline) {
		rest = min(rest, time.Until(deadline))
	} else if ok && !w.expired {
		w.expired = true
		w.Metrics.Failed(string(lifecycle.AddressDeadline))
		w.tell(in.Pod, true, string(lifecycle.AddressDeadline), "no confirmed address within %s; the pod is marked failed until there is one", w.AddressDeadline)
	}
	return rest
}

// deadline returns when the current wait is reported as a failure, if ever.
func (w *worker) deadline(spec Spec) (time.Time, bool) {
	since := w.record.Wait.Since
	return since.Add(w.AddressDeadline), w.AddressDeadline > 0 && !spec.NoDeadline && !since.IsZero()
}

// prompt has a system that has moved ask for a lease, by pulling its cable or else
// its card. It first puts back whatever an earlier prompt left out.
// One whose lease is in doubt is prompted once it has had time to answer.
func (w *worker) prompt(ctx context.Context, t *watch, moved bool) {
	instance, nic := t.instance, t.nic
	// Whatever fails is tried again in the next round.
	set := func(ctx context.Context, in bool) error {
		ctx, cancel := context.WithTimeout(ctx, map[bool]time.Duration{true: stateTimeout, false: promptAgain.First}[in])
		defer cancel()
		if link, ok := instance.(vm.Linker); ok {
			return link.SetLink(ctx, in)
		} else if cards, ok := instance.(vm.Hotplugger); ok && in {
			return cards.AddNIC(ctx, nic)
		} else if ok {
			return cards.RemoveNIC(ctx, nic.MadeWith())
		}
		return errors.ErrUnsupported
	}
	for round, flap := 0, shortFlap; ; round, flap = round+1, longFlap {
		if _ = set(ctx, true); moved || t.doubtful && round > 0 {
			w.Metrics.Attempted(metrics.Nudge, set(ctx, false) == nil)
			pause(ctx, flap)
			_ = set(context.WithoutCancel(ctx), true) // Also for a guest that has answered meanwhile.
		}
		if promptAgain.Sleep(ctx, round) != nil {
			return
		}
	}
}
