package guest

import (
	"bufio"
	"context"
	"crypto/rand"
	mathrand "math/rand/v2"
	"net"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/torpor/torpor/internal/base/backoff"
)

var (
	// Under Cloud Hypervisor the first dial after a wake is often refused, and packets wait for the second.
	redial = backoff.Policy{First: 2 * time.Millisecond, Max: 5 * time.Second}
	resend = backoff.Policy{First: 400 * time.Millisecond, Max: 2 * time.Second}
)

// A guest is not trusted, so it gets only so much of the node's attention, beyond
// what the node's own calls ask for.
const (
	bytesPerSecond = 64 << 10
	// Each status may cost the node a write to its disk and one to the API server.
	statusEvery = 3 * time.Second
	statusBurst = 50
	// Patience is how long it may take to answer a call, or to read what it is sent.
	Patience = 30 * time.Second
)

// readBuffer is small, since every guest has one for as long as it runs.
const readBuffer = 8 << 10

// eagerAsks bounds the requests that a guest can prompt. It covers a boot of many minutes.
const eagerAsks = 1000

// Dialer opens the stream to one guest's agent.
type Dialer func(context.Context) (net.Conn, error)

// Follow sends setup to the agent, with the time and fresh entropy, and then
// reports each status until ctx ends. It waits for the agent without limit and
// reconnects as needed. Report must not wait for a call.
func (l *Link) Follow(ctx context.Context, dial Dialer, setup Setup, report func(Status)) {
	l.pace = rate.NewLimiter(rate.Every(statusEvery), statusBurst)
	for n := 0; ; n++ {
		if conn, err := dial(ctx); err == nil {
			l.converse(ctx, impatient{conn}, setup, report)
		}
		if redial.Sleep(ctx, n) != nil {
			return
		}
	}
}

// impatient hangs up on a guest that does not read.
type impatient struct{ net.Conn }

func (c impatient) Write(p []byte) (int, error) {
	_ = c.SetWriteDeadline(time.Now().Add(Patience)) // Fails only once closed, as the write then does.
	n, err := c.Conn.Write(p)
	if err != nil {
		_ = c.Close()
	}
	return n, err
}

// converse returns when the stream breaks or ctx ends.
func (l *Link) converse(ctx context.Context, conn net.Conn, setup Setup, report func(Status)) {
	var reader sync.WaitGroup
	defer reader.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = conn.Close() })

	statuses, mux := make(chan Status, 1), NewMux(ctx, conn, nil)
	// A copy of a guest must also have fresh entropy before it sees a packet, so it waits for the Setup.
	sent, early := time.Now(), setup.Booted && setup.Identity == Identity{}
	mux.OnClock = func(echo time.Time) {
		if early && echo.Equal(sent) && time.Since(sent) <= staleAfter {
			l.onTime()
		}
	}
	reader.Go(func() {
		defer cancel()
		readStatuses(ctx, conn, mux, statuses)
	})

	if early && SendClock(conn, sent) != nil {
		return
	}

	// The time in a Setup goes stale in a buffer while a guest boots or is slow. So a
	// booting guest first gets a bare request, and a late answer earns another Setup.
	seq := mathrand.Uint64N(1<<52) + 1
	status, ok := Status{}, true
	if !setup.Booted {
		_, ok = ask(ctx, conn, statuses, Request{Version: Version, Seq: seq})
	}
	setup.Entropy = make([]byte, 64)
	_, _ = rand.Read(setup.Entropy) // Never fails.
	for attempt, stale := 0, true; ok && stale && attempt < clockAttempts; attempt++ {
		seq++
		began := time.Now()
		status, ok = ask(ctx, conn, statuses, Request{Version: Version, Seq: seq, Setup: &setup})
		stale = time.Since(began) > staleAfter
	}
	if ok {
		l.calls.Store(mux)
		defer l.calls.Store(nil)
	}
	// An agent that has been started anew has no number yet, and needs its setup.
	for ok && status.Seq != 0 {
		if status.Seq == seq {
			report(status)
			l.onTime()
		}
		if l.pace.Wait(ctx) != nil {
			return
		}
		select {
		case status = <-statuses:
		case <-ctx.Done():
			return
		}
	}
}

func (l *Link) onTime() {
	if l.OnTime != nil {
		l.OnTime()
	}
}

// ask repeats request until the agent acknowledges it.
func ask(ctx context.Context, conn net.Conn, statuses <-chan Status, request Request) (Status, bool) {
	for n := 0; ; n++ {
		if request.Setup != nil {
			request.Setup.Time = time.Now()
		}
		if Send(conn, request) != nil {
			return Status{}, false
		}
		for again := time.After(resend.Delay(n)); again != nil; {
			select {
			case status := <-statuses:
				if status.Seq == request.Seq {
					return status, true
				}
				if status.Seq == 0 && n < eagerAsks { // The agent has just started to listen.
					again = nil
				}
			case <-again:
				again = nil
			case <-ctx.Done():
				return Status{}, false
			}
		}
	}
}

// readStatuses leaves only the latest in statuses.
func readStatuses(ctx context.Context, conn net.Conn, mux *Mux, statuses chan Status) {
	bytes := rate.NewLimiter(bytesPerSecond, 2*maxFrame)
	for lines := bufio.NewReaderSize(conn, readBuffer); ; {
		status, err := Receive[Status](lines, maxStatus, mux, func(n int) error { return bytes.WaitN(ctx, n) })
		if err != nil {
			return
		}
		select {
		case <-statuses:
		default:
		}
		statuses <- status
	}
}
