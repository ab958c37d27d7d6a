package agent

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/guest"
)

const (
	// settleTime is how long the command must live to count as running, so that one which fails at
	// once never makes the pod Ready.
	settleTime = time.Second
	// afterHook is the extra time that a command gets when its preStop hook has used up the grace
	// period.
	afterHook = 2 * time.Second
	// maxLogMessage limits the output that is used as a termination message when the command wrote
	// none.
	maxLogMessage = 2048
)

// run is one start of the command.
type run struct {
	*program
	children *children
	journal  *journal
	number   uint32
	// pod is the UID of the pod that this run was started for.
	pod      string
	workload guest.Workload
	// kills is the kernel's count of OOM kills when the run started.
	kills    string
	stopping atomic.Bool
	// drained is closed when all output has been passed on.
	drained chan struct{}

	mu       sync.Mutex
	attached map[*guest.Stream]struct{}
}

func startRun(c *children, j *journal, number uint32, pod string, w guest.Workload) (*run, error) {
	r := &run{children: c, journal: j, number: number, pod: pod, workload: w, kills: memoryKills(), drained: make(chan struct{}), attached: map[*guest.Stream]struct{}{}}
	var err error
	r.program, err = c.start(w, guest.TerminalSize{})
	if err != nil {
		return nil, err
	}
	var pumps sync.WaitGroup
	for kind, output := range r.outputs {
		pumps.Go(func() {
			log := &lines{journal: j, run: number}
			r.pump(output, io.MultiWriter(log, attachWriter{r, kind}))
			log.flush()
		})
	}
	go func() {
		pumps.Wait()
		close(r.drained)
	}()
	return r, nil
}

// await runs the postStart hook and waits for the command to exit. It calls settled once the command
// counts as running. It returns an error if it killed the command because the hook failed.
func (r *run) await(settled func()) error {
	settle := time.After(settleTime)
	err := r.hook(r.workload.PostStart, r.workload)
	if err != nil && r.running() {
		err = r.hookFailed("postStart", err)
		r.signal(unix.SIGKILL)
	} else {
		err = nil
		select {
		case <-settle:
			settled()
		case <-r.exited:
		}
	}
	<-r.exited
	// As in a container, all other processes end with the command. The agent is process 1, which this
	// signal spares.
	_ = unix.Kill(-1, unix.SIGKILL)
	<-r.drained
	r.hangUp()
	unix.Sync()
	return err
}

// terminate runs the preStop hook of own, sends the stop signal, and kills the command after the grace
// period. A repeated call only adds a deadline, and the earliest deadline applies.
func (r *run) terminate(own guest.Workload, grace time.Duration) {
	first := !r.stopping.Swap(true)
	go func() {
		deadline := time.After(grace)
		if first {
			hooked := make(chan error, 1)
			go func() { hooked <- r.hook(own.PreStop, own) }()
			select {
			case err := <-hooked:
				if err != nil && r.running() {
					_ = r.hookFailed("preStop", err)
				}
			case <-deadline:
				deadline = time.After(afterHook)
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

func (r *run) hookFailed(name string, err error) error {
	err = fmt.Errorf("the %s hook failed: %w", name, err)
	r.journal.add(r.number, []byte("torpor: "+summary(err)+"\n"))
	return err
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

// hook runs a lifecycle hook. It stops waiting for the hook when the command exits.
func (r *run) hook(h *guest.Hook, as guest.Workload) error {
	if h == nil {
		return nil
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() {
		<-r.exited
		cancel()
	}()
	switch {
	case len(h.Args) > 0:
		as.Args, as.Stdin, as.TTY = h.Args, false, false
		p, err := r.children.start(as, guest.TerminalSize{})
		if err != nil {
			return err
		}
		var said guest.Excerpt
		var pumps sync.WaitGroup
		for _, output := range p.outputs {
			pumps.Go(func() { p.pump(output, &said) })
		}
		select {
		case <-p.exited:
			if p.code != 0 {
				pumps.Wait()
				return said.Failure(p.code)
			}
		case <-ctx.Done():
		}
	case h.Address != "":
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", h.Address)
		if err != nil {
			return err
		}
		context.AfterFunc(ctx, func() { _ = conn.Close() })
		_, err = io.WriteString(conn, h.Request)
		// As on a kubelet, any response counts as success.
		_, unanswered := conn.Read(make([]byte, 4096))
		return errors.Join(err, unanswered)
	default:
		select {
		case <-time.After(h.Sleep):
		case <-ctx.Done():
		}
	}
	return nil
}

func (r *run) attach(s *guest.Stream, call guest.Attach) session {
	return func() uint8 {
		r.mu.Lock()
		r.attached[s] = struct{}{}
		r.mu.Unlock()
		stdin := call.Stdin && r.workload.Stdin
		leave := func() {
			if stdin && r.workload.StdinOnce {
				r.endInput()
			}
		}
		go func() {
			feed(s, r.program, stdin, leave)
			// Act only if the client itself left. A hibernation also ends the stream, and must not end
			// the command.
			if s.Left() && stdin && r.workload.StdinOnce {
				r.endInput()
				if r.tty {
					r.signalGroup(unix.SIGHUP)
				}
			}
		}()
		select {
		case <-r.drained:
		case <-s.Context().Done():
		}
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.attached, s)
		return 0
	}
}

// attachWriter copies one output to all attached clients, and disconnects any that stop reading.
type attachWriter struct {
	*run
	kind guest.Kind
}

func (s attachWriter) Write(p []byte) (int, error) {
	s.mu.Lock()
	attached := slices.Collect(maps.Keys(s.attached))
	s.mu.Unlock()
	for _, client := range attached {
		stalled := time.AfterFunc(guest.Patience, client.Close)
		_ = client.Send(s.kind, p)
		stalled.Stop()
	}
	return len(p), nil
}

func memoryKills() string {
	counts, _ := os.ReadFile("/proc/vmstat")
	_, rest, _ := bytes.Cut(counts, []byte("\noom_kill "))
	count, _, _ := bytes.Cut(rest, []byte("\n"))
	return string(count)
}

func (r *run) outOfMemory() bool {
	return r.code == 128+uint8(unix.SIGKILL) && memoryKills() != r.kills
}

func (r *run) terminationMessage() string {
	var words []byte
	if f, err := os.OpenFile(messageFile, os.O_RDONLY|unix.O_NONBLOCK, 0); err == nil {
		words, _ = io.ReadAll(io.LimitReader(f, guest.MaxMessage))
		_ = f.Close()
	}
	if len(words) == 0 && r.code != 0 && r.workload.MessageFromLog {
		words = r.journal.tail(r.number, maxLogMessage)
	}
	return string(words)
}
