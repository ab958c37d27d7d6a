package qemu

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/vm"
)

const ramID = "ram"

// descriptors are the numbers under which QEMU inherits its listening sockets and its taps.
type descriptors struct {
	monitor, agent int
	taps           []int
}

// arguments builds the command line of a paused VM. The spec has the paths by which QEMU opens its files.
//
// The devices and their order are part of the snapshot format: saved state
// loads only into the same set.
func (d *driver) arguments(spec vm.Spec, p vm.Platform, fds descriptors) []string {
	cpu, accelerator := emulatedCPU, d.emulator()
	if p.Accelerator == KVM {
		cpu, accelerator = "host", KVM
	}
	share := "on"
	if spec.CopyOnWrite {
		share = "off"
	}
	args := []string{
		"-S", "-nodefaults", "-no-user-config", "-display", "none",
		// QEMU exits when the guest reboots or panics, so that the daemon notices.
		"-no-reboot",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny",
		"-machine", p.Machine + ",memory-backend=" + ramID + ",sata=off,smbus=off,vmport=off,mem-merge=off",
		"-accel", accelerator,
		"-cpu", cpu,
		"-smp", strconv.Itoa(spec.CPUs),
		"-m", fmt.Sprintf("%dB", spec.MemoryBytes),
		"-object", fmt.Sprintf("memory-backend-file,id=%s,share=%s,size=%d,mem-path=%s", ramID, share, spec.MemoryBytes, spec.MemoryFile),
		"-chardev", fmt.Sprint("socket,id=monitor,server=on,wait=off,fd=", fds.monitor),
		"-mon", "chardev=monitor,mode=control",
		"-chardev", "stdio,id=console,signal=off",
		"-serial", "chardev:console",
		"-chardev", fmt.Sprint("socket,id=agent,server=on,wait=off,fd=", fds.agent),
		"-device", "virtio-serial-pci,max_ports=4",
		"-device", "virtserialport,chardev=agent,name=" + guest.PortName,
		"-device", "virtio-rng-pci",
	}
	if spec.Firmware != "" {
		// Firmware loaded as a ROM keeps no variables, so it starts the first disk's default boot
		// loader.
		args = append(args, "-bios", spec.Firmware)
	} else {
		args = append(args, "-kernel", spec.Kernel, "-initrd", spec.Initramfs, "-append", spec.Cmdline)
	}
	// Disks with a serial number come last, so that the NIC has the same slot, and so the same name, however many there are.
	var last []string
	for n, disk := range spec.Disks {
		if disk.Serial == "" {
			args = append(args, diskArguments(n, disk)...)
		} else {
			last = append(last, diskArguments(n, disk)...)
		}
	}
	for n, nic := range spec.NICs {
		args = append(args,
			"-netdev", fmt.Sprintf("tap,id=net%d,fd=%d", n, fds.taps[n]),
			// The NIC has no boot ROM, because the ROM's size is part of the saved state and differs
			// between QEMU builds.
			"-device", fmt.Sprintf("virtio-net-pci,netdev=net%d,mac=%s,romfile=", n, nic.MAC))
	}
	if spec.Generation {
		args = append(args, "-device", "vmgenid,guid=auto")
	}
	if spec.Balloon {
		// Without page-poison, a guest that counts on the content of its free pages reports none.
		args = append(args, "-device", "virtio-balloon-pci,free-page-reporting=on,page-poison=off")
	}
	return append(args, last...)
}

func diskID(index int) string { return fmt.Sprint("disk", index) }

func diskArguments(index int, disk vm.Disk) []string {
	access, kind, device := "discard=unmap", "file", "virtio-blk-pci,drive="+diskID(index)
	if disk.ReadOnly {
		access = "readonly=on"
	}
	if disk.Block {
		kind = "host_device"
	}
	if disk.Serial != "" {
		device += ",serial=" + strings.ReplaceAll(disk.Serial, ",", ",,")
	}
	// With werror=enospc, a write that finds the host's disk full pauses the guest. Without
	// drop-cache=off, a restore would drop the disk from the host's page cache.
	drive := fmt.Sprintf("if=none,id=%s,format=raw,werror=enospc,%s,file.driver=%s,file.drop-cache=off,file.filename=%s", diskID(index), access, kind, disk.Path)
	return []string{"-drive", drive, "-device", device}
}

// emulator returns the options for TCG. They limit the cache of translated code, which can otherwise
// take a gigabyte for each guest.
func (d *driver) emulator() string {
	const options = TCG + ",tb-size=128"
	var major, minor int
	// Before QEMU 8.1, multi-threaded TCG can run stale code while a kernel patches itself, which
	// makes the guest panic.
	if _, err := fmt.Sscanf(d.platform.Version, "%d.%d", &major, &minor); err != nil || major*100+minor < 801 {
		return options + ",thread=single"
	}
	return options
}
