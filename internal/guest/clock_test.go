package guest

import (
	"net"
	"testing"
	"time"
)

func TestOnlyTheCertainPartOfADriftIsCorrected(t *testing.T) {
	for name, c := range map[string]struct {
		// there and back are the delays of the request and of its answer.
		behind, there, back, want time.Duration
	}{
		"behind":                    {behind: time.Minute},
		"ahead":                     {behind: -time.Minute},
		"nearly right":              {behind: driftTolerance, want: driftTolerance},
		"right, and slow to hear":   {there: 10 * time.Second},
		"right, and slow to answer": {back: 10 * time.Second},
		"behind, and slow":          {behind: time.Minute, there: time.Second, back: 5 * time.Second, want: time.Second},
	} {
		behind := c.behind
		linked(t, func(_ net.Conn, s *Stream, call Call) {
			time.Sleep(c.there)
			behind -= call.Clock.Shift
			now := time.Now().Add(-behind)
			time.Sleep(c.back)
			_ = SendValue(s, Answer{Time: now})
		}, func(t *testing.T, link *Link) {
			if err := link.CorrectClock(t.Context()); err != nil || behind != c.want {
				t.Errorf("%s: the clock ends %s behind, want %s (%v)", name, behind, c.want, err)
			}
		})
	}
}

func TestATimeThatArrivesLateIsSentAgainButNotForEver(t *testing.T) {
	for slowAnswers, wantSent := range map[int]int{0: 1, 1: 2, 100: clockAttempts} {
		sent := 0
		linked(t, func(_ net.Conn, s *Stream, _ Call) {
			sent++
			if sent <= slowAnswers {
				time.Sleep(time.Second)
			}
			_ = SendValue(s, Answer{})
		}, func(t *testing.T, link *Link) {
			if err := link.SetClock(t.Context()); err != nil || sent != wantSent {
				t.Errorf("with %d slow answers, it was sent %d times (%v)", slowAnswers, sent, err)
			}
		})
	}
}
