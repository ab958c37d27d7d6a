package monitor

import (
	"context"
	"errors"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/metrics"
	"github.com/torpor/torpor/vm"
)

// The link first goes down for a moment, and then for longer than NetworkManager overlooks.
const shortFlap, longFlap = time.Second, 8 * time.Second

var promptAgain = backoff.Policy{First: 30 * time.Second, Max: 5 * time.Minute}

// Prompting reports whether the monitor may have taken the guest's NIC out for a moment.
func (m *Monitor) Prompting() bool { return m.tasks[taskName{kind: promptTask}].key != "" }

// promptForLease makes a full-OS guest ask for a DHCP lease, by taking its link down for a moment. A
// guest that has moved is prompted at once, and one whose lease is in doubt once it has had time to answer.
// Whatever fails is tried again in the next round.
func (m *Monitor) promptForLease(ctx context.Context, moved bool) {
	flap := shortFlap
	for round := 0; ; round++ {
		// An earlier prompt may have been cut short.
		_ = m.linkUp(ctx)
		if moved || m.config.LeaseInDoubt && round > 0 {
			m.config.Metrics.Attempted(metrics.Nudge, m.linkDown(ctx) == nil)
			wait.For(ctx, flap)
			// The link comes up again even if the guest has answered meanwhile, which ends ctx.
			_ = m.linkUp(context.WithoutCancel(ctx))
		}
		if promptAgain.Sleep(ctx, round) != nil {
			return
		}
		flap = longFlap
	}
}

// linkDown pulls the cable, or else the whole NIC. The guest must agree to that, which may take long.
func (m *Monitor) linkDown(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, promptAgain.First)
	defer cancel()
	switch instance := m.config.Instance.(type) {
	case vm.Linker:
		return instance.SetLink(ctx, false)
	case vm.Hotplugger:
		return instance.RemoveNIC(ctx, m.config.NIC.MadeWith())
	default:
		return errors.ErrUnsupported
	}
}

func (m *Monitor) linkUp(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, lifecycle.QueryTimeout)
	defer cancel()
	switch instance := m.config.Instance.(type) {
	case vm.Linker:
		return instance.SetLink(ctx, true)
	case vm.Hotplugger:
		return instance.AddNIC(ctx, m.config.NIC)
	default:
		return errors.ErrUnsupported
	}
}
