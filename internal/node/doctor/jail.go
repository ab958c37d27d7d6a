package doctor

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/torpor/torpor/vm/qemu"
	"github.com/torpor/torpor/vm/vmproc"
	"github.com/torpor/torpor/vm/vmproc/jail"
)

// checkJail says how well hypervisors are confined.
func (d *doctor) checkJail(ctx context.Context, accelerator string) {
	const check = "confinement"
	noUsers := jail.CheckUsers(qemu.Devices(accelerator)...)
	if allowed := unitProperty(ctx, "CapabilityBoundingSet"); allowed != "" && (!strings.Contains(allowed, "cap_setuid") || !strings.Contains(allowed, "cap_setgid")) {
		noUsers = errors.New("torpor.service lacks CAP_SETUID or CAP_SETGID")
	}
	running, _ := vmproc.Find(d.VMDir()) // Without a list of processes, no guest has booted either.
	var privileged int
	for _, found := range running {
		if !jail.IsUser(found.User) {
			privileged++
		}
	}
	switch noLandlock := jail.CheckLandlock(); {
	case noUsers != nil:
		d.warn(check, fmt.Errorf("hypervisors run as the daemon's user, because %w", noUsers),
			"install the torpor.service of this release, and let a group use /dev/kvm, as udev does")
	case privileged > 0:
		d.warn(check, fmt.Errorf("%d hypervisors still run as the daemon's user", privileged), "let every user run the hypervisor's program, and hibernate and wake each running pod once")
	case noLandlock != nil:
		d.warn(check, fmt.Errorf("hypervisors can read the host's public files, because %w", noLandlock), "upgrade the kernel, or add landlock to lsm= on its command line")
	default:
		d.pass(check, "each hypervisor has a user of its own, and can open only its VM's files")
	}
}
