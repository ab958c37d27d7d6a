package test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"k8s.io/client-go/kubernetes"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

// hub is where the tests, the control plane and the registry are.
const hub = "10.200.0.1"

var nodes = []string{"node-1", "node-2"}

type rig struct {
	testing.TB
	// ctx lasts through the clean-ups.
	ctx    context.Context
	client kubernetes.Interface
	dir    lab.Lab
	// missed means that a benchmark failed by its figures, which no log explains.
	missed bool
}

func newRig(t testing.TB) *rig {
	testenv.Tools(t)
	r := &rig{TB: t, ctx: context.Background(), client: testenv.Value(lab.Client())(t), dir: testenv.Value(lab.Open())(t)}
	t.Cleanup(func() {
		for _, node := range nodes {
			if said, _ := os.ReadFile(r.dir.Log(node)); t.Failed() && !r.missed {
				t.Logf("the log of %s ends with:\n%s", node, said[max(0, len(said)-5000):])
			}
		}
	})
	return r
}

func (r *rig) run(program string, args ...string) string {
	r.Helper()
	said, err := exec.CommandContext(r.ctx, program, args...).CombinedOutput()
	if err != nil {
		r.Fatalf("%s %q: %v\n%s", program, args, err, said)
	}
	return string(said)
}

// fault turns one on, and returns what turns it off before the test ends.
func (r *rig) fault(name string, nodes ...string) (off func()) {
	r.run("torpor-lab", append([]string{"fault", name, "on"}, nodes...)...)
	off = func() { r.run("torpor-lab", append([]string{"fault", name, "off"}, nodes...)...) }
	r.Cleanup(off)
	return off
}

// reconfigure restarts node-2 with further flags, for this test.
func (r *rig) reconfigure(flags ...string) { r.restartWith("node-2", flags...) }

func (r *rig) restartWith(node string, flags ...string) {
	restart := func(flags ...string) {
		r.run("torpor-lab", "node", "stop", node)
		r.run("torpor-lab", append([]string{"node", "start", node, "--"}, flags...)...)
	}
	r.Cleanup(func() { restart() })
	restart(flags...)
}

func metricsOf(node string) string {
	return "http://10.200.0.1" + strings.TrimPrefix(node, "node-") + ":9091/metrics"
}

// metric returns one series of node-1.
func (r *rig) metric(series string) float64 { return r.metricOf("node-1", series) }

func (r *rig) metricOf(node, series string) float64 {
	r.Helper()
	page := testenv.Value(lab.Get(r.ctx, metricsOf(node)))(r)
	for line := range strings.Lines(page) {
		if value, ok := strings.CutPrefix(line, series+" "); ok {
			return testenv.Value(strconv.ParseFloat(strings.TrimSpace(value), 64))(r)
		}
	}
	r.Fatalf("there is no series %s", series)
	return 0
}

func (r *rig) awaitMetric(node, series string, want float64) {
	r.Helper()
	testenv.Eventually(r, func() error { return same(series, r.metricOf(node, series), want) })
}

func (r *rig) wantMetric(series string, want float64) {
	r.Helper()
	if got := r.metric(series); got != want {
		r.Errorf("%s is %v, want %v", series, got, want)
	}
}

// hypervisors counts those of the whole lab.
func (r *rig) hypervisors() (count int) {
	for _, path := range testenv.Value(filepath.Glob("/proc/[0-9]*/cmdline"))(r) {
		if line, _ := os.ReadFile(path); strings.Contains(string(line), "memory-backend-file") || strings.Contains(string(line), "--api-socket") {
			count++
		}
	}
	return count
}

func same[T comparable](what string, got, want T) error {
	if got != want {
		return fmt.Errorf("%s: got %v, want %v", what, got, want)
	}
	return nil
}
