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

	"github.com/torpor/torpor/internal/backoff"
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

var errNotRunning = errors.New("the command is not running")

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
	// supplied is closed by whole supplies, and opened anew in a copy of the guest.
	supplied chan struct{}
	current  *run
}

func newSupervisor(a *agent) *supervisor {
	return &supervisor{
		agent: a, files: newFiles(), supplied: make(chan struct{}), final: make(chan struct{}),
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
		if s.whole = supplies; !closed(s.supplied) {
			close(s.supplied)
		}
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
		s.current.terminate(stop.Grace)
	}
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
	for supplied := s.supplied; !closed(supplied) && !closed(s.final); supplied = s.supplied {
		s.runs.Unlock()
		select {
		case <-supplied:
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
		r, err = startRun(s.children, s.journal, number, workload)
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
