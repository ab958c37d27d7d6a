package machine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/snapshot/pager"
	"github.com/torpor/torpor/vm"
)

// adopt takes back the hypervisor that an earlier daemon has left. It ends one that the driver cannot
// reach, because its directory is gone, so that no second guest starts on the same disk and address.
func (w *worker) adopt(ctx context.Context, _ spec.Intent) error {
	_ = os.RemoveAll(w.dir().Frozen()) // The next checkpoint tries again.
	if err := w.findInstance(ctx); err != nil {
		return err
	}
	if w.run.instance != nil {
		w.node.damaged.Adopted(w.record().ID)
		return nil
	}
	if err := w.node.damaged.KillUnadopted(ctx, w.record().ID); err != nil {
		return err
	}
	w.seen.presence = lifecycle.Absent
	return nil
}

// findInstance leaves the instance nil if the VM has no hypervisor.
func (w *worker) findInstance(ctx context.Context) error {
	// The earlier daemon may have ended while it held packets back.
	if r := w.record(); w.node.Taps != nil && r.Active() {
		_ = w.node.Taps.OpenGate(r.NIC()) // A tap that is gone, or has no gate, holds nothing back.
	}
	instance, err := w.driver().Adopt(ctx, w.dir().Run())
	if errors.Is(err, vm.ErrAbsent) {
		return nil
	}
	if err != nil {
		return lifecycle.Because(lifecycle.Hypervisor, err)
	}
	w.run.instance = instance
	return nil
}

// build makes a blank VM's disk from its image.
func (w *worker) build(ctx context.Context, in spec.Intent) error {
	dir, wanted := w.dir(), in.Spec
	// A clone that was cut short may have left links to the files of other VMs.
	if err := errors.Join(os.RemoveAll(dir.Data()), os.Mkdir(dir.Data(), 0o700)); err != nil {
		return err
	}
	pulled := false
	config, err := w.node.Images.Make(ctx, image.Request{
		Reference: wanted.Image, Owner: in.Pod.Namespace, Keychains: w.keychains(in), Pull: wanted.Pull,
		Boot: wanted.Boot, HasCommand: wanted.HasCommand, Size: wanted.Size.DiskBytes,
		Disk: dir.File(state.DiskFile), Kernel: dir.File(state.KernelFile), Initramfs: dir.File(state.InitramfsFile),
		Accept: func(config image.Config) error {
			pulled = true
			if !config.FullOS() && !wanted.HasCommand && len(config.Entrypoint)+len(config.Cmd) == 0 {
				return lifecycle.Because(lifecycle.InvalidPod, errors.New("neither it nor the pod gives a command; set the container's command"))
			}
			return lifecycle.Because(lifecycle.InvalidPod, wanted.CheckImage(config))
		},
	})
	if errors.Is(err, image.ErrUnusable) {
		return lifecycle.Because(lifecycle.InvalidPod, err)
	}
	r := w.record()
	// The other containers need not wait for this image. The guest gets it later, as it gets theirs.
	if err != nil && !pulled && ctx.Err() == nil && wanted.SeveralContainers() {
		config, r.Machine.ImageRoot = image.Config{}, image.Redact(wanted.Image)
		err = w.node.Images.MakeEmpty(ctx, dir.File(state.DiskFile), wanted.Size.DiskBytes)
	}
	if err != nil {
		return lifecycle.Because(lifecycle.ImagePull, err)
	}
	if err := durable.Sync(dir.Data()); err != nil {
		return err
	}
	r.Machine.Config, r.Machine.Size = config, wanted.SizeFor(config)
	if err := w.store.Advance(r, lifecycle.Cold); err != nil {
		return err
	}
	if r.Machine.ImageRoot == "" {
		w.events.Normal(in.Pod, "Pulled", "the VM has a disk made from %s", image.Redact(wanted.Image))
	}
	return nil
}

