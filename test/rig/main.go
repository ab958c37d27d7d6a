package rig

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/torpor/torpor/internal/host/sandbox"
	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

// inLabVariable is set for the copy of the test program that runs inside a lab.
const inLabVariable = "TORPOR_TEST_LAB"

// OnCloudHypervisor reports whether the lab's nodes run Cloud Hypervisor. Otherwise they run QEMU.
func OnCloudHypervisor() bool { return os.Getenv(testenv.KVMVariable) != "" }

// Main runs a package's tests in a lab, and returns the exit code. The test program starts itself twice more: in a
// sandbox with no route out, and from there inside the lab.
//
// Each pattern in extraLabs adds a lab that runs at the same time. A test runs in the lab of the first pattern that
// matches its name, or in the main lab if none does.
func Main(m *testing.M, extraLabs ...*regexp.Regexp) int {
	return testenv.Main(func() int {
		flag.Parse()
		if os.Getenv(inLabVariable) != "" || testenv.Missing() != nil || testFlag("list") != "" {
			return m.Run()
		}
		return sandbox.ExitCode(runInLabs(context.Background(), extraLabs))
	}, "torpor", "torpor-guest", "torpor-lab", "kubectl-torpor")
}

func testFlag(name string) string { return flag.Lookup("test." + name).Value.String() }

// runInLabs starts as many labs as the selected tests need, and checks that they leave no process behind.
func runInLabs(ctx context.Context, extraLabs []*regexp.Regexp) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	groups, err := groupTests(ctx, self, extraLabs)
	if err != nil {
		return err
	}
	switch benchmarks := testFlag("bench") != ""; {
	case len(groups) == 0 && !benchmarks:
		fmt.Println("testing: warning: no tests to run")
	case len(groups) == 1 || benchmarks || OnCloudHypervisor():
		// A second lab would disturb a benchmark, and does not even start on the emulated host's one processor.
		err = runInLab(ctx, os.Stdout, self)
	default:
		err = runSideBySide(ctx, self, groups)
	}

	// The sandbox held nothing but this process and the labs.
	if left, _ := filepath.Glob("/proc/[0-9]*/fd/0"); len(left) != 1 {
		return errors.Join(err, fmt.Errorf("`down` left processes behind: %v", left))
	}
	return err
}

// groupTests returns the names of the tests that -run selects, in one group for each lab that has any.
func groupTests(ctx context.Context, self string, extraLabs []*regexp.Regexp) ([][]string, error) {
	// Unlike -run, -list takes no patterns for subtests.
	topLevel := regexp.MustCompile(`/[^|]*`).ReplaceAllString(testFlag("run"), "")
	names, err := exec.CommandContext(ctx, self, "-test.list="+cmp.Or(topLevel, ".")).Output()
	if err != nil {
		return nil, fmt.Errorf("list the tests: %w", err)
	}
	byLab := map[int][]string{}
	for name := range strings.FieldsSeq(string(names)) {
		if strings.HasPrefix(name, "Test") {
			n := slices.IndexFunc(extraLabs, func(pattern *regexp.Regexp) bool { return pattern.MatchString(name) })
			byLab[n] = append(byLab[n], name)
		}
	}
	var groups [][]string
	for _, n := range slices.Sorted(maps.Keys(byLab)) {
		groups = append(groups, byLab[n])
	}
	return groups, nil
}

// runSideBySide runs each group of tests in a lab of its own. The first lab's output appears at once, and that of
// the others at the end.
func runSideBySide(ctx context.Context, self string, groups [][]string) error {
	outputs := make([]bytes.Buffer, len(groups))
	failures := make([]error, len(groups))
	var labs sync.WaitGroup
	for n := range groups {
		// Each lab skips the other labs' tests, which leaves the caller's -run as it is.
		others := slices.Concat(slices.Concat(groups[:n], groups[n+1:])...)
		skip := strings.TrimSuffix("-test.skip=^("+strings.Join(others, "|")+")$|"+testFlag("skip"), "|")
		var out io.Writer = &outputs[n]
		if n == 0 {
			out = os.Stdout
		}
		labs.Go(func() { failures[n] = runInLab(ctx, out, self, skip) })
	}
	labs.Wait()
	for n := range outputs {
		fmt.Print(&outputs[n])
	}
	return errors.Join(failures...)
}

// runInLab starts a lab, runs the test program in it with the extra flags, and removes the lab.
func runInLab(ctx context.Context, out io.Writer, self string, flags ...string) error {
	parent, err := os.MkdirTemp(cmp.Or(os.Getenv("TMPDIR"), "/var/tmp"), "torpor-test-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(parent)
	dir := filepath.Join(parent, "lab")
	env := append(os.Environ(), lab.DirVariable+"="+dir, inLabVariable+"=1", "TORPOR_CLOUD_HYPERVISOR=off")
	if OnCloudHypervisor() {
		env = append(env, "TORPOR_CLOUD_HYPERVISOR="+os.Getenv(testenv.CloudHypervisorVariable), "TORPOR_QEMU=off")
	}
	torporLab := func(args ...string) error {
		cmd := exec.CommandContext(ctx, testenv.Program("torpor-lab"), args...)
		cmd.Env = env
		cmd.Stdout, cmd.Stderr = out, out
		return cmd.Run()
	}
	if err := torporLab("up", "--nodes", "2"); err != nil {
		return err
	}
	testErr := torporLab(slices.Concat([]string{"run", "--", self}, os.Args[1:], flags)...)
	if err := torporLab("down"); err != nil {
		return err
	}
	if _, err := os.Stat(dir); !errors.Is(err, os.ErrNotExist) {
		return errors.New("`down` left files behind")
	}
	return testErr
}
