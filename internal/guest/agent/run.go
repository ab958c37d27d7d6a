package agent

import (
	"bytes"
	"io"
	"log/slog"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/guest/container"
)

const (
	// settleTime is how long a command must live to count as running, so that one which fails at
	// once never makes the pod Ready.
	settleTime = time.Second
	// leastGrace is the time that a command gets after its stop signal, if waiting for that has used up the grace period.
	leastGrace = 2 * time.Second
	// These limit the output that is used as a termination message when the command wrote none, as on a kubelet.
	maxLogMessage, maxLogLines = 2048, 80
)

// run is one start of a container's command.
type run struct {
	*program
	children *children
	journal  *journal
	number   uint32
	// pod is the UID of the pod that this run was started for.
	pod      string
	workload guest.Workload
	cgroup   container.Cgroup
	// mounts has what is mounted at each path. The lock of the pod's files guards it.
	mounts map[string]runMount
	// limits are what the cgroup enforces. The pod's lock guards them once the run has started.
	limits guest.Resources
	// stopping is true once the run is being ended, and outdated if that is because its container has a new image.
	stopping, outdated atomic.Bool
	// drained is closed when all output has been passed on.
	drained chan struct{}

	mu       sync.Mutex
	attached map[*guest.Stream]struct{}
}

// runMount is a volume of a run, or one of the files that every container gets.
type runMount struct {
	// pod is the UID of the pod whose volume it is.
	pod string
	// holdsData means that it is no volume of files, so the command must keep it.
	holdsData bool
}

// start creates the container that spec describes, with those volumes, in a new cgroup.
func (r *run) start(spec container.Spec, volumes []guest.Mount) (err error) {
	r.workload, r.drained, r.attached = spec.Workload, make(chan struct{}), map[*guest.Stream]struct{}{}
	r.mounts = map[string]runMount{}
	for _, b := range spec.Binds {
		r.mounts[b.Path] = runMount{}
	}
	for _, m := range volumes {
		r.mounts[m.Path] = runMount{r.pod, m.Medium != guest.OfFiles}
	}
	r.cgroup, err = container.NewCgroup(spec.Workload.Resources)
	if err != nil {
		return err
	}
	spec.Cgroup, r.limits = r.cgroup, spec.Workload.Resources
	r.program, err = r.children.start(spec.Workload, guest.TerminalSize{}, func(stdio container.Stdio, fork container.Fork) error {
		return container.Start(spec, stdio, fork)
	})
	if err != nil {
		r.cgroup.Destroy()
		return err
	}
	var pumps sync.WaitGroup
	for kind, output := range r.outputs {
		pumps.Go(func() {
			log := &lines{journal: r.journal, run: r.number}
			r.pump(output, io.MultiWriter(log, attachWriter{r, kind}))
			log.flush()
		})
	}
	go func() {
		pumps.Wait()
		close(r.drained)
	}()
	return nil
}

// limit changes the limits of a run that may have ended.
func (r *run) limit(wanted guest.Resources) {
	if wanted == r.limits || !r.running() {
		return
	}
	if err := r.cgroup.Limit(wanted); err != nil {
		slog.Warn("a container keeps some of its limits", "error", err)
		return
	}
	r.limits = wanted
}

// await runs the postStart hook and waits for the command to exit. It calls hooked once the hook has
// succeeded, and settled once the command counts as running. It returns an error if it killed the command
// because the hook failed.
func (r *run) await(hooked, settled func()) (outOfMemory bool, err error) {
	settle := time.After(settleTime)
	if failed := r.hook(r.workload.PostStart, r.workload); failed != nil && r.running() {
		err = r.hookFailed("postStart", failed)
		r.signal(unix.SIGKILL)
	} else {
		hooked()
		select {
		case <-settle:
			settled()
		case <-r.exited:
		}
	}
	<-r.exited
	outOfMemory = r.code != 0 && r.cgroup.OutOfMemory()
	r.cgroup.Destroy()
	<-r.drained
	r.hangUp()
	return outOfMemory, err
}

// terminate runs the preStop hook of own, waits for the channels in after, sends the stop signal, and kills
// the command when the grace period ends. A repeated call only adds a deadline, and the earliest deadline applies.
func (r *run) terminate(own guest.Workload, grace time.Duration, after []<-chan struct{}) {
	first := !r.stopping.Swap(true)
	go func() {
		deadline := time.After(grace)
		if first {
			due := make(chan struct{})
			go func() {
				defer close(due)
				if err := r.hook(own.PreStop, own); err != nil && r.running() {
					_ = r.hookFailed("preStop", err)
				}
				for _, ended := range after {
					<-ended
				}
			}()
			select {
			case <-due:
			case <-deadline:
				deadline = time.After(leastGrace)
			}
			r.signal(stopSignal(r.workload.StopSignal))
		}
		select {
		case <-deadline:
			r.signal(unix.SIGKILL)
		case <-r.exited:
		}
	}()
}

// stopSignal parses a signal's name or number as Docker does. It returns SIGTERM for one that it does
// not know.
func stopSignal(text string) unix.Signal {
	// The C library reserves the first two real-time signals, so SIGRTMIN is 34.
	const firstRealTime, lastRealTime = 34, 64
	name := strings.TrimPrefix(strings.ToUpper(text), "SIG")
	number := int(unix.SignalNum("SIG" + name))
	for prefix, base := range map[string]int{"": 0, "RTMIN": firstRealTime, "RTMAX": lastRealTime} {
		if rest, has := strings.CutPrefix(name, prefix); has && rest == "" {
			number = base
		} else if offset, err := strconv.Atoi(rest); has && err == nil {
			number = base + offset
		}
	}
	if number < 1 || number > lastRealTime {
		return unix.SIGTERM
	}
	return unix.Signal(number)
}

// terminationMessage returns the end of what the command wrote to file, or else of its log, up to most bytes.
func (r *run) terminationMessage(file string, most int) string {
	var words []byte
	if f, err := os.Open(file); err == nil {
		_, _ = f.Seek(-guest.MaxMessage, io.SeekEnd) // That fails for a shorter file, which is then read whole.
		words, _ = io.ReadAll(io.LimitReader(f, guest.MaxMessage))
		_ = f.Close()
	}
	if len(words) == 0 && r.code != 0 && r.workload.MessageFromLog {
		words = r.journal.tail(r.number, maxLogMessage)
		for bytes.Count(words, []byte("\n")) > maxLogLines {
			_, words, _ = bytes.Cut(words, []byte("\n"))
		}
	}
	return string(words[:min(len(words), most)])
}
