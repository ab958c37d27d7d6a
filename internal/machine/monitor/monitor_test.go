package monitor

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"math"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/netwatch"
	"github.com/torpor/torpor/test/testenv"
)

func TestAGuestsWordsCannotBreakItsRecordOrItsPod(t *testing.T) {
	far := time.Date(99999, 1, 1, 0, 0, 0, 0, time.UTC)
	var s Status
	wild := guest.ContainerStatus{
		Restarts: math.MaxUint32, Started: far,
		Last: guest.Exit{Started: time.Date(2000, 1, 3, 0, 0, 0, 0, time.FixedZone("", 24*3600)), Ended: far, Message: strings.Repeat("é", 1<<20)},
	}
	said := guest.Status{ContainerStatus: wild}
	for n := range 1000 {
		wild.Name = []string{"../escape", "", fmt.Sprint("fine-", n)}[n%3]
		said.Others = append(said.Others, wild)
	}
	s.takeAgentStatus(said, spec.Pod{})
	if _, err := json.Marshal(s.Agent); err != nil || len(s.Agent.Others) != guest.MaxContainers+guest.MaxEphemeral {
		t.Errorf("%v, with %d other containers", err, len(s.Agent.Others))
	}
	messages := 0
	for n, c := range s.Agent.Containers() {
		messages += len(c.Last.Message)
		if int32(c.Restarts) < 0 || len(c.Last.Message) > guest.MaxMessage || messages > guest.MaxMessages || n > 0 && !strings.HasPrefix(c.Name, "fine-") {
			t.Errorf("%q has %d restarts, and brings the messages to %d bytes", c.Name, c.Restarts, messages)
		}
	}
}

func TestFactsFollowTheGuestsStatus(t *testing.T) {
	address, now := netip.MustParseAddr("10.0.0.7"), time.Now()
	in := spec.Intent{Pod: spec.Pod{UID: "a"}}
	for name, c := range map[string]struct {
		change                 func(*Status)
		confirmed, staleConfig bool
	}{
		"all is well":                   {func(*Status) {}, true, false},
		"it answers for a new address":  {func(s *Status) { s.Address.Address = address.Next() }, false, false},
		"it has another pod's volumes":  {func(s *Status) { s.Agent.Supplied.Pod = "b" }, true, true},
		"its token expired while saved": {func(s *Status) { s.Agent.Supplied.Expires = now.Add(-time.Hour) }, true, true},
		"its token expired in a sleep":  {func(s *Status) { s.Agent.Supplied.Expires, s.wokeFromSleep = now.Add(-time.Hour), true }, true, false},
	} {
		s := Status{
			Since: now, WatchedAddress: address, Address: netwatch.Evidence{Address: address, Confirmed: true},
			Agent: guest.Status{ContainerStatus: guest.ContainerStatus{Command: guest.Running}, Supplied: guest.Stamp{Pod: "a"}},
		}
		c.change(&s)
		if f := s.Facts(state.Record{}, in, false); f.Address.Confirmed != c.confirmed || f.StaleConfig != c.staleConfig {
			t.Errorf("%s: %+v", name, f)
		}
	}
}

func TestATaskRunsOnceForEachKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := &Monitor{tasks: map[taskName]task{}}
		m.ctx, m.cancel = context.WithCancel(t.Context())
		var history []string
		for _, key := range []string{"a", "a", "b", "", "", "b"} {
			m.ensure(taskName{kind: probeTask}, key, func(ctx context.Context) {
				history = append(history, "+"+key)
				<-ctx.Done()
				history = append(history, "-"+key)
			})
			synctest.Wait()
		}
		m.Stop()
		if want := []string{"+a", "-a", "+b", "-b", "+b", "-b"}; !slices.Equal(history, want) {
			t.Errorf("%q, want %q", history, want)
		}
	})
}

func TestAConsoleTakesBoundedSpaceAndLosesNoPlace(t *testing.T) {
	path := filepath.Join(t.TempDir(), "console.log")
	testenv.Must(t, os.WriteFile(path, append(bytes.Repeat([]byte("x"), 3*keptConsole), "end"...), 0o600))
	TrimConsole(path)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	var read []byte
	var end int64
	testenv.Must(t, tailConsole(ctx, path, 0, consolePoll, func(offset int64, text []byte) error {
		read, end = append(read, text...), offset+int64(len(text))
		return nil
	}))
	if taken := sparse.Allocated(testenv.Value(os.Stat(path))(t)); taken > keptConsole+1<<16 || end != 3*keptConsole+3 || string(bytes.TrimLeft(read, "x")) != "end" {
		t.Errorf("it takes %d bytes, and %d were read up to %d", taken, len(read), end)
	}
}

func TestATimeFromAClockThatIsALittleAheadReadsTheSameAfterAWake(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		claim := time.Now().Add(300 * time.Millisecond)
		first := believeTime(claim, time.Time{}, time.Time{})
		time.Sleep(time.Minute)
		if later := believeTime(claim, time.Time{}, time.Time{}); !later.Equal(first) {
			t.Errorf("%s has become %s", first, later)
		}
	})
}
