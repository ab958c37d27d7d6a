package monitor

import (
	"context"
	"log/slog"
	"os"
	"sync"
	"time"

	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/vm"
)

const (
	// clockTimeout is how long packets wait for the agent of a resumed guest to set its clock.
	clockTimeout = 5 * time.Second
	// driftCheck is how often the clock of a running guest is compared with the node's.
	driftCheck = 30 * time.Second
)

// Gate keeps packets from a guest whose clock has missed a pause. A nil Gate is open.
type Gate struct {
	open   func()
	opened chan struct{}
}

// CloseGate holds back the packets for a guest. If paused is not nil, it is the guest's paused
// hypervisor, and the packets that already wait in its tap are held back too. A failure is
// only logged, since a guest with a wrong clock is better than none.
func CloseGate(taps network.Taps, nic network.NIC, paused vm.Instance, log *slog.Logger) *Gate {
	var queue *os.File
	if sharer, can := paused.(vm.TapSharer); can {
		var err error
		queue, err = sharer.ShareTap(network.TapName(nic.Owner))
		if err != nil {
			log.Warn("packets that wait for a guest may reach it before its clock is set", "error", err)
		}
		defer queue.Close()
	}
	gate, err := taps.CloseGate(nic, queue)
	if err != nil {
		log.Warn("packets may reach a guest before its clock is set", "error", err)
		return nil
	}
	opened := make(chan struct{})
	return &Gate{opened: opened, open: sync.OnceFunc(func() {
		defer close(opened)
		if err := gate.Open(); err != nil {
			log.Warn("cannot pass on the packets that waited for a guest", "error", err)
		}
	})}
}

// Open lets the packets through. Any goroutine may call it, any number of times.
func (g *Gate) Open() {
	if g != nil {
		g.open()
	}
}

// Wait returns when the gate is open, which is at most clockTimeout after Resume.
func (g *Gate) Wait() {
	if g != nil {
		<-g.opened
	}
}

// Resume lets a paused guest run, and has the gate opened once its clock is set. If the
// monitor is nil, the next one that is started with this gate sets the clock.
func (g *Gate) Resume(ctx context.Context, instance vm.Instance, m *Monitor) error {
	if err := instance.Resume(ctx); err != nil {
		g.Open()
		return err
	}
	if g != nil {
		time.AfterFunc(clockTimeout, g.Open)
	}
	if m != nil {
		select {
		case <-m.resumed: // The gate of that earlier pause is open already.
		default:
		}
		m.resumed <- g
	}
	return nil
}

// keepClock sets the guest's clock after each pause, and corrects its drift in between.
func (m *Monitor) keepClock() {
	for {
		var gate *Gate
		correct := m.link.CorrectClock
		select {
		case <-m.ctx.Done():
			return
		case gate = <-m.resumed:
			correct = m.link.SetClock
		case <-time.After(driftCheck):
		}
		ctx, cancel := context.WithTimeout(m.ctx, driftCheck)
		_ = correct(ctx) // The next check finds a clock that is still wrong.
		cancel()
		gate.Open()
	}
}
