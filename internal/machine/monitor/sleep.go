package monitor

import (
	"context"
	"errors"

	"github.com/torpor/torpor/internal/guest"
)

// SleepTerms asks the guest what its programs need of a sleep. It warns the pod of the first request that cannot be read.
func (m *Monitor) SleepTerms(ctx context.Context) (guest.SleepTerms, error) {
	terms, err := m.link.SleepTerms(ctx)
	// An agent that has answered before may only be restarting.
	if m.fullOS && errors.Is(err, guest.ErrNoAgent) && !m.Status().AgentAnswered() {
		return terms, nil
	}
	if terms.Problem != "" && !m.wakeTimeReported {
		m.wakeTimeReported = true
		m.config.Events.Warning(m.config.Record.Pod, "InvalidWakeTime", "the guest stays awake: %.512s", terms.Problem)
	}
	return terms, err
}
