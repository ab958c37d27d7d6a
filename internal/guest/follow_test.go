package guest

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

const followed = 2 * time.Minute

// follow runs an agent against Follow on the fake clock.
func follow(t *testing.T, setup Setup, agent func(net.Conn), report func(Status)) {
	synctest.Test(t, func(t *testing.T) {
		// With a deadline, the rate limiter would fail early, and the link would reconnect.
		ctx, cancel := context.WithCancel(t.Context())
		defer time.AfterFunc(followed, cancel).Stop()
		new(Link).Follow(ctx, func(context.Context) (net.Conn, error) {
			ours, theirs := net.Pipe()
			go agent(theirs)
			return ours, nil
		}, setup, report)
	})
}

func TestOnlyAnswersToTheCurrentSetupAreBelieved(t *testing.T) {
	var heard []string
	follow(t, Setup{}, func(conn net.Conn) {
		for lines := bufio.NewReader(conn); ; {
			request, err := Receive[Request](lines, MaxRequest, nil, nil)
			if err != nil {
				return
			}
			// Send a stale status, as a hibernation can leave in the stream, and then a line that is
			// too long.
			_, _ = io.WriteString(conn, `{"seq":1,"bootId":"stale"}`+"\n"+`{"seq":`+strings.Repeat("1", maxStatus))
			id := "before the setup"
			if request.Setup != nil && len(request.Setup.Entropy) > 0 && time.Since(request.Setup.Time) < time.Second {
				id = "current"
			}
			_ = Send(conn, Status{Seq: request.Seq, BootID: id})
		}
	}, func(s Status) { heard = append(heard, s.BootID) })
	if len(heard) != 1 || heard[0] != "current" {
		t.Errorf("heard %q", heard)
	}
}

func TestAWokenGuestIsSetUpAtOnceAndAgainIfItWasSlow(t *testing.T) {
	for slow, want := range map[time.Duration]string{0: "1 setups, 0s off", Patience / 2: "2 setups, 0s off"} {
		var first string
		follow(t, Setup{Booted: true}, func(conn net.Conn) {
			setups := map[uint64]bool{}
			for lines := bufio.NewReader(conn); ; {
				request, err := Receive[Request](lines, MaxRequest, nil, nil)
				if err != nil {
					return
				}
				if len(setups) == 0 {
					time.Sleep(slow)
				}
				setups[request.Seq] = true
				_ = Send(conn, Status{Seq: request.Seq, BootID: fmt.Sprintf("%d setups, %s off", len(setups), time.Since(request.Setup.Time))})
			}
		}, func(s Status) { first = cmp.Or(first, s.BootID) })
		if first != want {
			t.Errorf("first believed %q, want %q", first, want)
		}
	}
}

func TestAFloodingGuestIsThrottled(t *testing.T) {
	for name, junk := range map[string]string{
		"one endless line":    strings.Repeat("x", 4096),
		"frames of no stream": "#d12345678" + strings.Repeat("x", 4000) + "\n",
		"streams of its own":  strings.Repeat("#o12345678\n", 400),
		"statuses":            `{"seq":1,"problem":"` + strings.Repeat("x", 400) + `"}` + "\n",
	} {
		var sent atomic.Int64
		follow(t, Setup{}, func(conn net.Conn) {
			go func() { _, _ = io.Copy(io.Discard, conn) }()
			for ; ; sent.Add(int64(len(junk))) {
				if _, err := io.WriteString(conn, junk); err != nil {
					return
				}
			}
		}, func(s Status) { t.Errorf("heard %+v", s) })
		if perSecond := sent.Load() / int64(followed/time.Second); perSecond == 0 || perSecond > bytesPerSecond*9/8 {
			t.Errorf("%s: %d bytes a second were read", name, perSecond)
		}
	}
}

func TestAGuestThatKeepsChangingIsHeardAtAPaceAndLast(t *testing.T) {
	var heard []uint32
	follow(t, Setup{Booted: true}, func(conn net.Conn) {
		request, _ := Receive[Request](bufio.NewReader(conn), MaxRequest, nil, nil)
		for n := range uint32(1000) {
			_ = Send(conn, Status{Seq: request.Seq, ContainerStatus: ContainerStatus{Restarts: n}})
			time.Sleep(30 * time.Millisecond)
		}
	}, func(s Status) { heard = append(heard, s.Restarts) })
	if len(heard) > statusBurst+12 || heard[len(heard)-1] != 999 {
		t.Errorf("heard %d", heard)
	}
}

func TestAVersion2AgentIsUnderstood(t *testing.T) {
	line := `{"version":2,"seq":7,"bootId":"B","command":"backing-off","restarts":2,"exitCode":3,"problem":"p","added":true}` + "\n"
	got, err := Receive[Status](bufio.NewReader(strings.NewReader(line)), maxStatus, nil, nil)
	if want := (Status{Version: 2, Seq: 7, BootID: "B", ContainerStatus: ContainerStatus{Command: BackingOff, Restarts: 2, ExitCode: 3, Problem: "p"}}); !reflect.DeepEqual(got, want) {
		t.Errorf("%+v, %v", got, err)
	}
}

func TestAWokenGuestIsOnTimeOnceItEchoesTheClock(t *testing.T) {
	const setupTakes = staleAfter - time.Millisecond
	echo := func(conn net.Conn, now time.Time) { _ = SendClock(conn, now) }
	for name, c := range map[string]struct {
		setup  Setup
		answer func(net.Conn, time.Time)
		want   time.Duration
	}{
		"a prompt echo":            {Setup{Booted: true}, echo, 0},
		"an agent that ignores it": {Setup{Booted: true}, func(net.Conn, time.Time) {}, setupTakes},
		"an echo of an earlier wake": {
			Setup{Booted: true}, func(conn net.Conn, now time.Time) { echo(conn, now.Add(-time.Millisecond)) }, setupTakes,
		},
		"a late echo": {
			Setup{Booted: true}, func(conn net.Conn, now time.Time) { time.Sleep(time.Second); echo(conn, now) }, time.Second + 2*setupTakes,
		},
		"a copy, which needs entropy too": {Setup{Booted: true, Identity: Identity{MachineID: "new"}}, echo, setupTakes},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), followed)
			defer cancel()
			began, took := time.Now(), followed
			link := Link{OnTime: func() { took = time.Since(began); cancel() }}
			link.Follow(ctx, func(context.Context) (net.Conn, error) {
				ours, theirs := net.Pipe()
				mux := NewMux(ctx, theirs, nil)
				mux.OnClock = func(now time.Time) { c.answer(theirs, now) }
				go answerSlowly(theirs, mux, setupTakes)
				return ours, nil
			}, c.setup, func(Status) {})
			if took != c.want {
				t.Errorf("%s: on time after %s, want %s", name, took, c.want)
			}
		})
	}
}

// answerSlowly acknowledges each request after a delay, and skips repeats of it.
func answerSlowly(conn net.Conn, mux *Mux, delay time.Duration) {
	var last uint64
	for lines := bufio.NewReader(conn); ; {
		request, err := Receive[Request](lines, MaxRequest, mux, nil)
		if err != nil {
			return
		} else if request.Seq != last {
			last = request.Seq
			time.AfterFunc(delay, func() { _ = Send(conn, Status{Seq: request.Seq}) })
		}
	}
}
