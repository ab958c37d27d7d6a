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
	"github.com/torpor/torpor/internal/guest/container"
)

const (
	// A program's children may hold its output open after it exits. Their output is passed on only
	// while more arrives within linger, and only up to maxLinger, the most that a pipe can hold.
	linger    = time.Second
	maxLinger = 1 << 20
	// A program that writes blocks of bulkWrite or more gets fillTime to fill its pipe. Otherwise each would cost a frame.
	bulkWrite, fillTime = 4 << 10, 2 * time.Millisecond
)

// program is a process, and the agent's ends of its input and output.
type program struct {
	pid int
	// input is nil if the program has no standard input. With a terminal, it is also the only output.
	input   *os.File
	outputs map[guest.Kind]*os.File
	tty     bool

	exited chan struct{}
	code   uint8
}

// wire creates the program's standard streams, and returns the program's ends of them.
func (p *program) wire(w guest.Workload) (theirs container.Stdio, err error) {
	p.outputs = map[guest.Kind]*os.File{}
	p.tty = w.TTY
	if p.tty {
		master, terminal, err := pty.Open()
		if err != nil {
			return theirs, err
		}
		defer master.Close()
		// Go supports deadlines only on a file that is non-blocking when it is wrapped.
		fd, err := unix.FcntlInt(master.Fd(), unix.F_DUPFD_CLOEXEC, 0)
		if err == nil {
			err = unix.SetNonblock(fd, true)
			p.input = os.NewFile(uintptr(fd), "terminal")
			p.outputs[guest.Data] = p.input
		}
		return container.Stdio{terminal, terminal, terminal}, err
	}
	if w.Stdin {
		theirs[0], p.input, err = os.Pipe()
	} else {
		theirs[0], err = os.Open(os.DevNull)
	}
	for n, kind := range []guest.Kind{guest.Data, guest.Errors} {
		var failed error
		p.outputs[kind], theirs[n+1], failed = os.Pipe()
		// A server that has dropped its privileges can then still open its log as /dev/stdout.
		err = errors.Join(err, failed, theirs[n+1].Chmod(0o622))
	}
	return theirs, err
}

// widen lets a program's pipes hold as much as a stream has in flight, so that the program and the agent take turns less often.
func (p *program) widen() {
	for _, pipe := range []*os.File{p.input, p.outputs[guest.Data]} {
		if conn, err := pipe.SyscallConn(); err == nil && !p.tty {
			_ = conn.Control(func(fd uintptr) { _, _ = unix.FcntlInt(fd, unix.F_SETPIPE_SZ, guest.Window*guest.MaxPayload) })
		}
	}
}

func closeAll(files ...*os.File) {
	for _, f := range files {
		_ = f.Close()
	}
}

// write sends data to the program's input. It gives up when ctx ends, in case the program does not
// read.
func (p *program) write(ctx context.Context, data []byte) {
	_ = p.input.SetWriteDeadline(time.Time{})
	defer context.AfterFunc(ctx, func() { _ = p.input.SetWriteDeadline(time.Now()) })()
	_, _ = p.input.Write(data)
}

// endInput closes the program's input. A terminal stays open, because it is also the output.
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

// pump copies one output of the program. It returns when the output or the program has ended, or when
// a write fails.
func (p *program) pump(from *os.File, to io.Writer) {
	go func() {
		<-p.exited
		_ = from.SetReadDeadline(time.Now().Add(linger))
	}()
	buf, late := make([]byte, guest.MaxPayload), 0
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
			// Close only after the exit, because closing a terminal would hang up a program that has
			// merely closed its output.
			go func() {
				<-p.exited
				closeAll(from)
			}()
			return
		}
		if _, err := to.Write(buf[:n]); err != nil {
			closeAll(from)
			return
		}
		if ended {
			late += max(n, maxLinger/256)
		} else if !p.tty && n >= bulkWrite && n < len(buf) {
			time.Sleep(fillTime)
		}
	}
	// Keep discarding output, so that surviving children are not killed by SIGPIPE.
	go func() {
		defer closeAll(from)
		for err := error(nil); err == nil || errors.Is(err, os.ErrDeadlineExceeded); {
			_ = from.SetReadDeadline(time.Time{})
			_, err = from.Read(buf)
		}
	}()
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
