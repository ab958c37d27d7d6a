package agent

import (
	"context"
	"errors"
	"io"
	"os"
	"time"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/guest"
)

const (
	// What a program leaves running may hold its output open. That is passed on only
	// while more comes within linger, and up to what a pipe can have held.
	linger    = time.Second
	maxLinger = 1 << 20
)

// program is a process, and the agent's ends of its input and output.
type program struct {
	pid int
	// input is nil if it has none. With a terminal it is also the one output.
	input   *os.File
	outputs map[guest.Kind]*os.File
	tty     bool

	exited chan struct{}
	code   uint8
}

// wire returns the process's ends, which belong to its user so that it can open them again.
func (p *program) wire(w guest.Workload, user int) (theirs [3]*os.File, err error) {
	p.outputs = map[guest.Kind]*os.File{}
	if p.tty = w.TTY; p.tty {
		master, terminal, err := pty.Open()
		if err != nil {
			return theirs, err
		}
		defer master.Close()
		// Only a file that starts out so has deadlines.
		fd, err := unix.FcntlInt(master.Fd(), unix.F_DUPFD_CLOEXEC, 0)
		if err == nil {
			err = unix.SetNonblock(fd, true)
			p.input = os.NewFile(uintptr(fd), "terminal")
			p.outputs[guest.Data] = p.input
		}
		return [3]*os.File{terminal, terminal, terminal}, errors.Join(err, terminal.Chown(user, -1))
	}
	if w.Stdin {
		theirs[0], p.input, err = os.Pipe()
		_ = theirs[0].Chown(user, -1) // Fails only where the pipe did.
	} else {
		theirs[0], err = os.Open(os.DevNull)
	}
	for n, kind := range []guest.Kind{guest.Data, guest.Errors} {
		var failed error
		p.outputs[kind], theirs[n+1], failed = os.Pipe()
		err = errors.Join(err, failed, theirs[n+1].Chown(user, -1))
	}
	return theirs, err
}

func closeAll(files ...*os.File) {
	for _, f := range files {
		_ = f.Close()
	}
}

// write gives up with ctx on a program that does not read.
func (p *program) write(ctx context.Context, data []byte) {
	_ = p.input.SetWriteDeadline(time.Time{})
	defer context.AfterFunc(ctx, func() { _ = p.input.SetWriteDeadline(time.Now()) })()
	_, _ = p.input.Write(data)
}

// endInput leaves a terminal open, since that is the output too.
func (p *program) endInput() {
	if !p.tty {
		closeAll(p.input)
	}
}

func (p *program) hangUp() { closeAll(p.input, p.outputs[guest.Data], p.outputs[guest.Errors]) }

func (p *program) resize(size guest.TerminalSize) {
	if conn, err := p.input.SyscallConn(); p.tty && err == nil {
		_ = conn.Control(func(fd uintptr) {
			_ = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, &unix.Winsize{Row: size.Rows, Col: size.Columns})
		})
	}
}

func (p *program) running() bool { return !closed(p.exited) }

func (p *program) signal(signal unix.Signal) {
	if p.running() {
		_ = unix.Kill(p.pid, signal)
	}
}

func (p *program) signalGroup(signal unix.Signal) {
	if p.running() {
		_ = unix.Kill(-p.pid, signal)
	}
}

// pump copies one output until it or the program has ended, or to fails.
func (p *program) pump(from *os.File, to io.Writer) {
	go func() {
		<-p.exited
		_ = from.SetReadDeadline(time.Now().Add(linger))
	}()
	buf, late := make([]byte, guest.MaxChunk), 0
	for late < maxLinger {
		ended := !p.running()
		if ended {
			_ = from.SetReadDeadline(time.Now().Add(linger))
		}
		n, err := from.Read(buf)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			if ended {
				break
			}
			continue
		} else if err != nil {
			// Closing a terminal would hang up on a program that has only closed its output.
			go func() { <-p.exited; closeAll(from) }()
			return
		}
		if _, err := to.Write(buf[:n]); err != nil {
			closeAll(from)
			return
		}
		if ended {
			late += max(n, maxLinger/256)
		}
	}
	// What lives on must not die of a closed pipe.
	go func() {
		defer closeAll(from)
		for err := error(nil); err == nil || errors.Is(err, os.ErrDeadlineExceeded); {
			_ = from.SetReadDeadline(time.Time{})
			_, err = from.Read(buf)
		}
	}()
}
