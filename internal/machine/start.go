package machine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"

	"github.com/torpor/torpor/internal/backoff"
	"github.com/torpor/torpor/internal/cgroup"
	"github.com/torpor/torpor/internal/durable"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/vm"
)

const (
	// Killed is the exit code of a command whose VM ended under it.
	Killed = 137
	// A run this long resets the delay between restarts, as on a kubelet.
	healthyRun = 10 * time.Minute
)

var rebootDelay = backoff.Policy{First: time.Second, Max: 5 * time.Minute}

// driver is that of the hypervisor which last ran the machine.
func (w *worker) driver() vm.Driver { return w.Driver(w.record.Machine.Platform.Hypervisor) }

// memoryLimit leaves a hypervisor room beside its guest, since a pod's memory is
// all the guest's. An emulator also keeps translated code.
func memoryLimit(machine identity) int64 {
	overhead := int64(128 << 20)
	if machine.Platform.Accelerator != "kvm" {
		overhead = 384 << 20
	}
	return machine.Size.MemoryBytes + machine.Size.MemoryBytes/64 + overhead
}

func (w *worker) adopt(ctx context.Context, _ Intent) error {
	instance, err := w.driver().Adopt(ctx, w.path(runDir))
	if errors.Is(err, vm.ErrAbsent) {
		w.locked(func() { w.presence = lifecycle.Absent })
		return nil
	} else if err != nil {
		return because(lifecycle.Hypervisor, err)
	}
	w.instance = instance
	return nil
}

func (w *worker) build(ctx context.Context, in Intent) error {
	if err := os.MkdirAll(w.path(dataDir), 0o700); err != nil {
		return err
	}
	var keychains []authn.Keychain
	w.locked(func() { keychains = w.keychains(in) })
	config, err := w.Images.Disk(ctx, in.Spec.Image, in.Spec.Size.DiskBytes, w.path(dataDir, diskFile), keychains...)
	if errors.Is(err, image.ErrUnusable) {
		return because(lifecycle.InvalidPod, err)
	} else if err != nil {
		return because(lifecycle.ImagePull, err)
	}
	if len(in.Spec.workload(config).Args) == 0 {
		return because(lifecycle.InvalidPod, errors.New("neither the image nor the pod gives a command; set the container's command"))
	}
	if err := durable.Sync(w.path(dataDir)); err != nil {
		return err
	}
	r := w.record
	r.Stage, r.Machine.Config = lifecycle.Cold, config
	return w.store(r)
}

func (w *worker) boot(ctx context.Context, in Intent) error {
	if _, err := os.Stat(w.path(dataDir, diskFile)); errors.Is(err, os.ErrNotExist) {
		return because(lifecycle.StateLost, fmt.Errorf("the VM's disk is gone (%w); put it back, or replace the pod to start blank", err))
	}
	// A VM keeps the kernel that it booted with, whatever happens to the node's.
	for name, from := range map[string]string{kernelFile: w.Boot.Kernel, initramfsFile: w.Boot.Initramfs} {
		if err := errors.Join(os.RemoveAll(w.path(dataDir, name)), os.Link(from, w.path(dataDir, name))); err != nil {
			return err
		}
	}
	w.launch = launch{began: time.Now()}
	r, driver := w.record, w.driver()
	if len(in.Spec.Backends) > 0 {
		driver = w.Driver(in.Spec.Backends[0])
	}
	r.Machine.Platform = driver.Platform()
	expected, got := cmp.Or(in.Spec.AskedBackend, w.record.Machine.Platform.Hypervisor), r.Machine.Platform.Hypervisor
	err := w.start(r, in.Spec, func(spec vm.Spec) (vm.Instance, error) { return driver.Boot(ctx, spec) })
	if err == nil && expected != "" && expected != got {
		w.tell(in.Pod, false, "StandIn", "the VM boots under %s in place of %s, as the node's settings have it", got, expected)
	}
	return err
}

func (w *worker) restore(ctx context.Context, in Intent) error {
	if err := w.driver().CanRestore(w.record.Machine.Platform); err != nil {
		return unusable(err)
	}
	if !w.launch.pulled {
		w.launch = launch{began: time.Now(), restored: true}
	}
	if err := snapshot.Unseal(w.path(dataDir)); err != nil {
		return err
	}
	// From here on the guest may come to rely on this host's processor.
	r := w.record
	r.Machine.Platform = w.driver().Platform()
	r.Machine.Platform.Machine = w.record.Machine.Platform.Machine
	err := w.start(r, in.Spec, func(spec vm.Spec) (vm.Instance, error) {
		return w.driver().Restore(ctx, spec, vm.Saved{Dir: w.path(dataDir), Platform: w.record.Machine.Platform})
	})
	if err == nil {
		w.tell(in.Pod, false, "Woken", "the guest continues where it was saved")
	}
	return err
}

