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
	// healthyRun is how long the command must run for its restart back-off to be reset, as on a
	// kubelet.
	healthyRun = 10 * time.Minute
)

// restartDelay is the back-off between restarts. The first restart is immediate.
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

	// final is closed by a Stop with Final set, after which the command is not started again.
	final chan struct{}

	// runs is held while the command starts, so that a new pod config or a Stop cannot interleave with
	// that.
	runs sync.Mutex
	// config is the last pod config that was complete.
	config guest.PodConfig
	// supplied signals that config has changed.
	supplied chan struct{}
	current  *run
}

func newSupervisor(a *agent) *supervisor {
	return &supervisor{
		agent: a, files: newFiles(), supplied: make(chan struct{}, 1), final: make(chan struct{}),
		journal: &journal{moved: make(chan struct{}), onUnread: func() { signal(a.changed) }},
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

func (s *supervisor) supply(config guest.PodConfig) error {
	<-s.files.opened
	s.runs.Lock()
	defer s.runs.Unlock()
	if config.Workload != nil {
		s.config = config
		signal(s.supplied)
	}
	if err := s.files.refresh(config); err != nil {
		return err
	}
	s.update(func(status *guest.Status) {
		// An incomplete pod config keeps the pod of the last complete one, and its expiry unless it
		// brings its own.
		if config.Workload == nil {
			config.Stamp.Pod = status.Supplied.Pod
			config.Stamp.Expires = cmp.Or(config.Stamp.Expires, status.Supplied.Expires)
		}
		status.Supplied = config.Stamp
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
		// If the current pod's config has not arrived, no preStop hook is run.
		own, _ := s.ownWorkload()
		s.current.terminate(own, stop.Grace)
	}
}

// hasOwnConfig reports whether config belongs to the pod that the guest now runs for. The caller must
// hold runs.
func (s *supervisor) hasOwnConfig() bool {
	return s.config.Workload != nil && s.runsFor(s.config.Stamp.Pod)
}

// ownWorkload returns the settings for an exec or a hook. After a fork, a clone or a replacement, the
// running command was started for another pod, and that pod's environment must not be used. The caller
// must hold runs.
func (s *supervisor) ownWorkload() (guest.Workload, error) {
	if s.runsFor(s.current.pod) {
		return s.current.workload, nil
	} else if !s.hasOwnConfig() {
		return guest.Workload{}, errNotSupplied
	}
	own := *s.config.Workload
	// The pod's working directory may not exist yet, because it is created when the pod's own command
	// starts.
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

// proxyInit makes process 1 behave as it does in a container. It forwards signals to the command,
// since they would otherwise end the agent and the VM. It also adds whatever is written to process 1's
// output to the command's log.
func (s *supervisor) proxyInit() error {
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
		output := &lines{journal: s.journal}
		buf := make([]byte, guest.MaxChunk)
		for {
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

// supervise starts the command once the guest is online, and restarts it until no further run is due.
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
	for !s.hasOwnConfig() && !closed(s.final) {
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
	workload, exit := *s.config.Workload, guest.Exit{Started: time.Now()}
	s.update(func(status *guest.Status) {
		status.Command, status.Problem = guest.Starting, ""
		status.Restarts, status.Started = number, exit.Started
	})
	var r *run
	err := s.files.prepare(workload, s.config.Mounts)
	if err == nil {
		r, err = startRun(s.children, s.journal, number, s.config.Stamp.Pod, workload)
	}
	s.current = r
	s.runs.Unlock()

	code, stopped := uint8(cannotStart), false
	if err == nil {
		err = r.await(func() { s.update(func(status *guest.Status) { status.Command = guest.Running }) })
		code, stopped = r.code, r.stopping.Load()
		exit.OutOfMemory = r.outOfMemory()
		exit.Message = r.terminationMessage()
	}
	problem := ""
	if err != nil {
		slog.Error("cannot start the command", "error", err)
		problem = summary(err)
	}
	exit.Ended = time.Now()
	exit.Message = cmp.Or(exit.Message, problem)
	// A command that was stopped for failing a probe counts as failed, whatever its exit code.
	again = !closed(s.final) && (workload.Restart.Restarts(int(code)) || stopped && workload.Restart != guest.Never)
	s.update(func(status *guest.Status) {
		status.Command, status.ExitCode = guest.Exited, code
		status.Problem, status.Last = problem, exit
		if again {
			status.Command = guest.BackingOff
		}
	})
	return again
}
