package cloudhypervisor

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/netwatch/dhcp"
	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm"
)

func TestMain(m *testing.M) { os.Exit(testenv.Main(m.Run, "torpor-guest")) }

var gateway = netip.MustParsePrefix("10.9.0.1/24")

func nic(n byte) vm.NIC {
	return vm.NIC{Tap: fmt.Sprint("tap", n), MAC: net.HardwareAddr{2, 0, 0, 0, 0, n}}
}

// rig is one VM whose files all have fixed names in one directory.
type rig struct {
	testing.TB
	driver *driver
	spec   vm.Spec
	vm     *instance
	// workload is what the guest's agent is to run, if anything.
	workload *guest.Workload
}

func newRig(t testing.TB, binary string) *rig {
	dir := t.TempDir()
	in := func(name string) string { return filepath.Join(dir, name) }
	r := &rig{TB: t, driver: testenv.Value(New(t.Context(), binary))(t).(*driver), spec: vm.Spec{
		Dir: dir, CPUs: 1, MemoryBytes: 160 << 20, MemoryFile: in("memory"), ConsoleLog: in("console"),
		Kernel: in("kernel"), Initramfs: in("initramfs"), Cmdline: guest.DisklessCmdline, Disks: []vm.Disk{{Path: in("disk")}},
	}}
	testenv.Must(t, sparse.Create(in("disk"), 64<<20, func(*os.File) error { return nil }))
	t.Cleanup(func() {
		if left, err := Adopt(context.Background(), dir); err == nil {
			testenv.Must(t, left.Stop(context.Background()))
		}
		if t.Failed() {
			said, _ := os.ReadFile(in("hypervisor.log"))
			t.Logf("the hypervisor said:\n%s\nthe console:\n%s", said, r.console())
		}
	})
	return r
}

func realRig(t testing.TB) *rig {
	r, files := newRig(t, testenv.CloudHypervisor(t)), testenv.BootFiles(t)
	r.must(errors.Join(os.Link(files.Kernel, r.spec.Kernel), os.Link(files.Initramfs, r.spec.Initramfs)))
	return r
}

func (r *rig) must(err error) {
	r.Helper()
	testenv.Must(r, err)
}

func (r *rig) plug(nics ...vm.NIC) {
	b := testenv.Value(bridge.Open("guests", gateway))(r)
	for _, one := range nics {
		r.must(b.Plug(one.Tap))
	}
}

// runs gives the guest a root disk, an address and a shell script to run.
func (r *rig) runs(script string) {
	r.spec.Cmdline, r.spec.NICs = guest.Cmdline, []vm.NIC{nic(1)}
	r.plug(nic(1))
	pool := testenv.Value(dhcp.OpenPool(filepath.Join(r.spec.Dir, "leases"), gateway))(r)
	testenv.Value(pool.Reserve("guest", nic(1).MAC, netip.Addr{}))(r)
	server := testenv.Value(dhcp.Listen("guests", pool, nil))(r)
	go func() { _ = server.Run(r.Context(), slog.New(slog.DiscardHandler)) }()
	root := r.TempDir()
	r.must(errors.Join(sparse.Copy(r.Context(), filepath.Join(root, "busybox"), testenv.Tools(r).Busybox()), os.Chmod(filepath.Join(root, "busybox"), 0o755)))
	r.must(exec.CommandContext(r.Context(), "mke2fs", "-q", "-t", "ext4", "-b", "4096", "-d", root, r.spec.Disks[0].Path).Run())
	r.workload = &guest.Workload{Hostname: "guest", Args: []string{"/busybox", "sh", "-c", "exec >/dev/console 2>&1; " + script}}
}

func (r *rig) keep(started vm.Instance, err error) {
	r.Helper()
	r.must(err)
	r.vm = started.(*instance)
}

func (r *rig) boot() { r.keep(r.driver.Boot(r.Context(), r.spec)) }

// cycle hibernates the VM and restores it, paused.
func (r *rig) cycle() {
	r.Helper()
	testenv.Value(r.vm.Save(r.Context(), r.spec.Dir))(r)
	r.must(r.vm.Stop(r.Context()))
	r.keep(r.driver.Restore(r.Context(), r.spec, vm.Saved{Dir: r.spec.Dir, Platform: r.driver.Platform()}))
}

// bootID waits for the agent of a running guest.
func (r *rig) bootID() (id string) {
	r.Helper()
	ctx, cancel := context.WithTimeout(r.Context(), testenv.Patience)
	var link guest.Link
	var follower sync.WaitGroup
	defer follower.Wait()
	defer cancel()
	ids := make(chan string, 1)
	follower.Go(func() {
		link.Follow(ctx, r.vm.DialAgent, guest.Setup{}, func(status guest.Status) {
			if len(ids) == 0 {
				ids <- status.BootID
			}
		})
	})
	select {
	case id = <-ids:
	case <-ctx.Done():
		r.Fatal("the agent did not answer")
	}
	if r.workload != nil {
		r.must(link.Tell(ctx, guest.Call{Supply: &guest.PodConfig{Container: guest.Container{Workload: r.workload}}}))
	}
	return id
}

func (r *rig) run() string {
	r.Helper()
	r.must(r.vm.Resume(r.Context()))
	return r.bootID()
}

func (r *rig) console() string {
	said, _ := os.ReadFile(r.spec.ConsoleLog)
	return string(said)
}

func (r *rig) awaitConsole(text string) {
	r.Helper()
	testenv.Eventually(r, func() error {
		if !strings.Contains(r.console(), text) {
			return fmt.Errorf("the console does not say %q", text)
		}
		return nil
	})
}

func (r *rig) pid() int {
	return testenv.Value(strconv.Atoi(string(testenv.Value(os.ReadFile(filepath.Join(r.spec.Dir, "pid")))(r))))(r)
}
