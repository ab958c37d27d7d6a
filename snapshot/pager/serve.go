package pager

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"os/signal"
	"runtime/debug"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/host/fuse"
	"github.com/torpor/torpor/snapshot"
)

const (
	// programName is the argv[0] of both processes.
	programName = "vm-pager"
	// They inherit these descriptors.
	deviceFD, journalFD, lockFD, jobFD = 3, 4, 5, 6
	// headStart is for how long a guest that has not been seen to wake has the pager to itself.
	headStart = 2 * time.Second
)

var respawn = backoff.Policy{First: 10 * time.Millisecond, Max: time.Second}

type inherited struct {
	fuse.Connection
	lock, job *os.File
}

func command(in inherited, log *os.File) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe") //nolint:noctx // The pager lives as long as the hypervisor.
	cmd.Args, cmd.Stderr, cmd.SysProcAttr = []string{programName}, log, &syscall.SysProcAttr{}
	cmd.ExtraFiles = []*os.File{in.Device, in.Journal, in.lock, in.job}
	return cmd
}

// init runs the pager in place of main, so every program that can pull lazily can also act as the pager.
func init() {
	if len(os.Args) != 1 || os.Args[0] != programName {
		return
	}
	signal.Ignore(unix.SIGHUP, unix.SIGINT, unix.SIGTERM)
	for fd := deviceFD; fd <= jobFD; fd++ {
		// A credential helper must not keep these.
		unix.CloseOnExec(fd)
	}
	file := func(fd uintptr) *os.File { return os.NewFile(fd, fmt.Sprint("descriptor ", fd)) }
	err := run(inherited{fuse.Connection{Device: file(deviceFD), Journal: file(journalFD)}, file(lockFD), file(jobFD)})
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", programName, err)
	}
	// The end of the group's other process ends the connection.
	_ = unix.Kill(0, unix.SIGKILL)
	os.Exit(1)
}

func rename(name string) { _ = os.WriteFile("/proc/self/comm", []byte(name), 0) } // Otherwise ps lists it as "exe".

// run stands by until no other process serves, and then serves until the mount is gone. Its working directory is the snapshot's.
func run(in inherited) error {
	rename("standby")
	err := error(unix.EINTR)
	for errors.Is(err, unix.EINTR) {
		err = unix.FcntlFlock(in.lock.Fd(), unix.F_SETLKW, &unix.Flock_t{Type: unix.F_WRLCK, Start: servingByte, Len: 1})
	}
	if err != nil {
		return err
	}
	rename("pager")
	standingBy := keepStandby(in)

	j, err := readJob(in.job)
	if err != nil {
		return err
	}
	s := &store{}
	for _, name := range j.Files.Names() {
		backing, err := os.OpenFile(name, os.O_RDWR, 0)
		if err != nil {
			return err
		}
		s.files = append(s.files, fuse.File{Name: name, Backing: backing, Cached: name == j.Files.Mapped})
	}
	// The daemon may have renewed the credentials before each login.
	s.filler, err = snapshot.OpenFiller(context.Background(), ".", func() (*snapshot.Remote, error) {
		j, err := readJob(in.job)
		if err != nil {
			return nil, err
		}
		return j.Access.Open()
	})
	if err == nil {
		go fill(s.filler, standingBy)
	} else if !errors.Is(err, snapshot.ErrWhole) {
		return err
	}
	return fuse.Serve(in.Connection, s.files, s)
}

func readJob(told *os.File) (j job, err error) {
	// The daemon may be in the middle of a Renew.
	for attempt := range 3 {
		err = json.NewDecoder(io.NewSectionReader(told, 0, math.MaxInt64)).Decode(&j)
		if err == nil {
			break
		}
		time.Sleep(respawn.Delay(attempt))
	}
	return j, err
}

// keepStandby starts another process whenever there is none. The channel is closed once there has been one.
func keepStandby(in inherited) <-chan struct{} {
	started := make(chan struct{})
	note := sync.OnceFunc(func() { close(started) })
	go func() {
		for n := 0; ; n++ {
			if cmd := command(in, os.Stderr); cmd.Start() == nil {
				note()
				_ = cmd.Wait() // It ends only if it is killed.
			}
			time.Sleep(respawn.Delay(n))
		}
	}()
	return started
}

// fill fetches the rest of the snapshot.
func fill(filler *snapshot.Filler, standingBy <-chan struct{}) {
	begin := make(chan struct{})
	go func() {
		defer close(begin)
		for until := time.Now().Add(headStart); time.Now().Before(until); time.Sleep(10 * time.Millisecond) {
			if _, err := os.Stat(hurryFile); err == nil {
				return
			}
		}
	}()
	if err := filler.Run(context.Background(), begin); err != nil {
		// The filler must be opened again, which the process that stands by does.
		fmt.Fprintf(os.Stderr, "%s: %v\n", programName, err)
		<-standingBy
		os.Exit(1)
	}
	debug.FreeOSMemory()
}

// store implements fuse.Store.
type store struct {
	files []fuse.File
	// filler is nil if the files lacked nothing when this process began to serve.
	filler *snapshot.Filler
}

// position returns the filler's number for a file, or -1 if that has all of its pages.
func (s *store) position(file int) int {
	if s.filler == nil {
		return -1
	}
	return s.filler.File(s.files[file].Name)
}

func (s *store) Need(file int, offset, length int64) error {
	if n := s.position(file); n >= 0 {
		return s.filler.Need(context.Background(), n, offset, length)
	}
	return nil
}

func (s *store) Replace(file int, offset, length int64, write func() error) error {
	if n := s.position(file); n >= 0 {
		return s.filler.Replace(context.Background(), n, offset, length, write)
	}
	return write()
}

func (s *store) Sync(file int) error {
	if err := unix.Fdatasync(int(s.files[file].Backing.Fd())); err != nil || s.filler == nil {
		return err
	}
	return s.filler.Sync()
}
