// Package test drives a lab of two nodes through the commands that its users have.
//
// Faults hit the whole lab, so the tests that bring any run one after another.
package test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/torpor/torpor/internal/host/sandbox"
	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

const inLabVariable = "TORPOR_TEST_LAB"

// apart matches the tests that have a lab of their own, since they mostly wait.
var apart = regexp.MustCompile(`^Test(Incident|Chaos|Operating|Sleep|Upgrade)`)

// onCloudHypervisor says which of the two hypervisors the nodes have.
func onCloudHypervisor() bool { return os.Getenv(testenv.KVMVariable) != "" }

func TestMain(m *testing.M) {
	if dir := os.Getenv(simulatedVariable); dir != "" {
		os.Exit(sandbox.ExitCode(runSimulatedNode(dir)))
	}
	os.Exit(testenv.Main(func() int {
		if os.Getenv(inLabVariable) != "" || testenv.Missing() != nil {
			return m.Run()
		}
		return sandbox.ExitCode(runInLabs(context.Background()))
	}, "torpor", "torpor-guest", "torpor-lab"))
}

// runInLabs shares out the tests that are asked for, and runs the shares side by side.
func runInLabs(ctx context.Context) error {
	flag.Parse()
	value := func(name string) string { return flag.Lookup(name).Value.String() }
	tops := regexp.MustCompile(`/[^|]*`).ReplaceAllString(value("test.run"), "")
	self, err := os.Executable()
	if err != nil {
		return err
	}
	list := exec.CommandContext(ctx, self, "-test.list="+cmp.Or(tops, "."))
	list.Env = append(os.Environ(), inLabVariable+"=1")
	names, err := list.Output()
	if err != nil {
		return err
	}
	shares := map[bool][]string{}
	for name := range strings.FieldsSeq(string(names)) {
		if strings.HasPrefix(name, "Test") {
			shares[apart.MatchString(name)] = append(shares[apart.MatchString(name)], name)
		}
	}
	// The emulated host has one processor, on which two labs do not even start.
	if len(shares) < 2 || value("test.bench") != "" || onCloudHypervisor() {
		err = runInLab(ctx, os.Stdout, self)
	} else {
		without := func(names []string) string {
			return strings.TrimSuffix("-test.skip=^("+strings.Join(names, "|")+")$|"+value("test.skip"), "|")
		}
		var said bytes.Buffer
		second := make(chan error)
		go func() { second <- runInLab(ctx, &said, self, without(shares[false])) }()
		err = errors.Join(runInLab(ctx, os.Stdout, self, without(shares[true])), <-second)
		fmt.Print(&said)
	}

	// The sandbox held nothing but this process and the labs.
	if left, _ := filepath.Glob("/proc/[0-9]*/fd/0"); len(left) != 1 {
		return errors.Join(err, fmt.Errorf("`down` left processes behind: %v", left))
	}
	return err
}

func runInLab(ctx context.Context, out io.Writer, self string, flags ...string) error {
	parent, err := os.MkdirTemp(cmp.Or(os.Getenv("TMPDIR"), "/var/tmp"), "torpor-test-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(parent)
	dir := filepath.Join(parent, "lab")
	env := append(os.Environ(), lab.DirVariable+"="+dir, inLabVariable+"=1", "TORPOR_CLOUD_HYPERVISOR=off")
	if onCloudHypervisor() {
		env = append(env, "TORPOR_CLOUD_HYPERVISOR="+os.Getenv(testenv.CloudHypervisorVariable), "TORPOR_QEMU=off")
	}
	command := func(args ...string) error {
		cmd := exec.CommandContext(ctx, testenv.Program("torpor-lab"), args...)
		cmd.Env = env
		cmd.Stdout, cmd.Stderr = out, out
		return cmd.Run()
	}
	if err := command("up", "--nodes", "2"); err != nil {
		return err
	}
	tested := command(slices.Concat([]string{"run", "--", self}, os.Args[1:], flags)...)
	if err := command("down"); err != nil {
		return err
	}
	if _, err := os.Stat(dir); !errors.Is(err, os.ErrNotExist) {
		return errors.New("`down` left files behind")
	}
	return tested
}
