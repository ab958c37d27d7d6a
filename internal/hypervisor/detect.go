package hypervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/torpor/torpor/internal/guest/bootfiles"
	"github.com/torpor/torpor/internal/hypervisor/accel"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/cloudhypervisor"
	"github.com/torpor/torpor/vm/qemu"
)

const (
	// Auto chooses the hypervisor or the accelerator from what works on the host.
	Auto = "auto"
	// Off disables a hypervisor when it is given in place of the program's path.
	Off = "off"
)

// Options are the node's hypervisor settings. Errors from Detect name the matching flags.
type Options struct {
	// CloudHypervisor and QEMU are the paths of the programs. If one is empty, the program is looked
	// up on PATH and need not be installed.
	CloudHypervisor, QEMU string
	Default, Accelerator  string
	StandIn               bool
}

// Host holds what is needed to run test guests.
type Host struct {
	Files bootfiles.Files
	Dir   string
	Log   *slog.Logger
}

// Detect finds out which hypervisors can run guests. It fails if the default one cannot.
func Detect(ctx context.Context, o Options, host Host) (Set, error) {
	emulated, qemuErr := find(o.QEMU, qemu.Program, func(program string) (vm.Driver, error) { return qemu.New(ctx, program, qemu.TCG) })
	if qemuErr != nil && o.QEMU != "" && o.QEMU != Off {
		return Set{}, fmt.Errorf("--qemu (TORPOR_QEMU): %w", qemuErr)
	}
	cloud, cloudErr := find(o.CloudHypervisor, cloudhypervisor.Name, func(program string) (vm.Driver, error) { return cloudhypervisor.New(ctx, program) })
	if cloudErr != nil && o.CloudHypervisor != "" && o.CloudHypervisor != Off {
		return Set{}, fmt.Errorf("--cloud-hypervisor (TORPOR_CLOUD_HYPERVISOR): %w", cloudErr)
	}

	set := Set{StandIn: o.StandIn, Drivers: map[string]vm.Driver{
		qemu.Name: cannotRun(qemu.Name, qemuErr), cloudhypervisor.Name: cannotRun(cloudhypervisor.Name, cloudErr),
	}}
	reasons := map[string]string{}
	// try adds driver to the set if a guest runs under KVM with it. Otherwise it adds fallback, if
	// that is not nil.
	try := func(driver, fallback vm.Driver) error {
		name := driver.Platform().Hypervisor
		verdict, err := host.probe(ctx, o, driver, emulated)
		reasons[name] = verdict.Reason
		switch {
		case verdict.KVM:
			set.Drivers[name] = driver
		case fallback != nil && o.Accelerator != qemu.KVM:
			set.Drivers[name] = fallback
		default:
			set.Drivers[name] = cannotRun(name, errors.New(verdict.Reason))
		}
		return err
	}
	if cloudErr == nil {
		if err := try(cloud, nil); err != nil {
			return Set{}, err
		}
	}
	if qemuErr == nil {
		kvm, err := qemu.New(ctx, cmp.Or(o.QEMU, qemu.Program), qemu.KVM)
		if err == nil {
			err = try(kvm, emulated)
		}
		if err != nil {
			return Set{}, err
		}
	}

	noCloud := set.Problem(cloudhypervisor.Name)
	set.Default = cloudhypervisor.Name
	if o.Default == qemu.Name || noCloud != nil && (o.Default == Auto || o.StandIn) {
		set.Default = qemu.Name
	}
	if set.Problem(set.Default) != nil {
		return Set{}, fmt.Errorf("--backend (TORPOR_BACKEND) is %s and --accelerator (TORPOR_ACCELERATOR) is %s, but: %w",
			o.Default, o.Accelerator, errors.Join(noCloud, set.Problem(qemu.Name)))
	}
	set.Reason = reasons[set.Default]
	return set, nil
}

func find(program, fallback string, open func(string) (vm.Driver, error)) (vm.Driver, error) {
	if program == Off {
		return nil, errors.New("it is turned off")
	}
	return open(cmp.Or(program, fallback))
}

func (h Host) probe(ctx context.Context, o Options, kvm, emulated vm.Driver) (accel.Verdict, error) {
	if o.Accelerator == qemu.TCG {
		return accel.Verdict{Reason: "emulation was asked for with --accelerator"}, nil
	}
	device, err := os.OpenFile("/dev/kvm", os.O_RDWR, 0)
	if err != nil {
		return accel.Verdict{Reason: "KVM is not available: " + err.Error()}, nil //nolint:nilerr // A missing KVM is a verdict, not a failure.
	}
	_ = device.Close()
	name := kvm.Platform().Hypervisor
	return accel.Probe{KVM: kvm, Emulated: emulated, Files: h.Files, Dir: filepath.Join(h.Dir, name), Log: h.Log.With("hypervisor", name)}.Run(ctx)
}