// boot starts a guest from the VM's disk.
func (w *worker) boot(ctx context.Context, in spec.Intent) error {
	if _, err := os.Stat(w.dir().File(state.DiskFile)); errors.Is(err, os.ErrNotExist) {
		return lifecycle.Because(lifecycle.StateLost, fmt.Errorf("the VM's disk is gone (%w); put it back, or replace the pod to start blank", err))
	}
	r, driver := w.record(), w.driver()
	expected := cmp.Or(in.Spec.AskedBackend, r.Machine.Platform.Hypervisor)
	if len(in.Spec.Backends) > 0 {
		driver = w.node.Driver(in.Spec.Backends[0])
	}
	r.Machine = r.Machine.Booting(driver.Platform(), w.node.Boot.Modules != "").Resized(in.Spec)
	r.Machine.Served = r.Machine.Served.With(state.RebootRequest, in.Spec.Reboot)
	if !hasExactly(w.seen.volumes, r.Machine.Disks) {
		// The pod is leaving, and this guest boots only to be saved, so that its own disk can be pushed.
		r.Machine.Disks = nil
	}
	// The files are still a snapshot if the VM's memory has just been given up. Without that memory, nothing that was tracked holds.
	if data := w.dir().Data(); r.Snapshot.ID != "" || r.Used() {
		if err := errors.Join(snapshot.Revoke(data), os.RemoveAll(w.dir().File(state.MemoryFile)), snapshot.Unseal(data)); err != nil {
			return err
		}
	}
	if err := errors.Join(w.placeBootFiles(ctx, r.Machine), w.prepareFirstBoot(ctx, in)); err != nil {
		return err
	}
	if err := w.owner.Take(ctx, in); err != nil {
		return err
	}
	w.history.launch = launch{coldBoot, time.Now()}
	if !r.Used() && r.Machine.MachineID != "" {
		w.history.launch.kind = diskClone
	}
	if err := w.start(ctx, r, in.Spec, func(s vm.Spec) (vm.Instance, error) { return driver.Boot(ctx, s) }); err != nil {
		return err
	}
	if r.Machine.FullOS() {
		w.nameDisks(in.Pod, r.Machine)
	}
	if got := r.Machine.Platform.Hypervisor; expected != "" && expected != got {
		w.events.Normal(in.Pod, "StandIn", "the VM boots under %s in place of %s, as the node's settings have it", got, expected)
	} else {
		w.events.Normal(in.Pod, "Started", "the guest boots under %s with %s", got, r.Machine.Platform.Accelerator)
	}
	return nil
}

// placeBootFiles lets a VM keep the kernel and modules, or the firmware, that it booted with, whatever happens to the node's.
func (w *worker) placeBootFiles(ctx context.Context, machine state.Machine) (err error) {
	switch hypervisor := machine.Platform.Hypervisor; machine.Config.Boot {
	case image.Kernel:
		return nil // The image has brought its own.
	case image.Firmware:
		if w.node.Firmware[hypervisor] == "" {
			return lifecycle.Because(lifecycle.InvalidPod, fmt.Errorf("a disk image needs UEFI firmware, and this node has none for %s; see --%[1]s-firmware", hypervisor))
		}
		return sparse.Copy(ctx, w.dir().File(state.FirmwareFile), w.node.Firmware[hypervisor])
	default:
		for name, from := range w.node.bootFiles(machine) {
			err = errors.Join(err, os.RemoveAll(w.dir().File(name)), os.Link(from, w.dir().File(name)))
		}
		return err
	}
}

// bootFiles has the paths of the node's files that a container guest boots with, by their names in its directory.
func (n *node) bootFiles(machine state.Machine) map[string]string {
	files := map[string]string{state.KernelFile: n.Boot.Kernel, state.InitramfsFile: n.Boot.Initramfs}
	if machine.Modules {
		files[state.ModulesFile] = n.Boot.Modules
	}
	return files
}

