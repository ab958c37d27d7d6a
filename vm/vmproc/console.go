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

const (
	// keyboardFD is the descriptor in which a hypervisor holds the writing end of its own console
	// input, so that a restarted daemon can find it.
	keyboardFD = process.LockFD + 1
	// FirstExtraFD is the descriptor number that a hypervisor gets for the first of cmd.ExtraFiles.
	FirstExtraFD = keyboardFD + 1
)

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
	cmd.ExtraFiles = append([]*os.File{keyboard}, cmd.ExtraFiles...)
	return release, nil
}

// Keyboard implements vm.Console.
func (p *Process) Keyboard() (io.WriteCloser, error) {
	fd, err := unix.Open(fmt.Sprintf("/proc/%d/fd/%d", p.proc.PID(), keyboardFD), unix.O_WRONLY|unix.O_NOCTTY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open the console: %w", err)
	}
	keyboard := os.NewFile(uintptr(fd), "console")
	if !term.IsTerminal(fd) || p.exited() {
		return nil, errors.Join(errors.New("the VM's console takes no input"), keyboard.Close())
	}
	return keyboard, nil
}
