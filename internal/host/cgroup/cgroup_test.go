package cgroup

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/torpor/torpor/test/testenv"
)

func TestLimitsStayInTheKernelsRange(t *testing.T) {
	for want, limits := range map[string]Limits{
		"1, max 100000, 4096":        {MemoryBytes: 4096},
		"1, 1000 100000, 0":          {MilliCPURequest: 1, MilliCPULimit: 1},
		"39, 250000 100000, 0":       {MilliCPURequest: 1000, MilliCPULimit: 2500},
		"10000, 100000000 100000, 0": {MilliCPURequest: 1e6, MilliCPULimit: 1e6},
	} {
		dir := testenv.Value(Tree(t.TempDir()).Ensure("vm", limits))(t)
		var got []string
		for _, name := range []string{"cpu.weight", "cpu.max", "memory.max"} {
			got = append(got, string(testenv.Value(os.ReadFile(filepath.Join(dir, name)))(t)))
		}
		if strings.Join(got, ", ") != want {
			t.Errorf("%+v: %q, want %s", limits, got, want)
		}
	}
}

func TestOpenCreatesNothingOutsideACgroupFileSystem(t *testing.T) {
	dir := t.TempDir()
	_, err := Open(filepath.Join(dir, "torpor"))
	testenv.Refused(t, err, "version 2")
	if left := testenv.Value(os.ReadDir(dir))(t); len(left) > 0 {
		t.Errorf("left %v", left)
	}
}
