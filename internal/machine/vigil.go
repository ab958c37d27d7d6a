package machine

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/guest/probe"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/vm"
)

const (
	// looks is how often a guest is looked at, at least, in the time that it must be idle.
	looks = 8
	// mostBurst is the CPU time that an idle guest may use at once, beyond its share.
	mostBurst = 250 * time.Millisecond
	// So many connections outlast the daemon, and are stored at most so often.
	keptConnections, storeConnections = 16, 10 * time.Second
	// sleepShare is the percentage of a lent address's time in which its guest may sleep. It renews
	// after half of that time by its own count, which under QEMU leaves out the time asleep.
	sleepShare = 40

	leaseDue = "its lease, which it must renew"
)

// sleeper is an instance that can be put to sleep.
type sleeper interface {
	vm.Meter
	vm.TapSharer
}

// vigil is kept over a guest that may sleep, also while it does.
type vigil struct {
	activity network.Activity
	address  netip.Addr
	// kept is for the record.
	kept   sleep
	stored time.Time

	// of is the run of the guest that the rest is about.
	of             *watch
	looked, active time.Time
	// used is its CPU time at the last look, less the time of its probes, and excess what it has used beyond its share.
	used, excess time.Duration
}

func (w *worker) ensureVigil(address netip.Addr) error {
	if w.vigil != nil && w.vigil.address == address {
		return nil
	}
	w.endVigil()
	activity, err := w.Ports.Observe(w.record.card(), address, w.record.Sleep.Connections)
	if err == nil {
		w.vigil = &vigil{activity: activity, address: address, kept: w.record.Sleep}
	}
	return err
}

func (w *worker) endVigil() {
	if w.vigil != nil {
		_ = w.vigil.activity.Close() // It only listens.
		w.vigil = nil
	}
}

// keepVigil finds out whether a running guest has been idle for long enough, and returns when to look again.
func (w *worker) keepVigil(in Intent) time.Duration {
	t, after, r := w.watch, in.Spec.SleepAfter, w.record
	if _, can := t.instance.(sleeper); !can || after == 0 || w.Ports == nil || !t.address.IsValid() {
		w.stayAwake("")
		if w.endVigil(); r.Sleep.Allowed {
			r.Sleep = sleep{Began: r.Sleep.Began}
			w.note(r)
		}
		return lookAgain
	}
	if err := w.ensureVigil(t.address); err != nil {
		w.keptAwake("a failure to follow its traffic: " + err.Error())
		return lookAgain
	}

	v := w.vigil
	works, needed, open := w.works(after), w.needed(in), v.activity.Connections()
	w.keepForRecord(in, open)
	switch left := after - time.Since(v.active); {
	case needed:
	case works:
		w.keptAwake("its use of the CPU")
	case left > 0:
		w.hearOf(func(h *heard) { h.idle = false }) // Its pod may have asked for longer.
		return min(left, after/looks)
	case w.inDoubt(in):
		w.stayAwake("a probe that has not passed")
	case len(open) > 0:
		v.activity.Challenge()
		w.stayAwake(fmt.Sprintf("a connection between its port %d and %s", open[0].Port, open[0].Peer))
	case !v.kept.WakeBy.IsZero() && time.Until(v.kept.WakeBy) < time.Second:
		w.stayAwake(leaseDue)
	default:
		w.hearOf(func(h *heard) { h.idle = true })
	}
	return after / looks
}

// stayAwake is for what stands in the way of sleep, and keptAwake for what also starts the count over.
func (w *worker) stayAwake(by string) { w.locked(func() { w.busyWith, w.heard.idle = by, false }) }

func (w *worker) keptAwake(by string) {
	if w.stayAwake(by); w.vigil != nil {
		w.vigil.active = time.Now()
	}
}

// inDoubt reports whether a probe is on its way to a verdict, which a sleep would make it forget.
func (w *worker) inDoubt(in Intent) (doubted bool) {
	w.locked(func() { doubted = in.Spec.Probes != probe.Set{} && !w.heard.passing })
	return doubted
}

// needed reports whether the guest has had traffic or a session since the last look, or is not simply ready.
func (w *worker) needed(in Intent) bool {
	cause := w.vigil.activity.Traffic()
	w.locked(func() {
		pod := w.find(in.Pod.UID)
		report := w.report(pod)
		ready := report.State == lifecycle.Ready && !report.Withheld && !w.settling && pod.Spec.SleepAfter == in.Spec.SleepAfter
		cause, w.visited = cmp.Or(when(w.visitors > 0 || w.visited, aSession), cause, when(!ready, "not being ready")), false
	})
	if cause != "" {
		w.keptAwake(cause)
	}
	return cause != ""
}

// works reports whether the guest uses more than an idle one's share of a CPU, apart from what its probes cost.
func (w *worker) works(after time.Duration) bool {
	t, v := w.watch, w.vigil
	usage, err := t.instance.(vm.Meter).Usage()
	if err != nil {
		return true
	}
	used := usage.CPU - t.probing.count(0)
	if v.of != t {
		v.of, v.looked, v.active, v.used, v.excess = t, time.Now(), time.Now(), used, 0
	}
	share := func(of time.Duration) time.Duration {
		return time.Duration(float64(of) * float64(w.IdleMilliCPU) / 1000)
	}
	burst := min(share(min(after, time.Hour)/2), mostBurst)
	excess := v.excess + used - v.used - share(time.Since(v.looked))
	v.looked, v.used, v.excess = time.Now(), used, min(max(excess, 0), burst)
	return excess > burst
}

// keepForRecord stores what a later daemon could not find out.
func (w *worker) keepForRecord(in Intent, open []network.Connection) {
	r, v := w.record, w.vigil
	kept := &v.kept
	kept.Allowed, kept.MilliCPURequest, kept.MilliCPULimit, kept.Began = true, in.Spec.MilliCPURequest, in.Spec.MilliCPULimit, r.Sleep.Began
	w.followLease()
	kept.Connections = open[:min(len(open), keptConnections)]
	if !r.Sleep.Allowed || !slices.Equal(kept.Connections, r.Sleep.Connections) && time.Since(v.stored) >= storeConnections {
		r.Sleep, v.stored = *kept, time.Now()
		w.note(r)
	}
}

// followLease sets the time by which the guest must wake, whenever it has got a new lease.
func (w *worker) followLease() {
	kept := &w.vigil.kept
	if _, ends := w.Ports.Lease(w.record.card()); ends.IsZero() {
		kept.LeaseEnds, kept.WakeBy = ends, ends
	} else if !ends.Equal(kept.LeaseEnds) {
		kept.LeaseEnds, kept.WakeBy = ends, time.Now().Add(time.Until(ends)/100*sleepShare).Round(0)
	}
}
