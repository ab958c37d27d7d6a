// Package test drives a lab of two nodes through the commands that its users have.
//
// Faults hit the whole lab, so the tests run one after another.
package test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/internal/sandbox"
	"github.com/torpor/torpor/internal/testenv"
)

const inLabVariable = "TORPOR_TEST_LAB"

// onCloudHypervisor says which of the two hypervisors the nodes have.
func onCloudHypervisor() bool { return os.Getenv(testenv.KVMVariable) != "" }

func TestMain(m *testing.M) {
	os.Exit(testenv.Main(func() int {
		if os.Getenv(inLabVariable) != "" || testenv.Missing() != nil {
			return m.Run()
		}
		return sandbox.ExitCode(runInLab(context.Background()))
	}, "torpor", "torpor-guest", "torpor-lab"))
}

func runInLab(ctx context.Context) error {
	self, selfErr := os.Executable()
	parent, parentErr := os.MkdirTemp(cmp.Or(os.Getenv("TMPDIR"), "/var/tmp"), "torpor-test-")
	defer os.RemoveAll(parent)
	if err := errors.Join(selfErr, parentErr); err != nil {
		return err
	}
	dir := filepath.Join(parent, "lab")
	env := append(os.Environ(), lab.DirVariable+"="+dir, inLabVariable+"=1", "TORPOR_CLOUD_HYPERVISOR=off")
	if onCloudHypervisor() {
		env = append(env, "TORPOR_CLOUD_HYPERVISOR="+os.Getenv(testenv.CloudHypervisorVariable), "TORPOR_QEMU=off")
	}
	command := func(args ...string) error {
		cmd := exec.CommandContext(ctx, testenv.Program("torpor-lab"), args...)
		cmd.Env = env
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		return cmd.Run()
	}
	if err := command("up", "--nodes", "2"); err != nil {
		return err
	}
	tested := command(append([]string{"run", "--", self}, os.Args[1:]...)...)
	if err := command("down"); err != nil {
		return err
	}

	// The sandbox held nothing but this process and the lab.
	left, err := filepath.Glob("/proc/[0-9]*/fd/0")
	if _, dirErr := os.Stat(dir); err != nil || len(left) != 1 || !errors.Is(dirErr, os.ErrNotExist) {
		return fmt.Errorf("`down` left files or processes behind: %v", left)
	}
	return tested
}
