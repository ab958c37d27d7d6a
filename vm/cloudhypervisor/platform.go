package cloudhypervisor

import (
	"context"
	"fmt"
	"os/exec"
	"regexp"
	"strings"

	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmproc"
)

const (
	// supportedMajor is the first release that completes disk writes when it pauses, and the only one
	// that the driver has been tested with.
	supportedMajor = "53"
)

var versionLine = regexp.MustCompile(`^cloud-hypervisor v(\d+\.\d+(\.\d+)?)`)

func major(version string) string {
	number, _, _ := strings.Cut(version, ".")
	return number
}

func checkVersion(version string) error {
	if major(version) != supportedMajor {
		return fmt.Errorf("this is Cloud Hypervisor %.20q; Torpor supports v%s.0 and the later v%[2]s releases", version, supportedMajor)
	}
	return nil
}

func inspect(ctx context.Context, binary string) (p vm.Platform, err error) {
	said, err := exec.CommandContext(ctx, binary, "--version").Output()
	if err != nil {
		return p, fmt.Errorf("%s --version: %w", binary, err)
	}
	version := versionLine.FindSubmatch(said)
	if version == nil {
		return p, fmt.Errorf("%s does not report a Cloud Hypervisor version", binary)
	}
	p = vm.Platform{Hypervisor: Name, Version: string(version[1]), Accelerator: "kvm"}
	if err := checkVersion(p.Version); err != nil {
		return p, fmt.Errorf("%s: %w", binary, err)
	}
	p.AddressBits = min(vmproc.HostAddressBits(), maxAddressBits)
	p.CPU, p.Features, err = vmproc.HostCPU()
	return p, err
}

func (d *driver) CanRestore(saved vm.Platform) error {
	if err := vmproc.Compatible(saved, d.platform); err != nil {
		return err
	}
	if major(saved.Version) != major(d.platform.Version) {
		return vmproc.Differs("version", saved.Version, d.platform.Version)
	}
	return d.tsc.canRun(saved.TSCKHz)
}
