package machine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/host/cgroup"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/vm"
)

// driver is that of the hypervisor which last ran the machine.
func (w *worker) driver() vm.Driver { return w.Driver(w.record.Machine.Platform.Hypervisor) }

func (w *worker) adopt(ctx context.Context, _ Intent) error {
	w.openAbandonedGate()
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
	// A clone that was cut short has left links to others' files.
	if err := errors.Join(os.RemoveAll(w.path(dataDir)), os.Mkdir(w.path(dataDir), 0o700)); err != nil {
		return err
	}
	spec := in.Spec
	request := image.Request{
		Reference: spec.Image, Owner: in.Pod.Namespace, Pull: spec.Pull, Boot: spec.Boot, HasCommand: spec.HasCommand, Size: spec.Size.DiskBytes,
		Disk: w.path(dataDir, diskFile), Kernel: w.path(dataDir, kernelFile), Initramfs: w.path(dataDir, initramfsFile),
		Accept: func(config image.Config) error {
			if !config.System() && !spec.HasCommand && len(config.Entrypoint)+len(config.Cmd) == 0 {
				return because(lifecycle.InvalidPod, errors.New("neither it nor the pod gives a command; set the container's command"))
			}
			return because(lifecycle.InvalidPod, spec.suits(config))
		},
	}
	w.locked(func() { request.Keychains = w.keychains(in) })
	config, err := w.Images.Make(ctx, request)
	if errors.Is(err, image.ErrUnusable) {
		return because(lifecycle.InvalidPod, err)
	} else if err != nil {
		return because(lifecycle.ImagePull, err)
	}
	if err := durable.Sync(w.path(dataDir)); err != nil {
		return err
	}
	r := w.record
	r.Stage, r.Machine.Config = lifecycle.Cold, config
	if err = w.store(r); err == nil {
		w.tell(in.Pod, false, "Pulled", "the VM has a disk made from %s", image.Redact(spec.Image))
	}
	return err
}

func (w *worker) boot(ctx context.Context, in Intent) error {
	if _, err := os.Stat(w.path(dataDir, diskFile)); errors.Is(err, os.ErrNotExist) {
		return because(lifecycle.StateLost, fmt.Errorf("the VM's disk is gone (%w); put it back, or replace the pod to start blank", err))
	}
	r, driver := w.record, w.driver()
	if len(in.Spec.Backends) > 0 {
		driver = w.Driver(in.Spec.Backends[0])
	}
	r.Machine.Platform, r.Machine.Address, r.Machine.Memory = driver.Platform().Booting(r.Machine.Windows), netip.Addr{}, memory{}
	if err := errors.Join(w.placeBootFiles(ctx, r.Machine), w.prepare(ctx, in)); err != nil {
		return err
	}
	if taken, err := w.take(ctx, in); !taken {
		return err
	}
	w.launch = launch{began: time.Now(), cloned: !r.used() && r.Machine.MachineID != ""}
	expected, got := cmp.Or(in.Spec.AskedBackend, w.record.Machine.Platform.Hypervisor), r.Machine.Platform.Hypervisor
	err := w.start(ctx, r, in.Spec, func(spec vm.Spec) (vm.Instance, error) { return driver.Boot(ctx, spec) })
	if err == nil && expected != "" && expected != got {
		w.tell(in.Pod, false, "StandIn", "the VM boots under %s in place of %s, as the node's settings have it", got, expected)
	} else if err == nil {
		w.tell(in.Pod, false, "Started", "the guest boots under %s with %s", got, r.Machine.Platform.Accelerator)
	}
	return err
}

