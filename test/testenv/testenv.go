// Package testenv gives tests real programs and devices, inside a sandbox with no route out.
// A test that lacks one of them is skipped, or fails under TORPOR_TEST_NO_SKIP, and says what is missing.
package testenv

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/guest/bootfiles"
	"github.com/torpor/torpor/internal/host/process"
	"github.com/torpor/torpor/internal/host/sandbox"
	"github.com/torpor/torpor/internal/lab/tools"
)

const (
	programsVariable = "TORPOR_TEST_PROGRAMS"
	insideVariable   = "TORPOR_TEST_SANDBOX"
	// KVMVariable says that KVM works, and that CloudHypervisorVariable names the binary.
	KVMVariable = "TORPOR_TEST_KVM"
	// CloudHypervisorVariable holds the path of the real binary.
	CloudHypervisorVariable = "TORPOR_TEST_CLOUD_HYPERVISOR"
)

// Patience is the time limit for anything that a test waits for. It is not a speed
// target: it only ends a test that would otherwise hang.
var Patience = patience()

func patience() time.Duration {
	if shorter, err := time.ParseDuration(os.Getenv("TORPOR_TEST_PATIENCE")); err == nil {
		return shorter
	}
	if os.Getenv(KVMVariable) != "" {
		return 10 * time.Minute // The whole host may be emulated.
	}
	return 3 * time.Minute
}

var (
	cache        tools.Cache
	errNoSandbox = errors.New("TestMain does not call testenv.Main")
)

// Main builds the named programs of this module, starts the test program again inside a sandbox,
// and calls run there. If no sandbox can be created, it calls run in this process,
// and Isolated then skips the tests that need one.
func Main(run func() int, programs ...string) int {
	var err error
	cache, err = tools.Open()
	if err == nil {
		err = cache.Activate()
	}
	if err != nil {
		return sandbox.ExitCode(err)
	}
	if os.Getenv(insideVariable) != "" {
		if os.Getpid() == 1 {
			if err := sandbox.Prepare(); err != nil {
				return sandbox.ExitCode(err)
			}
		}
		errNoSandbox = nil
		return run()
	}

	ctx := context.Background()
	if os.Getenv(programsVariable) == "" && len(programs) > 0 {
		dir, err := os.MkdirTemp("", "torpor-programs-")
		defer os.RemoveAll(dir)
		if err := errors.Join(err, os.Setenv(programsVariable, dir), build(ctx, dir, programs)); err != nil {
			return sandbox.ExitCode(err)
		}
	}
	cmd := exec.CommandContext(ctx, "/proc/self/exe", os.Args[1:]...)
	errNoSandbox = sandbox.Check(ctx)
	if errNoSandbox == nil {
		sandbox.Isolate(cmd)
		cmd.Env = append(os.Environ(), insideVariable+"=1")
	} else if line, err := sandbox.Sudo("-n"); err == nil && os.Geteuid() != 0 && exec.CommandContext(ctx, line[0], "-n", "true").Run() == nil {
		cmd = exec.CommandContext(ctx, line[0], line[1:]...)
	} else {
		return run()
	}
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return sandbox.ExitCode(process.RunTied(cmd))
}

func build(ctx context.Context, dir string, programs []string) error {
	cmd := exec.CommandContext(ctx, "go", "build", "-o", dir+"/")
	for _, program := range programs {
		cmd.Args = append(cmd.Args, "github.com/torpor/torpor/cmd/"+program)
	}
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	if said, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", cmd, err, said)
	}
	return nil
}

// Program is the path of a program that Main built.
func Program(name string) string { return filepath.Join(os.Getenv(programsVariable), name) }

// Missing returns the reasons why guests cannot run here, or nil.
func Missing() error { return errors.Join(errNoSandbox, cache.Check()) }

// Isolated ends the test unless it runs in the sandbox. Call it before creating a network link.
func Isolated(t testing.TB) {
	t.Helper()
	Require(t, errNoSandbox)
}

// Tools returns the installed tools, and ends the test if any is missing. Call it before running a guest or another program.
func Tools(t testing.TB) tools.Cache {
	t.Helper()
	Require(t, Missing())
	return cache
}

