package test

import (
	"bytes"
	"context"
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
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/torpor/torpor/test/testenv"
)

const examples = "../deploy/examples/"

// result is how a call of kubectl ended.
type result struct {
	stdout, stderr string
	code           int
}

func (r *rig) kubectl(stdin string, args ...string) result {
	ctx, cancel := context.WithTimeout(r.ctx, testenv.Patience)
	defer cancel()
	var stdout, stderr strings.Builder
	cmd := exec.CommandContext(ctx, "kubectl", args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &stdout, &stderr
	_ = cmd.Run()
	return result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// output is that of a call that must work.
func (r *rig) output(args ...string) string {
	r.Helper()
	got := r.kubectl("", args...)
	if got.code != 0 {
		r.Fatalf("kubectl %q: %+v", args, got)
	}
	return got.stdout
}

func (r *rig) wantRefusal(says string, args ...string) {
	r.Helper()
	if got := r.kubectl("", args...); got.code == 0 || !strings.Contains(got.stderr, says) {
		r.Errorf("kubectl %q: %+v, want an error that says %q", args, got, says)
	}
}

// apply makes the objects of a manifest, until the test ends.
func (r *rig) apply(manifest string) {
	r.Helper()
	if got := r.kubectl(manifest, "apply", "--filename=-"); got.code != 0 {
		r.Fatal(got.stderr)
	}
	r.Cleanup(func() {
		if got := r.kubectl(manifest, "delete", "--filename=-", "--ignore-not-found", "--cascade=foreground"); got.code != 0 {
			r.Error(got.stderr)
		}
	})
}

func (r *rig) example(name string) string {
	return string(testenv.Value(os.ReadFile(examples + name))(r))
}

// existing is a pod that a manifest or a controller makes.
func (r *rig) existing(name string) *guest {
	g := &guest{r, &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, Name: name}}}
	testenv.Eventually(r, g.refresh)
	return g
}

// with lays YAML over a pod's spec, and withContainer over its container.
func (r *rig) with(text string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) { testenv.Must(r, yaml.UnmarshalStrict([]byte(text), &pod.Spec)) }
}

func (r *rig) withContainer(text string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) { testenv.Must(r, yaml.UnmarshalStrict([]byte(text), &pod.Spec.Containers[0])) }
}

func (g *guest) sh(line string) string {
	g.Helper()
	return strings.TrimSpace(g.output("exec", "--namespace="+g.pod.Namespace, g.pod.Name, "--", "sh", "-c", line))
}

func (g *guest) wantSh(line, want string) {
	g.Helper()
	if got := g.sh(line); got != want {
		g.Errorf("%s\ngives %q, want %q", line, got, want)
	}
}

func (g *guest) awaitSh(line, want string) {
	g.Helper()
	testenv.Eventually(g, func() error { return same(line, g.sh(line+"; true"), want) })
}

func (g *guest) logs(flags ...string) string {
	g.Helper()
	return g.output(append([]string{"logs", g.pod.Name}, flags...)...)
}

func (g *guest) awaitLog(text string) {
	g.Helper()
	testenv.Eventually(g, func() error {
		if got := g.kubectl("", "logs", g.pod.Name); !strings.Contains(got.stdout, text) {
			return fmt.Errorf("the log lacks %q, and ends with:\n%s%s", text, got.stdout[max(0, len(got.stdout)-3000):], got.stderr)
		}
		return nil
	})
}

func (g *guest) container() corev1.ContainerStatus {
	if len(g.pod.Status.ContainerStatuses) == 0 {
		return corev1.ContainerStatus{}
	}
	return g.pod.Status.ContainerStatuses[0]
}

// session is a call of kubectl that goes on.
type session struct {
	*rig
	input    io.WriteCloser
	terminal *os.File
	cmd      *exec.Cmd
	ended    chan struct{}

	mu   sync.Mutex
	said bytes.Buffer
}

func (s *session) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.said.Write(p)
}

// begin gives it a terminal of 24 rows and 80 columns if its flags have -it.
func (r *rig) begin(args ...string) *session {
	r.Helper()
	return r.converse(exec.CommandContext(r.ctx, "kubectl", args...), strings.Contains(strings.Join(args, " "), " -it"))
}

func (r *rig) converse(cmd *exec.Cmd, onTerminal bool) *session {
	r.Helper()
	s := &session{rig: r, cmd: cmd, ended: make(chan struct{})}
	var copied sync.WaitGroup
	if onTerminal {
		s.terminal = testenv.Value(pty.StartWithSize(s.cmd, &pty.Winsize{Rows: 24, Cols: 80}))(r)
		s.input = s.terminal
		copied.Go(func() { _, _ = io.Copy(s, s.terminal) })
	} else {
		s.input, s.cmd.Stdout, s.cmd.Stderr = testenv.Value(s.cmd.StdinPipe())(r), s, s
		testenv.Must(r, s.cmd.Start())
	}
	go func() {
		defer close(s.ended)
		_ = s.cmd.Wait()
		copied.Wait()
	}()
	r.Cleanup(s.leave)
	return s
}

func (s *session) leave() {
	_ = s.cmd.Process.Kill()
	<-s.ended
	_ = s.input.Close()
}

func (s *session) send(text string) { testenv.Value(io.WriteString(s.input, text))(s) }

// find returns the last group of a match, and forgets all up to there.
func (s *session) find(pattern string) (string, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	at := regexp.MustCompile(pattern).FindSubmatchIndex(s.said.Bytes())
	if at == nil {
		return "", fmt.Errorf("kubectl %q has not said %s, but %q", s.cmd.Args[1:], pattern, s.said.String())
	}
	return string(s.said.Next(at[1])[at[len(at)-2]:at[len(at)-1]]), nil
}

func (s *session) expect(pattern string) (found string) {
	s.Helper()
	testenv.Eventually(s, func() (err error) { found, err = s.find(pattern); return err })
	return found
}

// insist types a line until it has an effect, since input is lost until the session has begun.
func (s *session) insist(line, pattern string) (found string) {
	s.Helper()
	again := rate.Sometimes{Interval: 2 * time.Second}
	testenv.Eventually(s, func() (err error) {
		if found, err = s.find(pattern); err != nil {
			again.Do(func() { s.send(line + "\n") })
		}
		return err
	})
	return found
}

// askConsole leaves the session again, since an open one keeps the guest awake.
func (g *guest) askConsole(line, pattern string) string {
	g.Helper()
	s := g.begin("attach", "-it", g.pod.Name)
	defer s.leave()
	return s.insist(line, pattern)
}

func (s *session) exitCode() int {
	s.Helper()
	testenv.Eventually(s, func() error {
		select {
		case <-s.ended:
			return nil
		default:
			return errors.New("kubectl has not ended")
		}
	})
	return s.cmd.ProcessState.ExitCode()
}

// forward returns the local address of a port of the pod.
func (g *guest) forward(port int) string {
	g.Helper()
	return g.begin("port-forward", "--address=127.0.0.1", g.pod.Name, fmt.Sprint(":", port)).expect(`Forwarding from (\S+) `)
}

// awaitAgent is for a pod that has stayed Ready through a restart of its daemon.
func (g *guest) awaitAgent() {
	g.Helper()
	testenv.Eventually(g, func() error { return same("exec", g.kubectl("", "exec", g.pod.Name, "--", "true"), result{}) })
}

// wait is kubectl's, with the tests' patience.
func (r *rig) wait(args ...string) {
	r.Helper()
	r.output(append(args, "--timeout="+testenv.Patience.String())...)
}
