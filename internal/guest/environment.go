package guest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"
)

const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// ErrNoEnvProgram means that WithEnvironment cannot work, because the image has no env program.
var ErrNoEnvProgram = errors.New("the command was started for another pod, and this guest's older agent needs the program env to run anything with this pod's environment; add env to the image, or restart the command")

// Environment returns the complete environment of the workload's programs, which is the defaults
// overridden by w.Env.
func (w Workload) Environment(home, hostname string) []string {
	defaults := []string{"PATH=" + defaultPath, "HOME=" + home, "HOSTNAME=" + hostname}
	if w.TTY {
		defaults = append(defaults, "TERM=xterm")
	}
	return (&exec.Cmd{Env: slices.Concat(defaults, w.Env)}).Environ()
}

// WithEnvironment rewrites a call for an agent of version 2, which gives every program the environment
// of the running command. The new call uses the image's env program to replace that with the
// environment of own.
func (l *Link) WithEnvironment(ctx context.Context, call Exec, own Workload) (Exec, error) {
	// The env program would treat such a name as a variable, run nothing, and exit with success.
	if len(call.Args) == 0 || strings.Contains(call.Args[0], "=") {
		return call, Refusal(`this guest's older agent cannot run a program whose name is empty or contains "="`)
	}
	home, err := l.homeDirectory(ctx)
	if err != nil {
		return call, err
	}
	own.TTY = call.TTY
	call.Args = slices.Concat([]string{"env", "-i"}, own.Environment(home, own.Hostname), call.Args)
	return call, nil
}

// homeDirectory asks the guest for the home directory of the command's user, which the node cannot
// look up itself.
func (l *Link) homeDirectory(ctx context.Context) (string, error) {
	if known := l.home.Load(); known != nil {
		return *known, nil
	}
	listing := &cappedBuffer{room: MaxRequest}
	_, err := l.Join(ctx, Call{Exec: &Exec{Args: []string{"env"}, Tied: true}}, Session{Stdout: listing})
	if refusal, refused := errors.AsType[Refusal](err); refused && strings.Contains(string(refusal), exec.ErrNotFound.Error()) {
		return "", ErrNoEnvProgram
	} else if err != nil {
		return "", err
	}
	home := "/"
	for line := range bytes.Lines(listing.text) {
		if value, found := bytes.CutPrefix(line, []byte("HOME=")); found {
			home = string(bytes.TrimSuffix(value, []byte("\n")))
			break
		}
	}
	l.home.Store(&home)
	return home, nil
}

// cappedBuffer fails a write that does not fit.
type cappedBuffer struct {
	text []byte
	room int
}

func (b *cappedBuffer) Write(p []byte) (int, error) {
	if len(b.text)+len(p) > b.room {
		return 0, fmt.Errorf("the guest's environment is longer than %d MiB", b.room>>20)
	}
	b.text = append(b.text, p...)
	return len(p), nil
}
