package rig

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"time"

	"github.com/creack/pty"
	"golang.org/x/time/rate"

	"github.com/torpor/torpor/test/testenv"
)

// Session is a running command that a test types to and reads from.
type Session struct {
	*Rig
	input    io.WriteCloser
	Terminal *os.File
	Cmd      *exec.Cmd
	ended    chan struct{}

	mu     sync.Mutex
	output bytes.Buffer
}

// Write collects the command's output.
func (s *Session) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.output.Write(p)
}

// StartKubectl starts a kubectl command. It gets a terminal if its flags include -it.
func (r *Rig) StartKubectl(args ...string) *Session {
	r.Helper()
	return r.StartSession(exec.CommandContext(r.Ctx, "kubectl", args...), strings.Contains(strings.Join(args, " "), " -it"))
}

// StartSession starts a command, which is killed when the test ends. Its terminal, if it gets one, has 24 rows and 80
// columns.
func (r *Rig) StartSession(cmd *exec.Cmd, onTerminal bool) *Session {
	r.Helper()
	s := &Session{Rig: r, Cmd: cmd, ended: make(chan struct{})}
	var copied sync.WaitGroup
	if onTerminal {
		s.Terminal = testenv.Value(pty.StartWithSize(s.Cmd, &pty.Winsize{Rows: 24, Cols: 80}))(r)
		s.input = s.Terminal
		copied.Go(func() { _, _ = io.Copy(s, s.Terminal) })
	} else {
		s.input = testenv.Value(s.Cmd.StdinPipe())(r)
		s.Cmd.Stdout = s
		s.Cmd.Stderr = s
		testenv.Must(r, s.Cmd.Start())
	}
	go func() {
		defer close(s.ended)
		_ = s.Cmd.Wait()
		copied.Wait()
	}()
	r.Cleanup(s.Close)
	return s
}

// Close kills the command, and waits for it to end.
func (s *Session) Close() {
	_ = s.Cmd.Process.Kill()
	<-s.ended
	_ = s.input.Close()
}

// Send types the text.
func (s *Session) Send(text string) { testenv.Value(io.WriteString(s.input, text))(s) }

// Find searches the output so far, and returns the last group of the match. It consumes the output up to the end of the
// match.
func (s *Session) Find(pattern string) (string, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	at := regexp.MustCompile(pattern).FindSubmatchIndex(s.output.Bytes())
	if at == nil {
		return "", fmt.Errorf("kubectl %q has not said %s, but %q", s.Cmd.Args[1:], pattern, s.output.String())
	}
	return string(s.output.Next(at[1])[at[len(at)-2]:at[len(at)-1]]), nil
}

// Expect waits until Find succeeds.
func (s *Session) Expect(pattern string) (found string) {
	s.Helper()
	testenv.Eventually(s, func() (err error) {
		found, err = s.Find(pattern)
		return err
	})
	return found
}

// SendUntil types a line again and again until the output matches. Input is lost until kubectl has connected.
func (s *Session) SendUntil(line, pattern string) (found string) {
	s.Helper()
	again := rate.Sometimes{Interval: 2 * time.Second}
	testenv.Eventually(s, func() (err error) {
		found, err = s.Find(pattern)
		if err != nil {
			again.Do(func() { s.Send(line + "\n") })
		}
		return err
	})
	return found
}

// ExitCode waits for the command to end, and returns its exit code.
func (s *Session) ExitCode() int {
	s.Helper()
	testenv.Eventually(s, func() error {
		select {
		case <-s.ended:
			return nil
		default:
			return errors.New("kubectl has not ended")
		}
	})
	return s.Cmd.ProcessState.ExitCode()
}

// AskConsole types a line at the guest's console, and returns the match in its answer. It then detaches, because an open
// session keeps the guest awake.
func (g *Guest) AskConsole(line, pattern string) string {
	g.Helper()
	s := g.StartKubectl("attach", "-it", g.Pod.Name)
	defer s.Close()
	return s.SendUntil(line, pattern)
}

// PortForward forwards a port of the pod, and returns the local address.
func (g *Guest) PortForward(port int) string {
	g.Helper()
	return g.StartKubectl("port-forward", "--address=127.0.0.1", g.Pod.Name, fmt.Sprint(":", port)).Expect(`Forwarding from (\S+) `)
}
