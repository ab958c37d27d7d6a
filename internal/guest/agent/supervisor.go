package agent

import (
	"cmp"
	"errors"
	"log"
	"log/slog"
	"os"
	ossignal "os/signal"
	"runtime/debug"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/guest"
)

const (
	// cannotStart is the exit code that container runtimes report for this.
	cannotStart = 128
	// A run this long resets the delay between restarts, as on a kubelet.
	healthyRun = 10 * time.Minute
)

// restartDelay follows a first restart that is at once.
var restartDelay = backoff.Policy{First: 10 * time.Second, Max: 5 * time.Minute}

var (
	errNotRunning  = errors.New("the command is not running")
	errNotSupplied = errors.New("the guest does not have its pod's environment yet")
)

// supervisor runs the command under its restart policy, with or without a node.
type supervisor struct {
	*agent
	journal *journal
	files   *files

	// final is closed by the last Stop.
	final chan struct{}

	// runs keeps supplies and stops from crossing a start.
	runs  sync.Mutex
	whole guest.Supplies
	// supplied announces that whole has changed.
	supplied chan struct{}
	current  *run
}

func newSupervisor(a *agent) *supervisor {
	return &supervisor{
		agent: a, files: newFiles(), supplied: make(chan struct{}, 1), final: make(chan struct{}),
		journal: &journal{moved: make(chan struct{}), unheard: func() { signal(a.changed) }},
	}
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func (s *supervisor) supply(supplies guest.Supplies) error {
	<-s.files.opened
	s.runs.Lock()
	defer s.runs.Unlock()
	if supplies.Workload != nil {
		s.whole = supplies
		signal(s.supplied)
	}
	if err := s.files.refresh(supplies); err != nil {
		return err
	}
	s.update(func(status *guest.Status) {
		// What is left out of these is still that of the last whole ones.
		if supplies.Workload == nil {
			supplies.Stamp.Pod, supplies.Stamp.Expires = status.Supplied.Pod, cmp.Or(supplies.Stamp.Expires, status.Supplied.Expires)
		}
		status.Supplied = supplies.Stamp
	})
	return nil
}

func (s *supervisor) stop(stop guest.Stop) {
	s.runs.Lock()
	defer s.runs.Unlock()
	if stop.Final && !closed(s.final) {
		close(s.final)
	}
	if s.current != nil && (stop.Final || s.current.number == stop.Run) {
		// If the pod's own hook has not arrived, none is run.
		own, _ := s.ownWorkload()
		s.current.terminate(own, stop.Grace)
	}
}

// hasOwnSupplies reports whether whole is for the pod that the guest now runs for. It needs the lock runs.
func (s *supervisor) hasOwnSupplies() bool {
	return s.whole.Workload != nil && s.runsFor(s.whole.Stamp.Pod)
}

// ownWorkload says how to start a program beside the current run. In a fork, a clone or a replacement
// pod, that run began for another pod, of which the program gets nothing. It needs the lock runs.
func (s *supervisor) ownWorkload() (guest.Workload, error) {
	if s.runsFor(s.current.pod) {
		return s.current.workload, nil
	} else if !s.hasOwnSupplies() {
		return guest.Workload{}, errNotSupplied
	}
	own := *s.whole.Workload
	// The pod's working directory is made only when its own command starts.
	if _, err := os.Stat(own.Dir); err != nil {
		own.Dir = ""
	}
	return own, nil
}

func (s *supervisor) sessionWorkload() (guest.Workload, error) {
	s.runs.Lock()
	defer s.runs.Unlock()
	if s.current == nil || !s.current.running() {
		return guest.Workload{}, errNotRunning
	}
	return s.ownWorkload()
}

func (s *supervisor) running() *run {
	s.runs.Lock()
	defer s.runs.Unlock()
	if s.current == nil || !s.current.running() {
		return nil
	}
	return s.current
}

func (s *supervisor) attach(stream *guest.Stream, call guest.Attach) (session, error) {
	if current := s.running(); current != nil {
		return current.attach(stream, call), nil
	}
	return nil, errNotRunning
}

// standIn passes on to the command what programs address to a container's process 1:
// signals, which would otherwise end the agent and the VM, and output.
func (s *supervisor) standIn() error {
	signals := make(chan os.Signal, 16)
	ossignal.Notify(signals, unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGABRT, unix.SIGTERM, unix.SIGUSR1, unix.SIGUSR2, unix.SIGWINCH)
	go func() {
		for received := range signals {
			if current := s.running(); current != nil {
				current.signal(received.(unix.Signal))
			}
		}
	}()

	console, err := unix.FcntlInt(os.Stderr.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	own := os.NewFile(uintptr(console), "console")
	log.SetOutput(own)
	from, to, err := os.Pipe()
	if err != nil {
		return err
	}
	defer to.Close()
	go func() {
		for output, buf := (&lines{journal: s.journal}), make([]byte, guest.MaxChunk); ; {
			n, err := from.Read(buf)
			if err != nil {
				return
			}
			s.mu.Lock()
			output.run = s.status.Restarts
			s.mu.Unlock()
			_, _ = output.Write(buf[:n])
		}
	}()
	return errors.Join(debug.SetCrashOutput(own, debug.CrashOptions{}), unix.Dup2(int(to.Fd()), 1), unix.Dup2(int(to.Fd()), 2))
}

// supervise returns when no run follows.
func (s *supervisor) supervise(online <-chan struct{}) {
	defer s.update(func(status *guest.Status) { status.Command = guest.Exited })
	select {
	case <-online:
	case <-s.final:
	}
	for number, failures := uint32(0), 0; ; number, failures = number+1, failures+1 {
		began := time.Now()
		if again := s.runOnce(number); !again {
			return
		}
		if time.Since(began) > healthyRun {
			failures = 0
		}
		if failures > 0 {
			select {
			case <-time.After(restartDelay.Delay(failures - 1)):
			case <-s.final:
			}
		}
	}
}

func (s *supervisor) runOnce(number uint32) (again bool) {
	s.runs.Lock()
	for !s.hasOwnSupplies() && !closed(s.final) {
		s.runs.Unlock()
		select {
		case <-s.supplied:
		case <-s.final:
		}
		s.runs.Lock()
	}
	if closed(s.final) {
		s.runs.Unlock()
		return false
	}
	workload, exit := *s.whole.Workload, guest.Exit{Started: time.Now()}
	s.update(func(status *guest.Status) {
		status.Command, status.Problem, status.Restarts, status.Started = guest.Starting, "", number, exit.Started
	})
	var r *run
	err := s.files.prepare(workload, s.whole.Mounts)
	if err == nil {
		r, err = startRun(s.children, s.journal, number, s.whole.Stamp.Pod, workload)
	}
	s.current = r
	s.runs.Unlock()

	code, stopped := uint8(cannotStart), false
	if err == nil {
		err = r.await(func() { s.update(func(status *guest.Status) { status.Command = guest.Running }) })
		code, stopped, exit.OutOfMemory, exit.Message = r.code, r.stopping.Load(), r.outOfMemory(), r.lastWords()
	}
	problem := ""
	if err != nil {
		slog.Error("cannot start the command", "error", err)
		problem = summary(err)
	}
	exit.Ended, exit.Message = time.Now(), cmp.Or(exit.Message, problem)
	// One that failed its probe has failed, however well it ends.
	again = !closed(s.final) && (workload.Restart.Restarts(int(code)) || stopped && workload.Restart != guest.Never)
	s.update(func(status *guest.Status) {
		if status.Command, status.ExitCode, status.Problem, status.Last = guest.Exited, code, problem, exit; again {
			status.Command = guest.BackingOff
		}
	})
	return again
}
