package diskguard_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/host/process"
	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm/vmproc/diskguard"
)

const (
	writerVariable = "TORPOR_TEST_WRITER"
	offset         = 4096
)

func TestMain(m *testing.M) {
	if path := os.Getenv(writerVariable); path != "" {
		fmt.Print("result: ", write(path))
		return
	}
	os.Exit(testenv.Main(m.Run))
}

// segments returns write segments that are empty, that fill the guard's buffer exactly, and that
// exceed it.
func segments() (all [][]byte) {
	random := rand.NewChaCha8([32]byte{})
	for _, size := range []int{256 << 10, 0, 512, 1<<20 + 7, 4096, 4096, 300 << 10, 0} {
		segment := make([]byte, size)
		_, _ = random.Read(segment)
		all = append(all, segment)
	}
	return all
}

// write makes the calls that Cloud Hypervisor makes on a disk.
func write(path string) error {
	if _, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, 1, 0, 0); errno != unix.ENOSYS {
		return fmt.Errorf("io_uring is within reach: %w", errno)
	}
	readOnly, err := os.Open(os.DevNull)
	if err != nil {
		return err
	}
	if _, err := unix.Pwritev(int(readOnly.Fd()), segments(), 0); !errors.Is(err, unix.EBADF) {
		return fmt.Errorf("another error is not passed on: %w", err)
	}
	disk, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	want := len(bytes.Join(segments(), nil))
	if n, err := unix.Pwritev(int(disk.Fd()), segments(), offset); err != nil || n != want {
		return fmt.Errorf("wrote %d of %d bytes: %w", n, want, err)
	}
	return unix.Fallocate(int(disk.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, 4096)
}

// writer is a guarded process whose write has run out of room half way.
type writer struct {
	*process.Process
	guard               *diskguard.Guard
	disk, ballast, said string
}

func startWriter(t *testing.T) writer {
	small, dir := testenv.SmallDisk(t, 4<<20), t.TempDir()
	w := writer{disk: filepath.Join(small, "disk"), ballast: filepath.Join(small, "ballast"), said: filepath.Join(dir, "said")}
	testenv.Must(t, errors.Join(os.WriteFile(w.disk, nil, 0o600), sparse.Reserve(w.ballast, 4<<20-600<<10)))
	said := testenv.Value(os.Create(w.said))(t)
	defer said.Close()

	cmd := exec.CommandContext(t.Context(), "/proc/self/exe")
	cmd.Env, cmd.Stdout, cmd.Stderr = []string{writerVariable + "=" + w.disk}, said, said
	w.Process = testenv.Value(diskguard.StartFiltered(dir, cmd, diskguard.Options{Wait: true, Tracked: []string{"", w.disk}}))(t)
	w.guard = testenv.Value(diskguard.Open(w.Process))(t)
	t.Cleanup(w.guard.Close)
	testenv.Must(t, w.guard.Ensure(t.Context(), "", os.Stderr))
	testenv.Eventually(t, func() error {
		if said, _ := os.ReadFile(w.said); len(said) > 0 {
			t.Fatalf("the write did not wait: %s", said)
		} else if !w.guard.Waiting() {
			return errors.New("no write waits")
		}
		return nil
	})
	return w
}

func (w writer) wantWhole(t *testing.T) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	testenv.Must(t, w.guard.AwaitExit(ctx))
	<-w.Done()
	if said := string(testenv.Value(os.ReadFile(w.said))(t)); said != "result: <nil>" {
		t.Fatal(said)
	}
	want := append(make([]byte, offset+4096), bytes.Join(segments(), nil)[4096:]...)
	if !bytes.Equal(testenv.Value(os.ReadFile(w.disk))(t), want) {
		t.Error("the disk does not hold what was written")
	}
	if written, known := w.guard.Written(1); !known || !slices.Equal(written, sparse.Set{{End: (int64(len(want)) + 64<<10 - 1) &^ (64<<10 - 1)}}) {
		t.Errorf("%d bytes were written, and the guard has noted %v (%t)", len(want), written, known)
	}
	if _, known := w.guard.Written(0); known {
		t.Error("the guard knows the changes of a file that it does not track")
	}
	if w.guard.Waiting() {
		t.Error("a write is still said to wait")
	}
}

func TestAWriteWaitsForRoomAndThenCompletes(t *testing.T) {
	w := startWriter(t)
	testenv.Must(t, os.Remove(w.ballast))
	w.wantWhole(t)
}

func TestANewGuardFinishesTheWriteOfOneThatWasKilled(t *testing.T) {
	w := startWriter(t)
	testenv.Must(t, syscall.Kill(w.guard.PID(), syscall.SIGKILL))
	testenv.Must(t, w.guard.AwaitExit(t.Context()))
	testenv.Must(t, w.guard.Ensure(t.Context(), "", os.Stderr))
	testenv.Must(t, os.Remove(w.ballast))
	w.wantWhole(t)
}

func TestAHypervisorThatWaitsCanBeKilledAndTakesItsGuardAlong(t *testing.T) {
	w := startWriter(t)
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	testenv.Must(t, w.Stop(ctx, syscall.SIGKILL))
	testenv.Must(t, w.guard.AwaitExit(ctx))
}

func TestAProcessWithoutTheFilterHasNoGuard(t *testing.T) {
	plain := testenv.Value(process.Start(t.TempDir(), exec.CommandContext(t.Context(), "sleep", "600")))(t)
	if _, err := diskguard.Open(plain); !errors.Is(err, diskguard.ErrUnguarded) {
		t.Error(err)
	}
}