// connect gives the machine its address and its tap, or finds them in place.
func (w *worker) connect() (address netip.Addr, tap string, err error) {
	r := w.record
	if address, err = w.Network.Reserve(r.ID, r.Machine.mac(), r.Machine.Address); err == nil {
		tap, err = w.Network.Plug(r.ID)
	}
	return address, tap, because(lifecycle.Network, err)
}

// start creates a paused VM, and then stores the stage that lets it run.
func (w *worker) start(r record, wanted Spec, create func(vm.Spec) (vm.Instance, error)) error {
	address, tap, err := w.connect()
	if err != nil {
		return err
	}
	if err := os.MkdirAll(w.path(runDir), 0o700); err != nil {
		return err
	}
	group, err := w.Cgroups.Ensure(r.ID, cgroup.Limits{MilliCPURequest: wanted.MilliCPURequest, MilliCPULimit: wanted.MilliCPULimit, MemoryBytes: memoryLimit(r.Machine)})
	if err != nil {
		return because(lifecycle.Hypervisor, err)
	}
	w.instance, err = create(vm.Spec{
		Dir: w.path(runDir), ConsoleLog: w.path(runDir, consoleFile), Cgroup: group, HugePages: r.Machine.Size.HugePages,
		CPUs: r.Machine.Size.CPUs, MemoryBytes: r.Machine.Size.MemoryBytes, MemoryFile: w.path(dataDir, memoryFile),
		Kernel: w.path(dataDir, kernelFile), Initramfs: w.path(dataDir, initramfsFile), Cmdline: guest.Cmdline,
		Disks: []vm.Disk{{Path: w.path(dataDir, diskFile)}},
		NICs:  []vm.NIC{{Tap: tap, MAC: r.Machine.mac()}},
	})
	switch {
	case errors.Is(err, vm.ErrIncompatible):
		return unusable(err)
	case errors.Is(err, errors.ErrUnsupported):
		return because(lifecycle.InvalidPod, err)
	case err != nil:
		return because(lifecycle.Hypervisor, err)
	}
	r.Stage, r.Machine.Address, r.Launched, r.Wait.Since = lifecycle.Live, address, time.Now(), time.Now()
	if err := w.store(r); err != nil {
		// Stopped here, so that this step's failure is what is shown and backed off.
		return errors.Join(err, w.instance.Stop(context.Background()))
	}
	w.locked(func() { w.settling = false })
	w.expired = false
	return nil
}

func (w *worker) resume(ctx context.Context, _ Intent) error {
	if err := snapshot.Revoke(w.path(dataDir)); err != nil {
		return err
	}
	return because(lifecycle.Hypervisor, w.instance.Resume(ctx))
}

// recover deals with a hypervisor that ended by itself. The disk is always kept.
func (w *worker) recover(_ context.Context, in Intent) error {
	r := w.record
	problem := lifecycle.Problem{Step: lifecycle.Boot, Reason: lifecycle.VMExited, Message: "the VM ended unexpectedly; its memory is lost and its disk is kept"}
	switch unused := w.checkLocal(); {
	case unused == nil:
		r.Stage, problem.Step, problem.Message = lifecycle.Saved, lifecycle.Restore, "the hypervisor ended before its guest ran; the snapshot is whole"
	case unsure(unused):
		return unused
	case in.Spec.Restart.Restarts(Killed) || in.Want.Leaving():
		// A leaving pod's policy does not speak for its successor.
		r.Stage, r.Restarts, r.Reruns = lifecycle.Cold, r.Restarts+r.Reruns+1, 0
	default:
		r.Stage, r.ExitCode, r.Ended = lifecycle.Finished, Killed, time.Now()
	}
	if err := errors.Join(w.Network.Unplug(r.ID), w.store(r)); err != nil {
		return err
	}
	if time.Since(r.Launched) > healthyRun {
		w.crashes = 0
	}
	w.locked(func() { w.find(in.Pod.UID).since = time.Now() })
	w.fail(in.Pod, problem, rebootDelay.Delay(w.crashes))
	w.crashes++
	return w.shed()
}
