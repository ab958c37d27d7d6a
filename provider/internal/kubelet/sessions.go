package kubelet

import (
	"context"
	"fmt"
	"io"
	"math"
	"net/http"
	"time"

	"github.com/virtual-kubelet/virtual-kubelet/node/api"
	utilexec "k8s.io/utils/exec"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/machine"
)

// sizeWait is how long a program with a terminal waits to start at the caller's size.
const sizeWait = time.Second

func (s *Server) enter(ctx context.Context, namespace, name, container string) (g machine.Guest, leave func(), err error) {
	pod, err := s.find(namespace, name, container)
	if err != nil {
		return g, nil, err
	}
	return s.Machines.Enter(ctx, string(pod.UID))
}

func (s *Server) exec(ctx context.Context, namespace, name, container string, args []string, streams api.AttachIO) error {
	g, leave, err := s.enter(ctx, namespace, name, container)
	if err != nil {
		return err
	}
	defer leave()
	session := sessionOf(ctx, streams)
	call := guest.Exec{Args: args, Stdin: session.Stdin != nil, TTY: streams.TTY()}
	if call.TTY {
		select {
		case call.Size = <-session.Sizes:
		case <-time.After(sizeWait):
		}
	}
	code, err := g.Exec(ctx, call, session)
	if err == nil && code != 0 {
		return utilexec.CodeExitError{Err: fmt.Errorf("exit code %d", code), Code: int(code)}
	}
	return err
}

func (s *Server) attach(ctx context.Context, namespace, name, container string, streams api.AttachIO) error {
	g, leave, err := s.enter(ctx, namespace, name, container)
	if err != nil {
		return err
	}
	defer leave()
	session := sessionOf(ctx, streams)
	if pod, err := s.find(namespace, name, container); err != nil || !pod.Spec.Containers[0].Stdin {
		session.Stdin = nil
	}
	return g.Attach(ctx, session)
}

func sessionOf(ctx context.Context, streams api.AttachIO) guest.Session {
	sizes := make(chan guest.TerminalSize)
	go func() {
		for ctx.Err() == nil {
			var size api.TermSize
			select {
			case size = <-streams.Resize():
			case <-ctx.Done():
			}
			// The library sends empty sizes without end once the caller's have stopped.
			to, skip := sizes, (<-chan time.Time)(nil)
			if size == (api.TermSize{}) {
				to, skip = nil, time.After(sizeWait/4)
			}
			select {
			case to <- guest.TerminalSize{Rows: size.Height, Columns: size.Width}:
			case <-skip:
			case <-ctx.Done():
			}
		}
	}()
	return guest.Session{Stdin: streams.Stdin(), Stdout: streams.Stdout(), Stderr: streams.Stderr(), Sizes: sizes}
}

// portForward gives the library one limit for both of its, which it swaps, and ends
// every connection with the request.
func (s *Server) portForward(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	forward := func(_ context.Context, namespace, name string, port int32, conn io.ReadWriteCloser) error {
		if port < 1 || port > math.MaxUint16 {
			return fmt.Errorf("there is no port %d", port)
		}
		g, leave, err := s.enter(ctx, namespace, name, "")
		if err != nil {
			return err
		}
		defer leave()
		return g.Forward(ctx, uint16(port), conn)
	}
	api.PodHandler(api.PodHandlerConfig{PortForward: forward, StreamIdleTimeout: idleLimit, StreamCreationTimeout: idleLimit}, false).ServeHTTP(w, r)
}
