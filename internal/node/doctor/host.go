package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/base/units"
	"github.com/torpor/torpor/internal/hypervisor"
	"github.com/torpor/torpor/internal/hypervisor/accel"
	"github.com/torpor/torpor/internal/node/config"
	"github.com/torpor/torpor/vm/cloudhypervisor"
	"github.com/torpor/torpor/vm/qemu"
	"github.com/torpor/torpor/vm/vmproc"
)

// zfsMagic is the file system type that statfs gives for ZFS.
const zfsMagic = 0x2fc12fc1

func (d *doctor) checkKernel(ctx context.Context) {
	var host unix.Utsname
	var major, minor int
	_ = unix.Uname(&host) // It cannot fail.
	release := unix.ByteSliceToString(host.Release[:])
	_, _ = fmt.Sscanf(release, "%d.%d", &major, &minor) // A release that does not parse counts as too old.
	if major < 5 || major == 5 && minor < 10 {
		d.fail("kernel", fmt.Errorf("the host runs Linux %s", release), "upgrade to 5.10 or later")
	} else {
		d.pass("kernel", "the host runs Linux %s", release)
	}
	if os.Geteuid() != 0 {
		d.fail("privileges", errors.New("a node needs root, and so do the checks below"), "use sudo")
	}

	var mounted unix.Statfs_t
	where := filepath.Dir(d.CgroupPath())
	err := unix.Statfs(where, &mounted)
	switch {
	case d.Cgroup == hypervisor.Off:
		d.pass("cgroups", "cgroups are turned off")
	case err != nil || mounted.Type != unix.CGROUP2_SUPER_MAGIC:
		d.warn("cgroups", fmt.Errorf("%s is not a cgroup v2 mount, so pods' CPU and memory limits are not enforced", where), "boot with systemd.unified_cgroup_hierarchy=1")
	case d.CgroupPath() == config.FallbackCgroup && unitProperty(ctx, "ActiveState") == "active":
		d.warn("cgroups", errors.New("hypervisors are in a cgroup that systemd has not delegated"),
			"install torpor-vms.service, add Wants=torpor-vms.service to the daemon's unit, and restart the daemon")
	default:
		d.pass("cgroups", "the host uses cgroup v2")
	}
}

func (d *doctor) checkDisk() {
	const move = "set TORPOR_STATE_DIR to a directory on a local disk with ext4 or XFS"
	dir := nearest(d.StateDir)
	var mounted unix.Statfs_t
	size, free, err := sparse.Space(dir)
	err = cmp.Or(err, unix.Statfs(dir, &mounted))
	if err == nil {
		d.scratch, err = os.MkdirTemp(dir, ".torpor-doctor-")
	}
	if err == nil {
		err = sparse.Reserve(filepath.Join(d.scratch, "reserved"), 1<<20)
	}
	room := fmt.Sprintf("%s has %s free, of %s", dir, units.Bytes(free), units.Bytes(size))
	const freeUp = "free some with `torpor snapshot gc --all`, or "
	switch {
	case err != nil:
		d.fail("disk", err, "check its permissions and free space, or "+move)
	case free < 2*d.Defaults.MemoryBytes:
		d.fail("disk", fmt.Errorf("%s, and a VM takes as much as its RAM beside what its disk holds", room), freeUp+move)
	case mounted.Type == unix.TMPFS_MAGIC || mounted.Type == unix.NFS_SUPER_MAGIC:
		d.warn("disk", fmt.Errorf("%s is in memory or on NFS, where VMs are not safe", dir), move)
	case mounted.Type == unix.BTRFS_SUPER_MAGIC || mounted.Type == zfsMagic:
		d.warn("disk", fmt.Errorf("%s is on Btrfs or ZFS, which cannot reserve room for a guest's memory, so a full disk can end guests", dir), move)
	case free < size/10:
		d.warn("disk", errors.New(room), freeUp+"grow the file system")
	default:
		d.pass("disk", "%s", room)
	}
}

// unitProperty asks systemd, which alone knows what the drop-ins of the daemon's unit say. It returns "" if that does not answer.
func unitProperty(ctx context.Context, name string) string {
	output, _ := exec.CommandContext(ctx, "systemctl", "show", "--value", "--property="+name, "torpor").Output()
	return strings.TrimSpace(string(output))
}