// prepareFirstBoot keeps a VM from booting for the first time before everything that its pod names
// exists. It also gives a full-OS guest its cloud-init seed.
func (w *worker) prepareFirstBoot(ctx context.Context, in spec.Intent) error {
	r, seed := w.record(), w.dir().File(state.SeedFile)
	needed := !r.Used() && in.Want == lifecycle.Run
	if r.Machine.FullOS() {
		_, missing := os.Stat(seed)
		// A fork of a running guest still has the seed of its parent.
		needed = missing != nil || !r.Used() || r.Machine.Memory.FirstMAC != ""
	}
	if !needed {
		return nil
	}
	config, err := w.wholePodConfig(ctx, in.Pod, r.Machine)
	if err != nil || !r.Machine.FullOS() {
		return err
	}
	return lifecycle.Because(lifecycle.MissingConfig, image.WriteSeed(seed, config.Seed(r.Machine.HardwareAddr())))
}

// wholePodConfig fails unless everything that the pod names exists, or one of several containers can begin without the rest.
// An address from another DHCP server is not known yet.
func (w *worker) wholePodConfig(ctx context.Context, pod spec.Pod, machine state.Machine) (spec.PodConfig, error) {
	address, err := w.node.Network.Reserve(w.record().NIC(), w.record().Machine.Address)
	if err != nil {
		return spec.PodConfig{}, lifecycle.Because(lifecycle.Network, err)
	}
	config, err := w.node.podConfig.Supply(ctx, pod, cmp.Or(address, netip.IPv4Unspecified()))
	if config.CanBegin() {
		return config, nil
	}
	if err == nil && machine.ImageRoot == "" {
		err = config.WithMainRoot("", machine.Config).Workload.CheckNonRoot()
	}
	return config, lifecycle.Because(lifecycle.MissingConfig, err)
}

// startSaved is start for the memory and device state among the VM's files.
func (w *worker) startSaved(ctx context.Context, r state.Record, wanted spec.VM) error {
	saved := vm.Saved{Dir: w.dir().Data(), Platform: r.Machine.Platform}
	driver := w.node.Driver(saved.Platform.Hypervisor)
	// From here on, the guest may come to rely on this host's processor.
	r.Machine.Platform = driver.Platform().Continuing(saved.Platform)
	r.Machine.Memory.Restored = true
	return w.start(ctx, r, wanted, func(s vm.Spec) (vm.Instance, error) { return driver.Restore(ctx, s, saved) })
}

// start has create make a paused VM, and then stores the stage that lets it run.
func (w *worker) start(ctx context.Context, r state.Record, wanted spec.VM, create func(vm.Spec) (vm.Instance, error)) error {
	room := roomMaker{workers: w.node.workers}
	return w.node.admission.admit(ctx, r, w.othersRun, room.makeRoom, func() error {
		described, address, err := w.prepareHost(r, wanted)
		if err != nil {
			return err
		}
		described, views, err := w.openFiles(ctx, r, wanted, described)
		defer func() {
			for _, view := range views {
				view.Close()
			}
		}()
		if err != nil {
			return err
		}
		keepPagers := w.endPagersAfter(ctx)
		instance, err := create(described)
		keepPagers()
		switch {
		case errors.Is(err, vm.ErrIncompatible):
			return state.CannotResume(err)
		case errors.Is(err, errors.ErrUnsupported):
			return lifecycle.Because(lifecycle.InvalidPod, err)
		case err != nil:
			return lifecycle.Because(lifecycle.Hypervisor, err)
		}
		w.run.gate.Open()
		w.run = run{instance: instance, phase: justWoken}
		// A guest that has only slept has no address to wait for, unless that has changed.
		if !r.Asleep() || address != r.Machine.Address {
			w.run.phase = started
			r.Launched, r.Wait.Since = time.Now(), time.Now()
		}
		r.Machine.MoveTo(address)
		if err := w.store.Advance(r, lifecycle.Live); err != nil {
			// The hypervisor is stopped here, so that it is this step whose failure is shown and backed off.
			return errors.Join(err, w.stopInstance(context.Background(), instance))
		}
		return nil
	})
}

