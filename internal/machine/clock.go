package machine

import (
	"context"
	"os"
	"sync"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/vm"
)

const (
	// clockPatience is how long packets wait for the agent of a resumed guest to set its clock.
	clockPatience = 5 * time.Second
	// driftCheck is how often the clock of a running guest is compared with the node's.
	driftCheck = 30 * time.Second
)

// packetGate keeps packets from a guest whose clock has missed a pause. The nil one is open.
type packetGate struct {
	// once lets the packets through.
	once   func()
	opened chan struct{}
}

// open may be called from any goroutine, and any number of times.
func (g *packetGate) open() {
	if g != nil {
		g.once()
	}
}

// await returns when the gate is open, which it is at most clockPatience after its guest was resumed.
func (g *packetGate) await() {
	if g != nil {
		<-g.opened
	}
}

// agentSetsClock reports whether the guest will be told the time soon after it resumes.
func (w *worker) agentSetsClock() bool {
	if w.watch != nil {
		return w.watch.link.Connected()
	}
	machine, booting := w.record.Machine, !w.launch.began.IsZero() && !w.launch.restored
	return !booting && (!machine.Config.System() || machine.Memory.Agent)
}

// closeGate holds packets back until resumeGated has had the guest's clock set. If the
// guest is paused already, those that have come since are held back too.
func (w *worker) closeGate(paused bool) {
	w.gate.open()
	w.gate = nil
	if w.Ports == nil || !w.agentSetsClock() {
		return
	}
	var queue *os.File
	if sharer, can := w.instance.(vm.TapSharer); can && paused {
		var err error
		if queue, err = sharer.ShareTap(network.TapName(w.record.ID)); err != nil {
			w.Log.Warn("packets that wait for a guest may reach it before its clock is set", "vm", w.name, "error", err)
		}
		defer queue.Close()
	}
	gate, err := w.Ports.CloseGate(w.record.card(), queue)
	if err != nil {
		w.Log.Warn("packets may reach a guest before its clock is set", "vm", w.name, "error", err)
		return
	}
	log, opened := w.Log.With("vm", w.name), make(chan struct{})
	w.gate = &packetGate{opened: opened, once: sync.OnceFunc(func() {
		defer close(opened)
		if err := gate.Open(); err != nil {
			log.Warn("cannot pass on the packets that waited for a guest", "error", err)
		}
	})}
}

// resumeOnTime lets a paused guest run. If it has an agent, it sees no packet until its clock is right.
func (w *worker) resumeOnTime(ctx context.Context) error {
	w.closeGate(true)
	return w.resumeGated(ctx)
}

// resumeGated is resumeOnTime for a caller that has closed the gate before it paused the guest.
func (w *worker) resumeGated(ctx context.Context) error {
	gate := w.gate
	if err := w.instance.Resume(ctx); err != nil {
		gate.open()
		return err
	}
	if gate != nil {
		time.AfterFunc(clockPatience, gate.open)
	}
	// Without a watch, the next one sets the clock as it begins.
	if t := w.watch; t != nil {
		select {
		case <-t.resumed: // The gate of that earlier pause is open already.
		default:
		}
		t.resumed <- gate
	}
	return nil
}

// keepClock sets the guest's clock after each pause, and corrects its drift in between.
func (t *watch) keepClock() {
	for {
		var gate *packetGate
		correct := t.link.CorrectClock
		select {
		case <-t.ctx.Done():
			return
		case gate = <-t.resumed:
			correct = t.link.SetClock
		case <-time.After(driftCheck):
		}
		ctx, cancel := context.WithTimeout(t.ctx, driftCheck)
		_ = correct(ctx) // The next check finds a clock that is still wrong.
		cancel()
		gate.open()
	}
}

// openAbandonedGate is for a guest that an earlier daemon may have left while it held packets back.
func (w *worker) openAbandonedGate() {
	if w.Ports != nil && (w.record.Stage == lifecycle.Live || w.record.asleep()) {
		_ = w.Ports.OpenGate(w.record.card()) // A tap that is gone, or has no gate, holds nothing back.
	}
}
