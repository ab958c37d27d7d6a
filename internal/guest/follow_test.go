package guest

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// follow runs an agent against Follow for an hour of the fake clock.
func follow(t *testing.T, setup Setup, agent func(net.Conn), report func(Status)) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		Follow(ctx, func(context.Context) (net.Conn, error) {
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
			request, err := Receive[Request](lines, MaxRequest)
			if err != nil {
				return
			}
			// What a hibernation left in the stream, and then too long a line.
			_, _ = io.WriteString(conn, `{"seq":1,"bootId":"stale"}`+"\n"+`{"seq":`+strings.Repeat("1", 2*MaxStatus))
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
	for slow, want := range map[time.Duration]string{0: "1 setups, 0s off", time.Minute: "2 setups, 0s off"} {
		var first string
		follow(t, Setup{Booted: true}, func(conn net.Conn) {
			setups := map[uint64]bool{}
			for lines := bufio.NewReader(conn); ; {
				request, err := Receive[Request](lines, MaxRequest)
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
	var sent atomic.Int64
	follow(t, Setup{}, func(conn net.Conn) {
		for junk := make([]byte, 4096); ; sent.Add(4096) {
			if _, err := conn.Write(junk); err != nil {
				return
			}
		}
	}, func(s Status) { t.Errorf("heard %+v", s) })
	if perSecond := sent.Load() / 3600; perSecond == 0 || perSecond > bytesPerSecond+100 {
		t.Errorf("%d bytes a second were read", perSecond)
	}
}

func TestAVersion1AgentIsUnderstood(t *testing.T) {
	line := `{"version":1,"seq":7,"bootId":"B","command":"backing-off","restarts":2,"exitCode":3,"problem":"p","added":true}` + "\n"
	got, err := Receive[Status](bufio.NewReader(strings.NewReader(line)), MaxStatus)
	if want := (Status{1, 7, "B", BackingOff, 2, 3, "p"}); got != want {
		t.Errorf("%+v, %v", got, err)
	}
}