// Debian returns the files of a full-OS guest, which the test must not change.
func Debian(t testing.TB) tools.System {
	t.Helper()
	return requireSystem(t, Tools(t).Debian)
}

// Workload returns one of the Debian systems that tools.Workloads names, which only root can make.
func Workload(t testing.TB, name string) tools.System {
	t.Helper()
	return requireSystem(t, func() (tools.System, error) { return Tools(t).Workload(name) })
}

func requireSystem(t testing.TB, find func() (tools.System, error)) tools.System {
	t.Helper()
	system, err := find()
	if errors.Is(err, tools.ErrNeedsRoot) {
		Without(t, Root, err.Error())
	}
	Require(t, err)
	return system
}

// OldestRelease returns the directory with the programs of the oldest supported release.
func OldestRelease(t testing.TB) string {
	t.Helper()
	dir, err := Tools(t).OldestRelease()
	if err != nil {
		Without(t, History, err.Error())
	}
	return dir
}

// CloudHypervisor returns the path of the real binary. Only a run on a host where KVM works
// provides it, and the test ends in any other run.
func CloudHypervisor(t testing.TB) string {
	t.Helper()
	if os.Getenv(KVMVariable) == "" {
		Without(t, CloudHypervisorBinary, "missing: Cloud Hypervisor and a host with KVM; `make test-cloud-hypervisor` runs this")
	}
	Tools(t)
	return Value(exec.LookPath(os.Getenv(CloudHypervisorVariable)))(t)
}

// BootFiles packs torpor-guest, which Main must have built, for the real kernel.
func BootFiles(t testing.TB) bootfiles.Files {
	t.Helper()
	kernel, err := Tools(t).Kernel()
	Must(t, err)
	files, err := bootfiles.Build(bootfiles.Sources{Kernel: kernel, Init: Program("torpor-guest")}, t.TempDir())
	Must(t, err)
	return files
}

// Must ends the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Start runs a program until stop is called, or the test ends.
func Start(t testing.TB, cmd *exec.Cmd) (stop func()) {
	t.Helper()
	Must(t, cmd.Start())
	stop = sync.OnceFunc(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	t.Cleanup(stop)
	return stop
}

// Eventually waits until check succeeds, and reports its last error if it never does.
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	var last error
	poll := backoff.Policy{First: 5 * time.Millisecond, Max: 200 * time.Millisecond}
	timedOut := poll.Until(ctx, func() (bool, error) {
		last = check()
		return last == nil, nil
	})
	if timedOut != nil {
		t.Fatalf("after %s: %v", Patience, last)
	}
}

// Value returns what a call that must not fail returned: Value(os.ReadFile(path))(t).
func Value[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		Must(t, err)
		return value
	}
}

// Refused checks that err is an error whose text has every one of the given parts.
func Refused(t testing.TB, err error, parts ...string) {
	t.Helper()
	if err == nil {
		t.Fatalf("no error, want one that says %q", parts)
	}
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			t.Fatalf("the error %q does not say %q", err, part)
		}
	}
}

// Flip inverts one byte of a file, and advances the file's modification time as a later write would.
func Flip(t testing.TB, path string, offset int64) {
	t.Helper()
	f, b := Value(os.OpenFile(path, os.O_RDWR, 0))(t), []byte{0}
	defer f.Close()
	before := Value(f.Stat())(t).ModTime()
	Value(f.ReadAt(b, offset))(t)
	Value(f.WriteAt([]byte{^b[0]}, offset))(t)
	Must(t, os.Chtimes(path, time.Time{}, before.Add(time.Second)))
}

// SmallDisk returns a directory on a file system of its own, of the given size.
func SmallDisk(t testing.TB, bytes int64) string {
	t.Helper()
	Isolated(t)
	dir := t.TempDir()
	Must(t, syscall.Mount("tmpfs", dir, "tmpfs", 0, fmt.Sprint("size=", bytes)))
	t.Cleanup(func() { _ = syscall.Unmount(dir, syscall.MNT_DETACH) })
	return dir
}
