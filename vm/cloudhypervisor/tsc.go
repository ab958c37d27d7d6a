package cloudhypervisor

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/vm"
)

// These constants come from the kernel's linux/kvm.h.
const (
	kvmCreateVM       = 0xae01
	kvmCheckExtension = 0xae03
	kvmCreateVCPU     = 0xae41
	kvmGetTSCKHz      = 0xaea3
	kvmCapTSCControl  = 60
	// tscTolerancePPM is the difference in frequency that KVM ignores by default.
	tscTolerancePPM = 250
)

// hostTSC describes the time stamp counter that KVM gives to a guest.
type hostTSC struct {
	// kHz is zero if it is not known.
	kHz int
	// scales is true if the CPU can scale the counter to any frequency.
	scales bool
}

// readHostTSC creates a vCPU that never runs, and asks KVM for its TSC frequency.
func readHostTSC() hostTSC {
	ask := func(fd int, request, argument uintptr) (int, bool) {
		for {
			result, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), request, argument)
			if errno != unix.EINTR {
				return int(result), errno == 0
			}
		}
	}
	kvm, err := unix.Open("/dev/kvm", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return hostTSC{}
	}
	defer unix.Close(kvm)
	machine, ok := ask(kvm, kvmCreateVM, 0)
	if !ok {
		return hostTSC{}
	}
	defer unix.Close(machine)
	processor, ok := ask(machine, kvmCreateVCPU, 0)
	if !ok {
		return hostTSC{}
	}
	defer unix.Close(processor)
	kHz, ok := ask(processor, kvmGetTSCKHz, 0)
	if !ok {
		return hostTSC{}
	}
	scales, _ := ask(kvm, kvmCheckExtension, kvmCapTSCControl)
	return hostTSC{kHz, scales > 0}
}

// canRun rejects a saved TSC frequency that KVM would reject. A restore sets the frequency that the
// guest booted with. Without scaling, KVM can make the counter faster than the host's, but not slower.
func (h hostTSC) canRun(savedKHz int) error {
	if h.scales || savedKHz == 0 || savedKHz >= h.kHz*(1e6-tscTolerancePPM)/1e6 {
		return nil
	}
	return fmt.Errorf("%w: saved with a TSC frequency of %d kHz, and this node's processor has %d kHz and cannot scale it down", vm.ErrIncompatible, savedKHz, h.kHz)
}