func (w *worker) othersRun() bool {
	return slices.ContainsFunc(w.node.workers.all(), func(other *worker) bool { return other != w && other.mailbox.view().record.Stage == lifecycle.Live })
}

// prepareHost makes the tap, the directory and the cgroup of a hypervisor, and describes all of it but its files.
func (w *worker) prepareHost(r state.Record, wanted spec.VM) (s vm.Spec, address netip.Addr, err error) {
	dir, machine := w.dir(), r.Machine
	nic, address, err := w.connect(r, wanted)
	if err != nil {
		return s, address, err
	}
	if err := os.MkdirAll(dir.Run(), 0o700); err != nil {
		return s, address, err
	}
	group, err := w.node.Cgroups.Ensure(r.ID, hostLimits(machine, wanted))
	if err != nil {
		return s, address, lifecycle.Because(lifecycle.Hypervisor, err)
	}
	nic.Open, err = w.tap.ForHypervisor()
	if err != nil {
		return s, address, err
	}
	s = vm.Spec{
		Dir: dir.Run(), ConsoleLog: dir.Console(), Cgroup: group, Windows: machine.Windows,
		CPUs: machine.Size.CPUs, MemoryBytes: machine.Size.MemoryBytes, HugePages: machine.Size.HugePages,
		MemoryFile: dir.File(state.MemoryFile), CopyOnWrite: machine.Memory.Shared, Balloon: machine.Balloon,
		Cmdline: guest.Cmdline, NICs: []vm.NIC{nic},
	}
	if machine.FullOS() {
		s.Cmdline = guest.FullOSCmdline(wanted.Advice.Hostname, machine.MachineID)
		s.Generation = true
	}
	return s, address, nil
}

// openFiles adds the VM's files and volumes to the description of its hypervisor. The caller closes the views, also after an error.
func (w *worker) openFiles(ctx context.Context, r state.Record, wanted spec.VM, s vm.Spec) (_ vm.Spec, views []pager.View, err error) {
	machine := r.Machine
	// Asking for the remote only if it is needed leaves the pod's credentials alone during a wake from sleep.
	var remote *snapshot.Remote
	if snapshot.IsPartial(w.dir().Data()) {
		remote = w.remote(spec.Intent{Pod: r.Pod, Want: lifecycle.Run, Spec: wanted})
	}
	own, err := pager.Open(ctx, w.dir().Data(), pagedFiles(machine), remote)
	if err != nil {
		return s, nil, err
	}
	views = append(views, own)
	if own.Paged() {
		s.MemoryView = own.Path(state.MemoryFile)
	}
	if machine.Config.Boot == image.Firmware {
		s.Firmware, s.Cmdline = own.Path(state.FirmwareFile), ""
	} else {
		s.Kernel, s.Initramfs = own.Path(state.KernelFile), own.Path(state.InitramfsFile)
	}
	for _, name := range ownDisks(machine) {
		s.Disks = append(s.Disks, vm.Disk{Path: own.Path(name), ReadOnly: state.Immutable(name)})
	}
	for _, claimed := range machine.Disks {
		disk, view, err := w.node.volumes.Disk(ctx, r.ID, claimed)
		views = append(views, view)
		if err != nil {
			return s, views, err
		}
		s.Disks = append(s.Disks, disk)
	}
	return s, views, nil
}

// ownDisks names the disks that are part of the VM's snapshot. Those of its claims come after them.
func ownDisks(machine state.Machine) []string {
	disks := []string{state.DiskFile}
	if machine.Modules {
		disks = append(disks, state.ModulesFile)
	}
	if machine.FullOS() {
		disks = append(disks, state.SeedFile)
	}
	return disks
}
