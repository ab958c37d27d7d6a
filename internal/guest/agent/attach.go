package agent

import (
	"maps"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/guest"
)

func (r *run) attach(s *guest.Stream, call guest.Attach) session {
	return func() guest.Answer {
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
		return guest.Answer{}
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
