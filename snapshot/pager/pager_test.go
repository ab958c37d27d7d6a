package pager

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/testenv"
)

func TestMain(m *testing.M) { os.Exit(testenv.Main(m.Run)) }

const diskBytes = 8 << 20

// served is a disk behind a pager, and what it should hold.
type served struct {
	*testing.T
	server *testenv.Registry
	remote *snapshot.Remote
	dir    string
	disk   *os.File
	want   []byte
}

// serve starts a pager whose registry is down.
func serve(t *testing.T) *served {
	t.Parallel()
	s := &served{T: t, server: testenv.NewRegistry(t), dir: filepath.Join(t.TempDir(), "pulled"), want: make([]byte, diskBytes)}
	if err := Check(); err != nil {
		testenv.Without(t, testenv.Root, fmt.Sprint("missing: ", err))
	}
	keys := func(context.Context) (string, error) { return strings.Repeat("ab", 32), nil }
	s.remote = testenv.Value(snapshot.OpenRemote(s.server.Address+"/vms", snapshot.Options{Keys: keys}))(t)
	_, _ = rand.NewChaCha8([32]byte{}).Read(s.want)
	from := t.TempDir()
	testenv.Must(t, os.WriteFile(filepath.Join(from, "disk"), s.want, 0o600))
	testenv.Value(snapshot.Commit(from, "me", []byte("{}"), []string{"disk"}))(t)
	stored := testenv.Value(s.remote.Push(t.Context(), "desk", from, snapshot.Lineage{Writer: "me"}))(t)
	testenv.Must(t, s.remote.PullLazily(t.Context(), "desk", stored, s.dir, snapshot.Lazy{Pin: "waking", Paged: []string{"disk"}}))

	s.server.Break(testenv.Status(http.StatusServiceUnavailable))
	view := testenv.Value(Open(t.Context(), s.dir, Files{Others: []string{"disk"}}, s.remote))(t)
	defer view.Close()
	s.disk = testenv.Value(os.OpenFile(view.Path("disk"), os.O_RDWR, 0))(t)
	var system syscall.Statfs_t
	if err := syscall.Fstatfs(int(s.disk.Fd()), &system); err != nil || system.Bsize != 4096 {
		t.Errorf("the mount has blocks of %d bytes: %v", system.Bsize, err)
	}
	t.Cleanup(func() { testenv.Must(t, AwaitEnd(context.Background(), s.dir)) })
	return s
}

func (s *served) await(what string, holds func() bool) {
	s.Helper()
	testenv.Eventually(s, func() error {
		if !holds() {
			return errors.New("it is not so that " + what)
		}
		return nil
	})
}

// kill kills the serving process once it has a standby, and waits until that has taken over.
func (s *served) kill() {
	var pid int
	s.await("a process stands by", func() bool {
		pid = PID(s.dir)
		lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", pid))
		for _, list := range lists {
			children, _ := os.ReadFile(list)
			if name, _ := os.ReadFile("/proc/" + strings.TrimSpace(string(children)) + "/comm"); string(name) == "standby\n" {
				return true
			}
		}
		return false
	})
	testenv.Must(s, syscall.Kill(pid, syscall.SIGKILL))
	s.await("another process serves", func() bool { return PID(s.dir) != pid && PID(s.dir) != 0 })
}

func (s *served) read(offset, length int) error {
	got := make([]byte, length)
	if _, err := s.disk.ReadAt(got, int64(offset)); err != nil || !bytes.Equal(got, s.want[offset:][:length]) {
		return errors.Join(fmt.Errorf("the %d bytes at %d are wrong", length, offset), err)
	}
	return nil
}

// waiting returns once a read waits for the registry.
func (s *served) waiting() <-chan error {
	read := make(chan error, 1)
	go func() { read <- s.read(1<<20+5, 9000) }()
	s.await("a read waits", func() bool { return !snapshot.StatusOfPull(s.dir).WaitingSince.IsZero() })
	return read
}

func TestAReadOutlastsAnOutageAndThePagerThatTookIt(t *testing.T) {
	s := serve(t)
	read := s.waiting()
	s.kill()
	s.kill()
	s.server.Break(nil)
	testenv.Must(t, <-read)
}

func TestKillsLoseNoWrite(t *testing.T) {
	s := serve(t)
	s.server.Break(nil)
	ctx, stop := context.WithCancel(t.Context())
	used := make(chan error, 1)
	go func() {
		noise := rand.NewChaCha8([32]byte{1})
		random, err := rand.New(noise), error(nil)
		for ctx.Err() == nil && err == nil {
			offset, length := random.IntN(diskBytes-1<<19), 1+random.IntN(1<<19)
			_, _ = noise.Read(s.want[offset:][:length/2])
			_, err = s.disk.WriteAt(s.want[offset:][:length/2], int64(offset))
			err = errors.Join(err, s.read(offset, length))
		}
		used <- errors.Join(err, s.disk.Sync())
	}()
	for range 8 {
		s.kill()
	}
	Hurry(s.dir)
	s.await("the copy is whole", func() bool { return !snapshot.IsPartial(s.dir) })
	s.kill()
	stop()
	testenv.Must(t, errors.Join(<-used, s.disk.Close()))

	s.await("the pager ends with its last file", func() bool { return StateOf(s.dir) == Ended })
	if !bytes.Equal(testenv.Value(os.ReadFile(filepath.Join(s.dir, "disk")))(t), s.want) {
		t.Error("the disk differs")
	}
	if view := testenv.Value(Open(t.Context(), s.dir, Files{}, nil))(t); view.Paged() || StateOf(s.dir) != None {
		t.Error("whole files get a pager")
	}
}

func TestTheEndOfThePagerFreesWhoeverWaits(t *testing.T) {
	s := serve(t)
	read := s.waiting()
	testenv.Must(t, AwaitEnd(t.Context(), s.dir))
	testenv.Refused(t, <-read, "connection")
	s.server.Break(nil)
	testenv.Must(t, s.remote.Complete(t.Context(), s.dir))
	if !bytes.Equal(testenv.Value(os.ReadFile(filepath.Join(s.dir, "disk")))(t), s.want) {
		t.Error("the disk differs")
	}
}
