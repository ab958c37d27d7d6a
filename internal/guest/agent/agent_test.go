package agent

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/test/testenv"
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

// Like a serial port, a FIFO has ended for as long as no one is at its other end.
func TestTheAgentRestsUntilItsNodeIsBack(t *testing.T) {
	path := filepath.Join(t.TempDir(), "port")
	testenv.Must(t, unix.Mkfifo(path, 0o600))
	port := testenv.Value(os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0))(t)
	defer port.Close()
	connect := func() *os.File { return testenv.Value(os.OpenFile(path, os.O_WRONLY, 0))(t) }
	testenv.Must(t, connect().Close())

	const atMost = 20 * time.Millisecond
	if began := time.Now(); !awaitNode(port, atMost) || time.Since(began) < atMost {
		t.Error("it does not wait for a node that is away")
	}
	back := make(chan bool)
	go func() { back <- awaitNode(port, time.Hour) }()
	node := connect()
	defer node.Close()
	testenv.Value(node.WriteString("?"))(t)
	if !<-back || testenv.Value(port.Read(make([]byte, 2)))(t) != 1 {
		t.Error("it cannot read what the node has sent")
	}

	pair := testenv.Value(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK, 0))(t)
	socket := os.NewFile(uintptr(pair[0]), "vsock")
	defer socket.Close()
	testenv.Must(t, unix.Close(pair[1]))
	if awaitNode(socket, time.Hour) {
		t.Error("it goes on reading a socket that has ended")
	}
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

func TestAFileOfVariablesReadsTheSameHoweverItWasSaved(t *testing.T) {
	const clean = "# A=comment\nA=plain value\n  B='two\nC=lines'\nA=second\nEMPTY=\nLAST=1"
	for _, text := range []string{clean, "\ufeff" + clean + "\n", strings.ReplaceAll(clean, "\n", "\r\n") + "\r\n"} {
		f := &files{emptyDirs: map[string]string{"v": t.TempDir()}}
		if err := os.WriteFile(filepath.Join(f.emptyDirs["v"], "env"), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		for key, want := range map[string]string{"A": "plain value", "B": "two\nC=lines", "EMPTY": "", "LAST": "1", "C": "absent"} {
			got, found := lookUpVariable(f.readEnvFile(guest.EnvFile{Volume: "v", Path: "env"}), key)
			if found != (want != "absent") || found && got != want {
				t.Errorf("%s of %q is %q, %t", key, text, got, found)
			}
		}
	}
}
