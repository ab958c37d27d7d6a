package guest

import (
	"bufio"
	"context"
	"crypto/rand"
	"io"
	mathrand "math/rand/v2"
	"net"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/torpor/torpor/internal/backoff"
)

var (
	redial = backoff.Policy{First: 20 * time.Millisecond, Max: 5 * time.Second}
	resend = backoff.Policy{First: 400 * time.Millisecond, Max: 2 * time.Second}
)

// A guest is not trusted, so it gets only so much of the node's attention.
const (
	bytesPerSecond    = 64 << 10
	statusesPerSecond = 10
)

// staleAfter is the error that an agent leaves in its clock anyway.
const staleAfter = time.Second

// Dialer opens the stream to one guest's agent.
type Dialer func(context.Context) (net.Conn, error)

// Follow sends setup to the agent, with the time and fresh entropy, and then
// reports each status until ctx ends. It waits for the agent without limit and
// reconnects as needed.
func Follow(ctx context.Context, dial Dialer, setup Setup, report func(Status)) {
	for n := 0; ; n++ {
		if conn, err := dial(ctx); err == nil {
			converse(ctx, conn, setup, report)
		}
		if redial.Sleep(ctx, n) != nil {
			return
		}
	}
}

// converse returns when the stream breaks or ctx ends.
func converse(ctx context.Context, conn net.Conn, setup Setup, report func(Status)) {
	var reader sync.WaitGroup
	defer reader.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = conn.Close() })

	statuses := make(chan Status)
	reader.Go(func() {
		defer cancel()
		readStatuses(ctx, conn, statuses)
	})

	// The time in a Setup goes stale in a buffer while a guest boots or is slow. So a
	// booting guest first gets a bare request, and a late answer earns another Setup.
	seq := mathrand.Uint64N(1<<52) + 1
	status, ok := Status{}, true
	if !setup.Booted {
		_, ok = ask(ctx, conn, statuses, Request{Version: Version, Seq: seq})
	}
	setup.Entropy = make([]byte, 64)
	_, _ = rand.Read(setup.Entropy) // Never fails.
	for again := true; ok && again; {
		seq++
		began := time.Now()
		status, ok = ask(ctx, conn, statuses, Request{Version: Version, Seq: seq, Setup: &setup})
		again, setup.Booted = setup.Booted && time.Since(began) > staleAfter, false
	}
	for ok {
		if status.Seq == seq {
			report(status)
		}
		select {
		case status = <-statuses:
		case <-ctx.Done():
			return
		}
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
				if status.Seq == 0 { // The agent has just started to listen.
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

func readStatuses(ctx context.Context, conn net.Conn, statuses chan<- Status) {
	limiter := rate.NewLimiter(bytesPerSecond, bytesPerSecond)
	lines := bufio.NewReader(throttled{conn, func(n int) error { return limiter.WaitN(ctx, n) }})
	pace := rate.NewLimiter(statusesPerSecond, 5*statusesPerSecond)
	for {
		status, err := Receive[Status](lines, MaxStatus)
		if err != nil || pace.Wait(ctx) != nil {
			return
		}
		select {
		case statuses <- status:
		case <-ctx.Done():
			return
		}
	}
}

// throttled pays for the bytes of each read before it returns them.
type throttled struct {
	from io.Reader
	pay  func(n int) error
}

func (t throttled) Read(p []byte) (int, error) {
	n, err := t.from.Read(p)
	if err == nil {
		err = t.pay(n)
	}
	return n, err
}
