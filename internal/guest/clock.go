package guest

import (
	"context"
	"errors"
	"io"
	"time"
)

const (
	// staleAfter is how long a time may take to reach the agent and still count as right.
	staleAfter = 500 * time.Millisecond
	// clockAttempts bounds how often the time is sent to a guest that is always slower than that.
	clockAttempts = 3
	// driftTolerance is the error that CorrectClock leaves.
	driftTolerance = 5 * time.Millisecond
)

// Clock reads the guest's clock, after moving it by Shift. Unlike a time, a shift is
// still right when it arrives late.
type Clock struct {
	Shift time.Duration `json:"shift,omitempty"`
}

// SendClock writes a clock frame. A woken guest's packets wait for its clock, and the agent
// answers this frame much sooner than a Setup, above all in an emulator that has just started.
// An agent of version 2 ignores it.
func SendClock(w io.Writer, now time.Time) error {
	// The leading newline ends any torn line before the frame.
	_, err := w.Write(append([]byte{'\n'}, encodeFrame(clock, uint64(now.UnixNano()), nil)...))
	return err
}

// SetClock gives the time to a guest that has been paused. It waits for the agent until ctx ends.
func (l *Link) SetClock(ctx context.Context) error {
	answers := 0
	return redial.Until(ctx, func() (bool, error) {
		sent := time.Now()
		err := l.Tell(ctx, Call{Time: sent})
		if _, refused := errors.AsType[Refusal](err); refused {
			return false, err
		} else if err != nil {
			return false, nil //nolint:nilerr // The agent is not there yet, and is asked again.
		}
		answers++
		return time.Since(sent) <= staleAfter || answers == clockAttempts, nil
	})
}

// CorrectClock removes the drift of a running guest's clock. It must not run at the same time as SetClock.
func (l *Link) CorrectClock(ctx context.Context) error {
	asked := time.Now()
	s, answer, err := l.call(ctx, Call{Clock: &Clock{}})
	answered := time.Now()
	if _, refused := errors.AsType[Refusal](err); refused {
		// An agent of version 2 can only be told the time, and a slow one would get it late.
		if answered.Sub(asked) > staleAfter {
			return nil
		}
		return l.SetClock(ctx)
	} else if err != nil {
		return err
	}
	s.Close()

	// The guest read its clock between those two moments. Only an error beyond them is certain.
	shift := max(asked.Sub(answer.Time), 0) + min(answered.Sub(answer.Time), 0)
	if shift.Abs() <= driftTolerance {
		return nil
	}
	return l.Tell(ctx, Call{Clock: &Clock{Shift: shift}})
}
