package agent

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/guest"
)

func TestOutputWaitsOnceForANodeThatIsAway(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		announced := 0
		j := &journal{moved: make(chan struct{}), onUnread: func() { announced++ }}
		log, began := &lines{journal: j, run: 3}, time.Now()
		for range 100_000 {
			_, _ = log.Write([]byte("a line that is "))
			_, _ = log.Write([]byte("written in two parts\n"))
		}
		_, _ = log.Write([]byte(strings.Repeat("x", 2*guest.MaxChunk+1)))
		log.flush()
		if time.Since(began) != stallLimit || announced != 1 || j.cost > journalSize+chunkCost || j.length() != 36*100_000+2*guest.MaxChunk+1 {
			t.Errorf("after %s and %d announcements it keeps %d of %d bytes", time.Since(began), announced, j.cost, j.length())
		}
		if first := string(j.chunks[0].Data); first != "a line that is written in two parts\n" || string(j.tail(3, 2)) != "xx" || j.tail(4, 2) != nil {
			t.Errorf("the oldest is %q", first)
		}
	})
}

func TestAStopSignalIsReadAsByDocker(t *testing.T) {
	for text, want := range map[string]unix.Signal{
		"": unix.SIGTERM, "SIGQUIT": unix.SIGQUIT, "usr1": unix.SIGUSR1, "9": unix.SIGKILL, "SIGRTMIN+3": 37, "RTMAX-1": 63, "RTMIN": 34, "99": unix.SIGTERM, "SIGNONE": unix.SIGTERM,
	} {
		if got := stopSignal(text); got != want {
			t.Errorf("%q is %d, want %d", text, got, want)
		}
	}
}