// placeBootFiles lets a VM keep what it booted with, whatever happens to the node's.
func (w *worker) placeBootFiles(ctx context.Context, machine identity) (err error) {
	switch hypervisor := machine.Platform.Hypervisor; machine.Config.Boot {
	case image.Kernel:
	case image.Firmware:
		if w.Firmware[hypervisor] == "" {
			return because(lifecycle.InvalidPod, fmt.Errorf("a disk image needs UEFI firmware, and this node has none for %s; see --%[1]s-firmware", hypervisor))
		}
		err = sparse.Copy(ctx, w.path(dataDir, firmwareFile), w.Firmware[hypervisor])
	default:
		for name, from := range map[string]string{kernelFile: w.Boot.Kernel, initramfsFile: w.Boot.Initramfs} {
			err = errors.Join(err, os.RemoveAll(w.path(dataDir, name)), os.Link(from, w.path(dataDir, name)))
		}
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
	if taken, err := w.take(ctx, in); !taken {
		return err
	}
	err := w.startOwn(ctx, in.Spec)
	if err == nil {
		w.tell(in.Pod, false, "Woken", "the guest continues where it was saved")
	}
	return err
}

// startOwn is startSaved for the snapshot that the record names.
func (w *worker) startOwn(ctx context.Context, wanted Spec) error {
	if err := snapshot.Unseal(w.path(dataDir)); err != nil {
		return err
	}
	r := w.record
	r.Machine.Memory.Borrowed = false
	return w.startSaved(ctx, r, wanted)
}

// startSaved is start for the memory and device state among the machine's files.
func (w *worker) startSaved(ctx context.Context, r record, wanted Spec) error {
	saved := vm.Saved{Dir: w.path(dataDir), Platform: r.Machine.Platform}
	driver := w.Driver(saved.Platform.Hypervisor)
	// From here on the guest may come to rely on this host's processor.
	r.Machine.Platform, r.Machine.Memory.Restored = driver.Platform().Continuing(saved.Platform), true
	return w.start(ctx, r, wanted, func(spec vm.Spec) (vm.Instance, error) { return driver.Restore(ctx, spec, saved) })
}

// connect gives the machine its card and its address, or finds them in place.
func (w *worker) connect(r record, wanted Spec) (nic vm.NIC, address netip.Addr, err error) {
	nic.MAC, nic.FirstMAC = r.Machine.mac(), r.Machine.firstMAC()
	if address, err = w.Network.Reserve(r.card(), r.Machine.Address); err == nil {
		nic.Tap, err = w.Network.Plug(r.card(), address)
	}
	// A pod that is gone has no spec, and the last advice stands.
	if advice := wanted.Advice; err == nil && r.Machine.Config.System() && advice.Hostname != "" {
		advice.Renew = systemRenewal
		err = w.Network.Advise(r.card(), advice)
	}
	return nic, address, because(lifecycle.Network, err)
}

// describe leaves out the card and the cgroup.
func (w *worker) describe(machine identity, wanted Spec) vm.Spec {
	spec := vm.Spec{
		Dir: w.path(runDir), ConsoleLog: w.path(runDir, consoleFile), HugePages: machine.Size.HugePages, Windows: machine.Windows, CopyOnWrite: machine.Memory.Borrowed,
		CPUs: machine.Size.CPUs, MemoryBytes: machine.Size.MemoryBytes, MemoryFile: w.path(dataDir, memoryFile),
		Kernel: w.path(dataDir, kernelFile), Initramfs: w.path(dataDir, initramfsFile), Cmdline: guest.Cmdline,
		Disks: []vm.Disk{{Path: w.path(dataDir, diskFile)}},
	}
	if machine.Config.System() {
		spec.Cmdline, spec.Generation, spec.Disks = guest.SystemCmdline(wanted.Advice.Hostname, machine.MachineID), true, append(spec.Disks, vm.Disk{Path: w.path(dataDir, seedFile)})
	}
	if machine.Config.Boot == image.Firmware {
		spec.Firmware, spec.Kernel, spec.Initramfs, spec.Cmdline = w.path(dataDir, firmwareFile), "", "", ""
	}
	return spec
}

// start creates a paused VM, and then stores the stage that lets it run.
func (w *worker) start(ctx context.Context, r record, wanted Spec, create func(vm.Spec) (vm.Instance, error)) (err error) {
	done, err := w.admit(ctx, r.Machine)
	if err != nil {
		return err
	}
	defer func() {
		if done(); err != nil {
			w.locked(func() { w.arrival = arrival{} })
		}
	}()
	nic, address, err := w.connect(r, wanted)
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
	if w.hold != nil {
		if nic.Open, err = w.hold.Tap(); err != nil {
			return because(lifecycle.Network, err)
		}
	}
	spec := w.describe(r.Machine, wanted)
	spec.Cgroup, spec.NICs = group, []vm.NIC{nic}
	w.instance, err = create(spec)
	switch {
	case errors.Is(err, vm.ErrIncompatible):
		return unusable(err)
	case errors.Is(err, errors.ErrUnsupported):
		return because(lifecycle.InvalidPod, err)
	case err != nil:
		return because(lifecycle.Hypervisor, err)
	}
	// A guest that has only slept has no address to wait for, unless that has changed.
	roused := r.asleep() && address == r.Machine.Address
	if r.Machine.moveTo(address); !roused {
		r.Launched, r.Wait.Since = time.Now(), time.Now()
	}
	r.Stage = lifecycle.Live
	w.locked(func() { w.settling, w.roused = roused, roused })
	if err := w.store(r); err != nil {
		// Stopped here, so that this step's failure is what is shown and backed off.
		return errors.Join(err, w.instance.Stop(context.Background()))
	}
	w.expired = false
	return nil
}