// checkUnit checks that systemd lets the daemon write to the state directory.
func (d *doctor) checkUnit(ctx context.Context) {
	if unitProperty(ctx, "ProtectSystem") != "strict" {
		return
	}
	words := strings.Fields(unitProperty(ctx, "ReadWritePaths"))
	coversStateDir := func(word string) bool {
		path := strings.TrimLeft(word, "-+")
		return strings.Contains(path, "/") && strings.HasPrefix(d.StateDir+"/", path+"/")
	}
	if !slices.ContainsFunc(append(words, config.DefaultStateDir), coversStateDir) {
		d.fail("unit", fmt.Errorf("torpor.service may not write to %s", d.StateDir), "make that directory, and with `systemctl edit torpor` add [Service] and ReadWritePaths="+d.StateDir)
	}
}

func (d *doctor) checkGuests(ctx context.Context) {
	if _, err := exec.LookPath("mke2fs"); err != nil {
		d.fail("mke2fs", err, "install e2fsprogs, and have /usr/sbin on PATH")
	}
	quiet := slog.New(slog.DiscardHandler)
	files, err := d.BootFiles(ctx, d.scratch, quiet)
	if err != nil {
		d.fail("guest kernel", err, "install linux-image-cloud-amd64 or linux-image-virtual, or name a kernel in TORPOR_GUEST_KERNEL; keep torpor-guest beside torpor")
		return
	}
	d.pass("guest kernel", "Linux %s has the drivers that guests need", files.Release)

	set, err := hypervisor.Detect(ctx, d.Backends, hypervisor.Host{Files: files, Dir: filepath.Join(d.scratch, "probe"), Log: quiet})
	const getKVM = "turn on virtualisation in the firmware, or nested virtualisation for this VM, and load kvm_intel or kvm_amd"
	fixes := map[string]string{
		cloudhypervisor.Name: "put Cloud Hypervisor v53 on PATH or in TORPOR_CLOUD_HYPERVISOR; it needs KVM. Or set that to off.",
		qemu.Name:            "install qemu-system-x86, or set TORPOR_QEMU to off",
	}
	if err != nil {
		d.fail("hypervisor", err, "install qemu-system-x86 or Cloud Hypervisor v53; for KVM, "+getKVM)
		return
	}
	programs := map[string]string{cloudhypervisor.Name: d.Backends.CloudHypervisor, qemu.Name: d.Backends.QEMU}
	for _, name := range []string{cloudhypervisor.Name, qemu.Name} {
		switch problem := set.Problem(name); {
		case problem == nil:
			d.pass(name, "version %s", set.Driver(name).Platform().Version)
		case programs[name] == hypervisor.Off:
			d.pass(name, "it is turned off")
		default:
			d.warn(name, problem, fixes[name])
		}
	}

	d.checkJail(ctx, set.Driver(set.Default).Platform().Accelerator)
	d.checkMemory()

	// Detection boots a test guest only to try KVM, so an emulated guest is tried here.
	driver := set.Driver(set.Default)
	if driver.Platform().Accelerator == qemu.KVM {
		d.pass("kvm", "%s", set.Reason)
	} else if err := accel.Boot(ctx, driver, files, filepath.Join(d.scratch, "guest")); err != nil {
		d.fail("kvm", fmt.Errorf("%s, and an emulated test guest fails too: %w", set.Reason, err), "try another kernel in TORPOR_GUEST_KERNEL")
	} else {
		d.warn("kvm", fmt.Errorf("%s; an emulated one runs, which is slow", set.Reason), "leave TORPOR_ACCELERATOR at auto, "+getKVM)
	}
}

// checkMemory tries what makes the cost of a hibernation or a wake follow the guest's changes, and not its size.
func (d *doctor) checkMemory() {
	const useUnit = "run the daemon with the capabilities and system calls that the package's torpor.service allows"
	if err := vmproc.CheckPrivateRAM(); err != nil {
		d.warn("guest memory", fmt.Errorf("a guest that changes much memory runs slowly, and each hibernation reads all of it: %w", err), useUnit+", and keep kernel.yama.ptrace_scope below 3")
	} else {
		d.pass("guest memory", "a hibernation reads only what has changed")
	}
	switch err := d.CheckLazyPull(); {
	case !d.LazyPull:
		d.pass("lazy pull", "it is turned off")
	case err != nil:
		d.warn("lazy pull", fmt.Errorf("a guest wakes only once all of its snapshot is on the node: %w", err), "load the kernel module fuse, and "+useUnit)
	default:
		d.pass("lazy pull", "a guest wakes before all of its snapshot is on the node")
	}
}
