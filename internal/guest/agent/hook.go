package agent

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/guest"
)

// hook runs a lifecycle hook. It stops waiting for the hook when the command exits.
func (r *run) hook(h *guest.Hook, as guest.Workload) error {
	// The process id of a command that has ended may already be another's.
	if h == nil || !r.running() {
		return nil
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() {
		<-r.exited
		cancel()
	}()
	switch {
	case h.Failure != "":
		return errors.New(h.Failure)
	case len(h.Args) > 0:
		as.Args, as.Stdin, as.TTY = h.Args, false, false
		p, err := r.children.exec(r.pid, as, guest.TerminalSize{})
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
			// A hook is killed when its container ends, and is then reaped a moment before that container's command.
			if p.code == 128+uint8(unix.SIGKILL) {
				wait.For(ctx, time.Second)
			}
			if p.code != 0 && r.running() {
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
		plain := conn
		context.AfterFunc(ctx, func() { _ = plain.Close() })
		if h.TLS {
			// Like a kubelet, skip verification, because no certificate names a pod's address.
			conn = tls.Client(conn, &tls.Config{InsecureSkipVerify: true})
		}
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

// hookFailed adds a hook's failure to the container's log, and returns it.
func (r *run) hookFailed(name string, err error) error {
	err = fmt.Errorf("the %s hook failed: %w", name, err)
	r.journal.add(r.number, []byte("torpor: "+summary(err)+"\n"))
	return err
}
