package vmproc_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"

	"github.com/torpor/torpor/internal/host/process"
	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/qemu"
	"github.com/torpor/torpor/vm/vmproc"
)

func TestMain(m *testing.M) { os.Exit(testenv.Main(m.Run)) }

// starter starts a hypervisor whose guest never runs.
type starter func(*testing.T, vm.Spec) <-chan struct{}

func startQEMU(t *testing.T, spec vm.Spec) <-chan struct{} {
	testenv.Tools(t)
	testenv.Must(t, os.WriteFile(spec.Firmware, make([]byte, 64<<10), 0o600))
	instance := testenv.Value(testenv.Value(qemu.New(t.Context(), qemu.Program, qemu.TCG))(t).Boot(t.Context(), spec))(t)
	t.Cleanup(func() { _ = instance.Stop(t.Context()) })
	return instance.Done()
}

// startAsEarlier runs QEMU as the release ba9b68e did: as the daemon's user, with no environment, and with the path of its memory file.
func startAsEarlier(t *testing.T, spec vm.Spec) <-chan struct{} {
	testenv.Tools(t)
	cmd := exec.CommandContext(t.Context(), qemu.Program, "-S", "-nodefaults", "-display", "none", "-machine", "none",
		"-object", "memory-backend-file,id=ram,size=4096,mem-path="+strings.ReplaceAll(spec.MemoryFile, ",", ",,"))
	cmd.Env = []string{}
	input, keyboard, err := pty.Open()
	testenv.Must(t, err)
	defer input.Close()
	defer keyboard.Close()
	process.Pass(cmd, process.LockFD+1, keyboard)
	started := testenv.Value(process.Start(spec.Dir, cmd))(t)
	t.Cleanup(func() { _ = started.Stop(t.Context(), syscall.SIGKILL) })
	testenv.Eventually(t, func() error {
		_, err := os.Stat(spec.MemoryFile)
		return err
	})
	return started.Done()
}

func specIn(t *testing.T, dir string) vm.Spec {
	run, data := filepath.Join(dir, "run"), filepath.Join(dir, "data")
	testenv.Must(t, os.MkdirAll(run, 0o700))
	testenv.Must(t, os.MkdirAll(data, 0o700))
	return vm.Spec{
		Dir: run, ConsoleLog: filepath.Join(run, "console.log"), CPUs: 1, MemoryBytes: 16 << 20,
		MemoryFile: filepath.Join(data, "memory"), Firmware: filepath.Join(data, "firmware"),
	}
}

func findOne(t *testing.T, root, dir, now string, deleted bool) vmproc.Found {
	t.Helper()
	found := testenv.Value(vmproc.Find(root))(t)
	if len(found) != 1 || found[0].Dir != dir || found[0].Now != now || found[0].Deleted != deleted {
		t.Fatalf("found %+v, want one started in %s, now in %q, deleted: %t", found, dir, now, deleted)
	}
	return found[0]
}

func TestAHypervisorIsFoundWhateverBecomesOfItsDirectory(t *testing.T) {
	for name, start := range map[string]starter{
		"started today":                 startQEMU,
		"started by an earlier release": startAsEarlier,
	} {
		t.Run(name, func(t *testing.T) {
			base := t.TempDir()
			root, away := filepath.Join(base, "v,ms"), filepath.Join(base, "away")
			spec := specIn(t, filepath.Join(root, "one"))
			done := start(t, spec)
			neighbour := start(t, specIn(t, filepath.Join(base, "another node", "one")))

			findOne(t, root, spec.Dir, spec.Dir, false)
			link := filepath.Join(base, "link")
			testenv.Must(t, os.Symlink(root, link))
			findOne(t, link, link+"/one/run", link+"/one/run", false)

			testenv.Must(t, os.Rename(filepath.Join(root, "one"), away))
			findOne(t, root, spec.Dir, filepath.Join(away, "run"), false)
			testenv.Must(t, os.RemoveAll(away))
			found := findOne(t, root, spec.Dir, "", true)

			// Simulate a PID that has been reused by another hypervisor.
			reused := found
			reused.PID = testenv.Value(vmproc.Find(filepath.Join(base, "another node")))(t)[0].PID
			testenv.Must(t, reused.Kill(t.Context()))

			testenv.Must(t, found.Kill(t.Context()))
			<-done
			testenv.Must(t, found.Kill(t.Context()))
			if left := testenv.Value(vmproc.Find(root))(t); len(left) > 0 {
				t.Errorf("after the kill: %+v", left)
			}
			select {
			case <-neighbour:
				t.Error("another node's hypervisor was killed")
			default:
			}
		})
	}
}

// Under the systemd unit, the state directory is a mount of its own.
func TestAHypervisorIsFoundAfterItsDirectoryHasLeftItsMount(t *testing.T) {
	testenv.Isolated(t)
	base, root := t.TempDir(), t.TempDir()
	testenv.Must(t, os.Mkdir(filepath.Join(base, "vms"), 0o700))
	testenv.Must(t, syscall.Mount(filepath.Join(base, "vms"), root, "", syscall.MS_BIND, ""))
	t.Cleanup(func() { _ = syscall.Unmount(root, syscall.MNT_DETACH) })
	spec := specIn(t, filepath.Join(root, "one"))
	startAsEarlier(t, spec)

	testenv.Must(t, os.Rename(filepath.Join(base, "vms", "one"), filepath.Join(base, "away")))
	testenv.Must(t, findOne(t, root, spec.Dir, "", false).Kill(t.Context()))
}
