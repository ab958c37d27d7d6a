package simulation_test

import (
	"time"

	protocol "github.com/torpor/torpor/internal/guest"
)

// nodOff stops at some step of a guest's falling asleep, and may have a packet come just then.
func (h *history) nodOff() {
	h.note("nothing needs the guest")
	h.pass(2 * sleepAfter)
	h.run(h.IntN(16))
	for _, n := range h.nodes {
		for _, g := range n.guests() {
			if n.daemon != nil && h.chance(2) {
				n.daemon.call(g.machine)
			}
		}
	}
}

// finishSleep has the pod's guest sleep, and may have it wake and hold itself awake.
func (h *history) finishSleep(p *pod) {
	n := p.node
	asleep := func() bool { status, _ := n.status(p.uid); return status.Sleep.Asleep && status.Sleep.Reason == "" }
	h.settle("the guest sleeps", asleep)
	if !p.alarm && h.chance(2) {
		return
	}
	n.host.SetSleepTerms(protocol.SleepTerms{Held: true})
	if status, _ := n.status(p.uid); p.alarm {
		n.crash()
		n.start()
		h.wait(time.Minute)
		h.saw("woke on schedule")
	} else {
		n.daemon.call(status.ID)
	}
	h.wait(10 * sleepAfter)
	if asleep() || len(n.guests()) == 0 {
		h.violate("promise 2: %s is not awake, and was to wake and stay so", p.uid)
	}
	h.saw("stayed awake")
}

// freeMemory leaves a crowded node room for one guest.
func (n *node) freeMemory() (int64, error) {
	if !n.crowded.Load() {
		return 1 << 40, nil
	}
	return int64(1-len(n.guests())) * 300 << 20, nil
}
