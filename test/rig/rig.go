package rig

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"testing"

	"k8s.io/client-go/kubernetes"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

// Hub is the address of the tests, the control plane and the registry in the lab.
const Hub = "10.200.0.1"

// Nodes are the names of the lab's nodes.
var Nodes = []string{"node-1", "node-2"}

// Sizes in bytes.
const (
	MiB = 1 << 20
	GiB = 1 << 30
)

// Rig is one test's handle on the lab. Its methods fail the test on an error, and undo their changes when it ends.
type Rig struct {
	testing.TB
	// Ctx is never cancelled, so unlike t.Context it still works in a clean-up.
	Ctx    context.Context
	Client kubernetes.Interface
	Lab    lab.Lab
	// MissedTarget is true if a benchmark failed only by its figures. The logs would not explain that, and are not shown.
	MissedTarget bool
}

// New connects a test to the lab. If the test fails, the end of each node's log is shown.
func New(t testing.TB) *Rig {
	testenv.Tools(t)
	r := &Rig{TB: t, Ctx: context.Background(), Client: testenv.Value(lab.Client())(t), Lab: testenv.Value(lab.Open())(t)}
	t.Cleanup(func() {
		for _, node := range Nodes {
			if said, _ := os.ReadFile(r.Lab.Log(node)); t.Failed() && !r.MissedTarget {
				t.Logf("the log of %s ends with:\n%s", node, said[max(0, len(said)-5000):])
			}
		}
	})
	return r
}

// Run runs a program that must succeed, and returns its output.
func (r *Rig) Run(program string, args ...string) string {
	r.Helper()
	said, err := exec.CommandContext(r.Ctx, program, args...).CombinedOutput()
	if err != nil {
		r.Fatalf("%s %q: %v\n%s", program, args, err, said)
	}
	return string(said)
}

// StartDaemon runs a program until the test ends. If the test fails, the end of the program's log is shown.
func (r *Rig) StartDaemon(env []string, line ...string) *exec.Cmd {
	log := testenv.Value(os.CreateTemp(r.TempDir(), "log"))(r)
	defer log.Close()
	cmd := exec.CommandContext(r.Ctx, line[0], line[1:]...)
	cmd.Env = append(os.Environ(), env...)
	cmd.Stdout, cmd.Stderr = log, log
	testenv.Start(r, cmd)
	r.Cleanup(func() {
		if said, _ := os.ReadFile(log.Name()); r.Failed() && !r.MissedTarget {
			r.Logf("the log of %q ends with:\n%s", line, said[max(0, len(said)-4000):])
		}
	})
	return cmd
}

// ScratchDir returns a temporary directory on the same file system as the nodes' state.
func (r *Rig) ScratchDir() string {
	dir := testenv.Value(os.MkdirTemp(string(r.Lab), "scratch-"))(r)
	r.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// Same returns an error that names what was compared, unless got equals want.
func Same[T comparable](what string, got, want T) error {
	if got != want {
		return fmt.Errorf("%s: got %v, want %v", what, got, want)
	}
	return nil
}
