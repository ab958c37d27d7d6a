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
	// redial starts short, because under Cloud Hypervisor the first dial after a wake is often
	// refused, and the guest's packets are held back until one succeeds.
	redial = backoff.Policy{First: 2 * time.Millisecond, Max: 5 * time.Second}
	resend = backoff.Policy{First: 400 * time.Millisecond, Max: 2 * time.Second}
)

// A guest is not trusted, so the node limits the rate of everything that it did not ask for.
const (
	bytesPerSecond = 64 << 10
	// Each status may cost the node a write to its disk and one to the API server.
	statusEvery = 3 * time.Second
	statusBurst = 50
	// Patience is how long a peer may take to answer a call, or to read what it is sent.
	Patience = 30 * time.Second
)

// readBuffer is small, because the node keeps one for every running guest.
const readBuffer = 8 << 10

// eagerAsks limits how often a guest can make the node resend a request at once. It is enough for a
// boot of many minutes.
const eagerAsks = 1000

// Dialer opens the stream to one guest's agent.
type Dialer func(context.Context) (net.Conn, error)

// Follow sends setup to the agent, with the time and fresh entropy, and then reports each status until
// ctx ends. It waits for the agent without limit and reconnects as needed. The report function must
// not wait for a call on this Link.
func (l *Link) Follow(ctx context.Context, dial Dialer, setup Setup, report func(Status)) {
	l.pace = rate.NewLimiter(rate.Every(statusEvery), statusBurst)
	l.unasked = rate.NewLimiter(bytesPerSecond, 2*maxStatus)
	for n := 0; ; n++ {
		if conn, err := dial(ctx); err == nil {
			l.followConn(ctx, timeoutConn{conn}, setup, report)
		}
		if redial.Sleep(ctx, n) != nil {
			return
		}
	}
}

// timeoutConn closes the connection to a guest that stops reading.
type timeoutConn struct{ net.Conn }

func (c timeoutConn) Write(p []byte) (int, error) {
	// This fails only on a closed connection, and then the write fails too.
	_ = c.SetWriteDeadline(time.Now().Add(Patience))
	n, err := c.Conn.Write(p)
	if err != nil {
		_ = c.Close()
	}
	return n, err
}

// followConn does the work of Follow on one connection. It returns when that breaks or ctx ends.
func (l *Link) followConn(ctx context.Context, conn net.Conn, setup Setup, report func(Status)) {
	var reader sync.WaitGroup
	defer reader.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = conn.Close() })

	statuses, mux := make(chan Status, 1), NewMux(ctx, conn, nil)
	// Set the clock ahead of the Setup, except in a fork or a clone. Those must also get fresh entropy
	// before they see a packet.
	sent := time.Now()
	early := setup.Booted && setup.Identity == Identity{}
	mux.OnClock = func(echo time.Time) {
		if early && echo.Equal(sent) && time.Since(sent) <= staleAfter {
			l.onTime()
		}
	}
	reader.Go(func() {
		defer cancel()
		l.readStatuses(ctx, conn, mux, statuses)
	})

	if early {
		if err := SendClock(conn, sent); err != nil {
			return
		}
	}

	// The time in a Setup goes stale while it waits for a slow or booting guest. So a booting guest
	// first gets a request without a Setup, and the Setup is sent again if its answer is late.
	seq := mathrand.Uint64N(1<<52) + 1
	status, ok := Status{}, true
	if !setup.Booted {
		_, ok = ask(ctx, conn, statuses, Request{Version: Version, Seq: seq})
	}
	setup.Entropy = make([]byte, 64)
	// crypto/rand.Read never fails.
	_, _ = rand.Read(setup.Entropy)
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
	// A status with Seq zero comes from a restarted agent. Returning makes Follow reconnect and send
	// it a Setup.
	for ok && status.Seq != 0 {
		if status.Seq == seq {
			report(status)
			l.onTime()
		}
		if err := l.pace.Wait(ctx); err != nil {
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
		if err := Send(conn, request); err != nil {
			return Status{}, false
		}
		for again := time.After(resend.Delay(n)); again != nil; {
			select {
			case status := <-statuses:
				if status.Seq == request.Seq {
					return status, true
				}
				// Seq zero means that the agent has just started to listen, so resend at once.
				if status.Seq == 0 && n < eagerAsks {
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

// readStatuses reads from conn until that fails. The statuses channel holds only the latest status.
func (l *Link) readStatuses(ctx context.Context, conn net.Conn, mux *Mux, statuses chan Status) {
	lines := bufio.NewReaderSize(conn, readBuffer)
	for {
		status, err := Receive[Status](lines, maxStatus, mux, func(n int) error { return l.unasked.WaitN(ctx, n) })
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
