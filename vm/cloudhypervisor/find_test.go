package cloudhypervisor

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/creack/pty"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/host/process"
	"github.com/torpor/torpor/internal/host/unixsock"
	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmproc"
)

// A hypervisor of an earlier release has no environment and no jail, and no path on its command line.
func TestAHypervisorOfAnEarlierReleaseIsFoundAfterItsDirectoryHasMoved(t *testing.T) {
	binary, base, mount := testenv.CloudHypervisor(t), t.TempDir(), t.TempDir()
	state := filepath.Join(base, "state")
	testenv.Must(t, errors.Join(
		os.MkdirAll(state+"/vms/one/run/"+workDir, 0o700), os.Mkdir(state+"/vms/one/data", 0o700),
		// Under the systemd unit, the state directory is a mount of its own.
		syscall.Mount(state, mount, "", syscall.MS_BIND, "")))
	t.Cleanup(func() { _ = syscall.Unmount(mount, syscall.MNT_DETACH) })

	root := mount + "/vms"
	run, data := root+"/one/run", root+"/one/data"
	spec := vm.Spec{
		Dir: run, ConsoleLog: run + "/console.log", CPUs: 1, MemoryBytes: 160 << 20,
		MemoryFile: data + "/memory", Firmware: data + "/firmware", Disks: []vm.Disk{{Path: data + "/disk"}},
	}
	testenv.Must(t, errors.Join(os.WriteFile(spec.Firmware, greeter(), 0o600), sparse.Create(data+"/disk", 1<<20, func(*os.File) error { return nil })))
	testenv.Must(t, errors.Join(sparse.Reserve(spec.MemoryFile, spec.MemoryBytes), os.Symlink(spec.MemoryFile, run+"/memory.link")))
	cmd := exec.CommandContext(t.Context(), binary, "--api-socket", "path="+apiSocket)
	cmd.Dir, cmd.Env = filepath.Join(run, workDir), []string{}
	input, keyboard, err := pty.Open()
	testenv.Must(t, err)
	defer input.Close()
	defer keyboard.Close()
	process.Pass(cmd, process.LockFD+1, keyboard)
	started := testenv.Value(process.Start(run, cmd))(t)
	t.Cleanup(func() { _ = started.Stop(t.Context(), syscall.SIGKILL) })
	api := client{unixsock.Transport(filepath.Join(cmd.Dir, apiSocket))}
	testenv.Eventually(t, func() error { return put(t.Context(), api, "vm.create", configure(spec)) })

	findOne := func(now string) vmproc.Found {
		t.Helper()
		found := testenv.Value(vmproc.Find(root))(t)
		if len(found) != 1 || found[0].Dir != run || found[0].Now != now {
			t.Fatalf("found %+v, want one that is now in %q", found, now)
		}
		return found[0]
	}
	findOne(run)
	testenv.Must(t, os.Rename(state+"/vms/one", state+"/aside"))
	findOne(mount + "/aside/run")
	testenv.Must(t, os.Rename(state+"/aside", base+"/away"))
	testenv.Must(t, findOne("").Kill(t.Context()))
	<-started.Done()
}
