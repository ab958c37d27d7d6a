package qemu

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmproc"
)

const ramID = "ram"

// arguments builds the command line of a paused VM.
//
// The devices and their order are part of the snapshot format: saved state
// loads only into the same set.
func (d *driver) arguments(spec vm.Spec, p vm.Platform) []string {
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
		"-machine", p.Machine + ",memory-backend=" + ramID + ",sata=off,smbus=off,vmport=off",
		"-accel", accelerator,
		"-cpu", cpu,
		"-smp", strconv.Itoa(spec.CPUs),
		"-m", fmt.Sprintf("%dB", spec.MemoryBytes),
		"-object", fmt.Sprintf("memory-backend-file,id=%s,share=%s,size=%d,mem-path=%s", ramID, share, spec.MemoryBytes, escape(spec.MemoryFile)),
		// Socket paths are relative to the working directory, because they must be short.
		"-qmp", "unix:" + qmpSocket + ",server=on,wait=off",
		"-chardev", "stdio,id=console,signal=off",
		"-serial", "chardev:console",
		"-chardev", "socket,id=agent,server=on,wait=off,path=" + agentSocket,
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
	for n, disk := range spec.Disks {
		access := "discard=unmap"
		if disk.ReadOnly {
			access = "readonly=on"
		}
		args = append(args,
			// With werror=enospc, a write that finds the host's disk full pauses the guest. Without
			// drop-cache=off, a restore would drop the disk from the host's page cache.
			"-drive", fmt.Sprintf("if=none,id=disk%d,format=raw,werror=enospc,%s,file.driver=file,file.drop-cache=off,file.filename=%s", n, access, escape(disk.Path)),
			"-device", fmt.Sprintf("virtio-blk-pci,drive=disk%d", n))
	}
	for n, nic := range spec.NICs {
		tap := "script=no,downscript=no,ifname=" + escape(nic.Tap)
		if nic.Open != nil {
			tap = fmt.Sprint("fd=", vmproc.FirstExtraFD+slices.Index(vmproc.OpenTaps(spec), nic.Open))
		}
		args = append(args,
			"-netdev", fmt.Sprintf("tap,id=net%d,%s", n, tap),
			// The NIC has no boot ROM, because the ROM's size is part of the saved state and differs
			// between QEMU builds.
			"-device", fmt.Sprintf("virtio-net-pci,netdev=net%d,mac=%s,romfile=", n, nic.MAC))
	}
	if spec.Generation {
		args = append(args, "-device", "vmgenid,guid=auto")
	}
	return args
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

// escape doubles commas, so that a value cannot end its QEMU option early.
func escape(value string) string { return strings.ReplaceAll(value, ",", ",,") }
