package agent

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/guest/container"
)

type mount struct {
	kind, path, options string
}

var (
	kernelMounts = []mount{{"devtmpfs", "/dev", ""}, {"proc", "/proc", ""}, {"sysfs", "/sys", ""}}
	rootMounts   = []mount{{"devpts", "/dev/pts", "ptmxmode=0666,mode=0620,gid=5"}, {"tmpfs", "/dev/shm", "mode=1777"}}
)

func mountAll(mounts []mount) error {
	for _, m := range mounts {
		if err := os.MkdirAll(m.path, 0o755); err != nil {
			return err
		}
		if err := unix.Mount(m.kind, m.path, m.kind, unix.MS_NOSUID, m.options); err != nil {
			return fmt.Errorf("mount %s: %w", m.path, err)
		}
	}
	return nil
}

// PrepareKernel mounts the kernel's file systems and loads the initramfs's drivers.
func PrepareKernel() error {
	if err := mountAll(kernelMounts); err != nil {
		return err
	}
	calmSysmon()
	modules, err := filepath.Glob("/" + guest.ModuleDir + "/*")
	if err != nil {
		return err
	}
	for _, path := range modules {
		image, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		// ENODEV means that the module needs a CPU feature which this guest lacks.
		if err := unix.InitModule(image, ""); err != nil && !errors.Is(err, unix.EEXIST) && !errors.Is(err, unix.ENODEV) {
			return fmt.Errorf("load %s: %w", path, err)
		}
		// Removing the file only frees guest memory, so an error does not matter.
		_ = os.Remove(path)
	}
	return nil
}

// awaitDevice polls find for about two minutes, because devices appear some time after their drivers
// load. It counts polls rather than time, because under Cloud Hypervisor a hibernation during the boot
// would use up any deadline.
func awaitDevice(what string, find func() bool) error {
	const polls = 1400
	poll := backoff.Policy{First: 2 * time.Millisecond, Max: 100 * time.Millisecond}
	for n := range polls {
		if find() {
			return nil
		}
		time.Sleep(poll.Delay(n))
	}
	return fmt.Errorf("%s did not appear; does the kernel have the virtio drivers?", what)
}

// SwitchRoot makes a file system the root of every process.
func SwitchRoot(source, kind string, flags uintptr, options string) error {
	const target = "/next"
	if err := os.Mkdir(target, 0o755); err != nil {
		return err
	}
	if err := unix.Mount(source, target, kind, flags, options); err != nil {
		return fmt.Errorf("mount the new root: %w", err)
	}
	if err := unix.Chdir(target); err != nil {
		return err
	}
	if err := unix.Mount(".", "/", "", unix.MS_MOVE, ""); err != nil {
		return fmt.Errorf("move the new root: %w", err)
	}
	if err := unix.Chroot("."); err != nil {
		return err
	}
	if err := errors.Join(mountAll(kernelMounts), mountAll(rootMounts)); err != nil {
		return err
	}
	for link, fd := range map[string]string{"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"} {
		if err := os.Symlink("/proc/self/fd"+fd, "/dev/"+link); err != nil {
			return err
		}
	}
	// Container images expect generous limits, and to be able to bind any port and to ping as any
	// user.
	return errors.Join(
		unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 1 << 16, Max: 1 << 20}),
		unix.Setrlimit(unix.RLIMIT_NPROC, &unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}),
		os.WriteFile("/proc/sys/fs/file-max", []byte("16777216"), 0),
		os.WriteFile("/proc/sys/net/ipv4/ip_unprivileged_port_start", []byte("0"), 0),
		os.WriteFile("/proc/sys/net/ipv4/ping_group_range", []byte("0 2147483647"), 0))
}

const (
	// diskDir is where the agent mounts the root disk, which is the main container's root.
	diskDir = "/disk"
	// ModuleDisk is the device that package modules reads.
	ModuleDisk = "/dev/vdb"
	// ModprobeName is the name under which the kernel runs the agent's program to load a module.
	ModprobeName = "/modprobe"
)

// onDemandDevices have no node until their module is loaded, and that is loaded when their node is opened.
var onDemandDevices = []struct {
	path         string
	minor, modes uint32
}{
	{"/dev/net/tun", 200, 0o666}, {"/dev/fuse", 229, 0o666}, {"/dev/loop-control", 237, 0o660}, {"/dev/mapper/control", 236, 0o600},
	{"/dev/btrfs-control", 234, 0o660}, {"/dev/autofs", 235, 0o644}, {"/dev/uinput", 223, 0o660}, {"/dev/vhost-net", 238, 0o660},
}

// prepareGuest mounts the root disk, and gives the kernel what containers need of it.
func prepareGuest(rootDevice string) error {
	if err := awaitDevice(rootDevice, func() bool { _, err := os.Stat(rootDevice); return err == nil }); err != nil {
		return err
	}
	// The inode tables are holes in the disk file and already read as zeros, so ext4 need not initialise them.
	if err := errors.Join(os.Mkdir(diskDir, 0o755), unix.Mount(rootDevice, diskDir, "ext4", 0, "noinit_itable")); err != nil {
		return fmt.Errorf("mount the root disk: %w", err)
	}
	// These only add to what a container can do, and fail on a kernel that lacks the feature or has it built in.
	_ = mountAll([]mount{{"mqueue", "/dev/mqueue", ""}})
	for _, device := range onDemandDevices {
		const miscMajor = 10
		_ = os.MkdirAll(filepath.Dir(device.path), 0o755)
		_ = unix.Mknod(device.path, unix.S_IFCHR, int(unix.Mkdev(miscMajor, device.minor)))
		_ = unix.Chmod(device.path, device.modes)
	}
	_ = errors.Join(os.Symlink("/init", ModprobeName), os.WriteFile("/proc/sys/kernel/modprobe", []byte(ModprobeName), 0))
	return container.MountCgroups()
}
