package kubelet

import (
	"context"
	"io"
	"net/http"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/machine/monitor"
	"github.com/torpor/torpor/provider/internal/podconfig"
)

// sizeWait is how long exec waits for the caller's terminal size before it starts the program without one.
const sizeWait = time.Second

// enter wakes the guest of the pod that a request names, and keeps it awake until leave is called.
func (s *Server) enter(ctx context.Context, r *http.Request) (c podconfig.Container, g monitor.Guest, leave func(), err error) {
	pod, c, err := s.find(r)
	if err == nil {
		g, leave, err = s.Machines.Enter(ctx, string(pod.UID))
	}
	return c, g, leave, err
}

func (s *Server) exec(w http.ResponseWriter, r *http.Request) {
	args := r.URL.Query()[corev1.ExecCommandParam]
	if len(args) == 0 {
		http.Error(w, "the request names no command", http.StatusBadRequest)
		return
	}
	serveSession(w, r, func(ctx context.Context, session guest.Session, tty bool) (uint8, error) {
		c, g, leave, err := s.enter(ctx, r)
		if err != nil {
			return 0, err
		}
		defer leave()
		call := guest.Exec{Args: args, Stdin: session.Stdin != nil, TTY: tty}
		if tty {
			select {
			case call.Size = <-session.Sizes:
			case <-time.After(sizeWait):
			}
		}
		return g.Exec(ctx, c.InGuest, call, session)
	})
}

func (s *Server) attach(w http.ResponseWriter, r *http.Request) {
	serveSession(w, r, func(ctx context.Context, session guest.Session, _ bool) (uint8, error) {
		c, g, leave, err := s.enter(ctx, r)
		if err != nil {
			return 0, err
		}
		defer leave()
		if input := session.Stdin; input != nil && !c.Stdin {
			// Input that no one reads would stall the whole connection.
			go func() { _, _ = io.Copy(io.Discard, input) }()
			session.Stdin = nil
		}
		return 0, g.Attach(ctx, c.InGuest, session)
	})
}
