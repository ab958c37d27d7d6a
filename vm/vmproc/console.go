package vmproc

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/torpor/torpor/internal/host/process"
)

// keyboardFD is the descriptor in which a hypervisor holds the writing end of its own console
// input, so that a restarted daemon can find it.
const keyboardFD = process.LockFD + 1

// wireConsole makes the standard input and output of cmd the guest's serial port.
// The input is a terminal, because Cloud Hypervisor reads nothing else.
func wireConsole(cmd *exec.Cmd, log string) (release func(), err error) {
	output, err := os.OpenFile(log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	input, keyboard, err := pty.Open()
	if err != nil {
		return nil, errors.Join(fmt.Errorf("open a terminal for the console: %w", err), output.Close())
	}
	release = func() { _ = errors.Join(output.Close(), input.Close(), keyboard.Close()) }
	if _, err := term.MakeRaw(int(keyboard.Fd())); err != nil {
		release()
		return nil, err
	}
	cmd.Stdin, cmd.Stdout = input, output
	process.Pass(cmd, keyboardFD, keyboard)
	return release, nil
}

// Keyboard implements vm.Console.
func (p *Process) Keyboard() (io.WriteCloser, error) {
	// A copy of the descriptor gives no access that the hypervisor lacks, as opening its file again could.
	copied, err := p.proc.Descriptor(keyboardFD, "the console")
	if err != nil {
		return nil, err
	}
	defer copied.Close()
	fd, err := unix.FcntlInt(copied.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	if !term.IsTerminal(fd) || unix.SetNonblock(fd, true) != nil {
		return nil, errors.Join(errors.New("the VM's console takes no input"), unix.Close(fd))
	}
	// Only a file that does not block when it is made can be closed in the middle of a write.
	return os.NewFile(uintptr(fd), "console"), nil
}
