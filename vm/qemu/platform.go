package qemu

import (
	"context"
	"fmt"
	"os/exec"
	"regexp"
	"slices"
	"strconv"

	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmproc"
)

const (
	// oldestMajor is the first QEMU release that has every option which the driver uses.
	oldestMajor = 6
	// emulatedCPU is a named model, so it means the same in every QEMU release.
	// It covers x86-64-v2, which current distributions need.
	emulatedCPU = "Westmere"
)

var (
	versionLine = regexp.MustCompile(`version ((\d+)\.\d+\.\d+)`)
	// Only versioned machine types keep their saved state loadable across releases. QEMU lists the
	// newest first.
	boardLine = regexp.MustCompile(`(?m)^pc-q35-\d+\.\d+\b`)
)

// inspect returns the platform of new VMs, and every machine type that the binary offers.
func inspect(ctx context.Context, binary, accelerator string) (vm.Platform, []string, error) {
	p := vm.Platform{Hypervisor: Name, Accelerator: accelerator, CPU: emulatedCPU}
	switch accelerator {
	case TCG:
	case KVM:
		var err error
		p.CPU, p.Features, err = vmproc.HostCPU()
		if err != nil {
			return p, nil, err
		}
		// The TSC frequency is left out, because QEMU restores a guest at whatever frequency the host
		// has.
		p.AddressBits = vmproc.HostAddressBits()
	default:
		return p, nil, fmt.Errorf("accelerator %q is neither %s nor %s", accelerator, KVM, TCG)
	}

	out, err := exec.CommandContext(ctx, binary, "--version").Output()
	if err != nil {
		return p, nil, fmt.Errorf("%s --version: %w", binary, err)
	}
	version := versionLine.FindStringSubmatch(string(out))
	if version == nil {
		return p, nil, fmt.Errorf("%s does not report a QEMU version", binary)
	}
	p.Version = version[1]
	if major, _ := strconv.Atoi(version[2]); major < oldestMajor {
		return p, nil, fmt.Errorf("%s is QEMU %s; Torpor needs %d.0 or later", binary, p.Version, oldestMajor)
	}

	out, err = exec.CommandContext(ctx, binary, "-machine", "help").Output()
	if err != nil {
		return p, nil, fmt.Errorf("%s -machine help: %w", binary, err)
	}
	boards := boardLine.FindAllString(string(out), -1)
	if len(boards) == 0 {
		return p, nil, fmt.Errorf("%s has no q35 machine; Torpor needs qemu-system-x86_64", binary)
	}
	p.Machine = boards[0]
	return p, boards, nil
}

func (d *driver) CanRestore(saved vm.Platform) error {
	here := d.platform
	switch err := vmproc.Compatible(saved, here); {
	case err != nil:
		return err
	case saved.CPU != here.CPU:
		// QEMU does not check that a guest can continue on another CPU model.
		return vmproc.Differs("processor", saved.CPU, here.CPU)
	case !slices.Contains(d.machines, saved.Machine):
		// This check also keeps arbitrary text in a snapshot from reaching QEMU's command line.
		return vmproc.Differs("machine type", saved.Machine, here.Machine)
	default:
		return nil
	}
}
