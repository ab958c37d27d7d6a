package vmproc

import (
	"errors"
	"os"
	"slices"

	"github.com/torpor/torpor/internal/host/tap"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmproc/jail"
)

// KVMDevice is what a hypervisor needs unless it emulates.
const KVMDevice = "/dev/kvm"

// Admit lets a hypervisor use the disks and boot files of a spec, and returns the spec with the paths that it has for
// them. The memory file is left to the driver.
func Admit(j *jail.Jail, spec vm.Spec) vm.Spec {
	spec.Disks = slices.Clone(spec.Disks)
	for n, disk := range spec.Disks {
		switch {
		case disk.Block:
			spec.Disks[n].Path = j.Device(disk.Path, disk.ReadOnly)
		case disk.ReadOnly:
			spec.Disks[n].Path = j.Share(disk.Path)
		default:
			spec.Disks[n].Path = j.Own(disk.Path)
		}
	}
	for _, path := range []*string{&spec.Firmware, &spec.Kernel, &spec.Initramfs} {
		if *path != "" {
			*path = j.Share(*path)
		}
	}
	return spec
}

// OpenTaps returns a descriptor for each NIC, since a hypervisor may open no tap itself. Release closes those that
// the NICs did not have already.
func OpenTaps(nics ...vm.NIC) (taps []*os.File, release func(), err error) {
	var opened []*os.File
	release = func() {
		for _, file := range opened {
			_ = file.Close() // Nothing was written to it.
		}
	}
	for _, nic := range nics {
		file := nic.Open
		if file == nil {
			var problem error
			file, problem = tap.Open(nic.Tap)
			opened, err = append(opened, file), errors.Join(err, problem)
		}
		taps = append(taps, file)
	}
	if err != nil {
		release()
	}
	return taps, release, err
}
