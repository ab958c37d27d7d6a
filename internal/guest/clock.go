package guest

import (
	"context"
	"errors"
	"io"
	"time"
)

const (
	// staleAfter is how long a timestamp may take to reach the agent and still count as accurate.
	staleAfter = 500 * time.Millisecond
	// clockAttempts limits how often the time is sent to a guest that always answers later than
	// staleAfter.
	clockAttempts = 3
	// driftTolerance is the largest error that CorrectClock leaves uncorrected.
	driftTolerance = 5 * time.Millisecond
)

// Clock moves the guest's clock by Shift, and then reads it. Unlike an absolute time, a shift is still
// correct when it arrives late.
type Clock struct {
	Shift time.Duration `json:"shift,omitempty"`
}

// SendClock writes a clock frame. A woken guest's packets are held back until its clock is set, and
// the agent handles this frame much faster than a Setup, especially in an emulator that has just
// started. An agent of version 2 ignores the frame.
func SendClock(w io.Writer, now time.Time) error {
	// The leading newline ends any torn line before the frame.
	_, err := w.Write(append([]byte{'\n'}, appendFrame(nil, clock, uint64(now.UnixNano()), nil)...))
	return err
}

// SetClock sets the clock of a guest that has been paused. It retries until the agent answers or ctx
// ends.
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
		// An agent of version 2 accepts only an absolute time. Skip a slow guest, which would get that
		// time late.
		if answered.Sub(asked) > staleAfter {
			return nil
		}
		return l.SetClock(ctx)
	} else if err != nil {
		return err
	}
	s.Close()

	// The guest read its clock between asked and answered, so only an offset outside that interval is
	// a certain error.
	shift := max(asked.Sub(answer.Time), 0) + min(answered.Sub(answer.Time), 0)
	if shift.Abs() <= driftTolerance {
		return nil
	}
	return l.Tell(ctx, Call{Clock: &Clock{Shift: shift}})
}
