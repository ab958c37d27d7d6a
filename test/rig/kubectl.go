package rig

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"strings"

	"github.com/torpor/torpor/test/testenv"
)

// examples is relative to the directory of a test package, such as test/e2e.
const examples = "../../deploy/examples/"

// Result is the output and exit code of a kubectl command.
type Result struct {
	Stdout, Stderr string
	Code           int
}

// Kubectl runs a kubectl command, which may fail.
func (r *Rig) Kubectl(stdin string, args ...string) Result {
	ctx, cancel := context.WithTimeout(r.Ctx, testenv.Patience)
	defer cancel()
	var stdout, stderr strings.Builder
	cmd := exec.CommandContext(ctx, "kubectl", args...)
	cmd.Stdin = strings.NewReader(stdin)
	cmd.Stdout = &stdout
	cmd.Stderr = &stderr
	_ = cmd.Run()
	return Result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// MustKubectl runs a kubectl command that must succeed, and returns its standard output.
func (r *Rig) MustKubectl(args ...string) string {
	r.Helper()
	got := r.Kubectl("", args...)
	if got.Code != 0 {
		r.Fatalf("kubectl %q: %+v", args, got)
	}
	return got.Stdout
}

// KubectlWait is MustKubectl for a command that takes --timeout, which it sets to the tests' time limit.
func (r *Rig) KubectlWait(args ...string) {
	r.Helper()
	r.MustKubectl(append(args, "--timeout="+testenv.Patience.String())...)
}

// WantRefusal checks that a kubectl command fails with an error that contains the text.
func (r *Rig) WantRefusal(says string, args ...string) {
	r.Helper()
	if got := r.Kubectl("", args...); got.Code == 0 || !strings.Contains(got.Stderr, says) {
		r.Errorf("kubectl %q: %+v, want an error that says %q", args, got, says)
	}
}

// Apply applies a manifest, and deletes its objects when the test ends.
func (r *Rig) Apply(manifest string) {
	r.Helper()
	if got := r.Kubectl(manifest, "apply", "--filename=-"); got.Code != 0 {
		r.Fatal(got.Stderr)
	}
	r.Cleanup(func() {
		if got := r.Kubectl(manifest, "delete", "--filename=-", "--ignore-not-found", "--cascade=foreground"); got.Code != 0 {
			r.Error(got.Stderr)
		}
	})
}

// Example returns a manifest from deploy/examples.
func (r *Rig) Example(name string) string {
	return string(testenv.Value(os.ReadFile(examples + name))(r))
}

// Sh runs a shell command in the guest with kubectl exec, and returns its trimmed output. The command must succeed.
func (g *Guest) Sh(line string) string {
	g.Helper()
	return strings.TrimSpace(g.MustKubectl("exec", "--namespace="+g.Pod.Namespace, g.Pod.Name, "--", "sh", "-c", line))
}

// ShIn is Sh for the named container.
func (g *Guest) ShIn(container, line string) string {
	g.Helper()
	return strings.TrimSpace(g.MustKubectl("exec", "--namespace="+g.Pod.Namespace, g.Pod.Name, "--container="+container, "--", "sh", "-c", line))
}

// WantShIn checks the output of a shell command in the named container.
func (g *Guest) WantShIn(container, line, want string) {
	g.Helper()
	if got := g.ShIn(container, line); got != want {
		g.Errorf("in %s: %s\ngives %q, want %q", container, line, got, want)
	}
}

// WantSh checks the output of a shell command in the guest.
func (g *Guest) WantSh(line, want string) {
	g.Helper()
	if got := g.Sh(line); got != want {
		g.Errorf("%s\ngives %q, want %q", line, got, want)
	}
}

// AwaitSh repeats a shell command in the guest until it has the wanted output.
func (g *Guest) AwaitSh(line, want string) {
	g.Helper()
	testenv.Eventually(g, func() error { return Same(line, g.Sh(line+"; true"), want) })
}

// AwaitAgent waits until exec works again. A pod stays Ready while its daemon restarts, so Await would not wait for that.
func (g *Guest) AwaitAgent() {
	g.Helper()
	testenv.Eventually(g, func() error { return Same("exec", g.Kubectl("", "exec", g.Pod.Name, "--", "true"), Result{}) })
}

// Logs returns the output of kubectl logs.
func (g *Guest) Logs(flags ...string) string {
	g.Helper()
	return g.MustKubectl(append([]string{"logs", g.Pod.Name}, flags...)...)
}

// AwaitLog waits until the pod's log contains the text.
func (g *Guest) AwaitLog(text string) {
	g.Helper()
	testenv.Eventually(g, func() error {
		if got := g.Kubectl("", "logs", g.Pod.Name); !strings.Contains(got.Stdout, text) {
			return fmt.Errorf("the log lacks %q, and ends with:\n%s%s", text, got.Stdout[max(0, len(got.Stdout)-3000):], got.Stderr)
		}
		return nil
	})
}
