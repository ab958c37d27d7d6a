// Package cloudhypervisor runs VMs under stock Cloud Hypervisor, over its REST API.
package cloudhypervisor

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/torpor/torpor/internal/host/unixsock"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmproc"
	"github.com/torpor/torpor/vm/vmproc/jail"
)

// Name identifies this driver in vm.Platform.Hypervisor.
const Name = "cloud-hypervisor"

// These files are in a VM's directory. The hypervisor may write only below workDir, so it cannot
// replace the others with links.
const (
	workDir    = "vmm"
	eventsFile = "events.json"
	// pausingFile exists from the moment a pause is requested until the pause has succeeded.
	pausingFile = "pausing"
)

// These files are in workDir.
const (
	apiSocket   = "api.sock"
	vsockSocket = "vsock.sock"
	// payloadLink points to the kernel or firmware while the VM boots, and is then removed. The
	// hypervisor has no option to exit when its guest reboots, but it does exit when it cannot read
	// that file again.
	payloadLink = "payload"
	exchangeDir = "snapshot"
	// exchangeURL is relative, because the hypervisor cannot enter the directories above its own.
	exchangeURL = "file://" + exchangeDir
)

// The hypervisor writes the first three files as its snapshot. The driver keeps only the device state,
// under the name stateFile.
const (
	snapshotConfigFile = "config.json"
	snapshotStateFile  = "state.json"
	snapshotMemoryFile = "memory-ranges"
	stateFile          = "cloud-hypervisor.state"
)

type driver struct {
	binary   string
	platform vm.Platform
	// devices are those that the hypervisor may open.
	devices []string
	tsc     hostTSC
	// privateRAM is true if guests get vmproc.Launch.PrivateRAM.
	privateRAM bool
	// connect returns a transport to the API socket at path.
	connect func(path string) http.RoundTripper
}

// New returns a driver for the given binary, if its version is supported. It does not check that KVM
// works, because only running a guest can prove that.
func New(ctx context.Context, binary string) (vm.Driver, error) {
	path, err := exec.LookPath(binary)
	if err == nil {
		path, err = filepath.Abs(path)
	}
	if err != nil {
		return nil, fmt.Errorf("find Cloud Hypervisor: %w", err)
	}
	d := &driver{binary: path, devices: []string{vmproc.KVMDevice}, connect: unixsock.Transport, privateRAM: vmproc.CheckPrivateRAM() == nil}
	d.platform, err = inspect(ctx, path)
	if err != nil {
		return nil, err
	}
	d.tsc = readHostTSC()
	d.platform.TSCKHz = d.tsc.kHz
	return d, nil
}

func (d *driver) Platform() vm.Platform { return d.platform }

func (d *driver) Boot(ctx context.Context, spec vm.Spec) (vm.Instance, error) {
	if err := vmproc.FreshMemory(spec); err != nil {
		return nil, err
	}
	return d.launch(ctx, spec, "", func(i *instance, in inJail) error { return i.boot(ctx, in, configure(in.Spec)) })
}

// boot creates the VM and pauses it. The API cannot start a VM paused, so the guest runs briefly
// between the two requests.
func (i *instance) boot(ctx context.Context, in inJail, config vmConfig) error {
	if err := os.Symlink(cmp.Or(in.Firmware, in.Kernel), i.work(payloadLink)); err != nil {
		return err
	}
	// This request takes no descriptors. NICs that are added before the boot get the same slots.
	config.Net = nil
	if err := put(ctx, i.api, "vm.create", config); err != nil {
		return err
	}
	for _, nic := range in.NICs {
		if err := i.addNet(ctx, nic); err != nil {
			return err
		}
	}
	if err := i.api.act(ctx, "vm.boot"); err != nil {
		return err
	}
	return errors.Join(i.Pause(ctx), os.Remove(i.work(payloadLink)))
}

func (d *driver) Restore(ctx context.Context, spec vm.Spec, from vm.Saved) (vm.Instance, error) {
	if err := d.CanRestore(from.Platform); err != nil {
		return nil, err
	}
	if err := vmproc.SavedMemory(spec); err != nil {
		return nil, err
	}
	return d.launch(ctx, spec, from.Dir, func(i *instance, in inJail) error {
		config := configure(in.Spec)
		// The hypervisor puts its ACPI devices at the top of the address space. On a host with wider
		// addresses they would move, so the guest keeps the width that it booted with.
		if bits := from.Platform.AddressBits; bits > 0 && bits < d.platform.AddressBits && !spec.Windows {
			config.CPUs.AddressBits = bits
		}
		return i.restore(ctx, in, config, "")
	})
}

func (i *instance) restore(ctx context.Context, in inJail, config vmConfig, mode string) error {
	encoded, err := json.Marshal(config)
	if err != nil {
		return err
	}
	dir, err := i.makeExchangeDir()
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	// No guest has run in this hypervisor yet, so it has put nothing in the directory.
	configFile := filepath.Join(dir, snapshotConfigFile)
	err = errors.Join(
		os.WriteFile(configFile, encoded, 0o600), os.Chmod(configFile, 0o644),
		os.Symlink(in.state, filepath.Join(dir, snapshotStateFile)),
		os.Symlink(in.MemoryFile, filepath.Join(dir, snapshotMemoryFile)))
	if err != nil {
		return err
	}
	taps, release, err := vmproc.OpenTaps(in.NICs...)
	if err != nil {
		return err
	}
	defer release()
	request := restoreConfig{SourceURL: exchangeURL, Mode: mode}
	for _, nic := range config.Net {
		request.NICs = append(request.NICs, nicDescriptors{nic.ID, len(nic.Descriptors)})
	}
	err = put(unixsock.WithFiles(ctx, taps), i.api, "vm.restore", request)
	// The hypervisor compares CPU features more strictly than CanRestore does, before it restores
	// anything.
	if refused, ok := errors.AsType[*apiError](err); ok && strings.Contains(refused.causes, "cpu feature compatibility") {
		return fmt.Errorf("%w: %w", vm.ErrIncompatible, err)
	}
	return err
}

func (d *driver) Adopt(_ context.Context, dir string) (vm.Instance, error) {
	proc, err := vmproc.Adopt(dir)
	if err != nil {
		return nil, err
	}
	return d.instance(proc), nil
}

// Adopt is like vm.Driver.Adopt, but works without Cloud Hypervisor being installed.
func Adopt(ctx context.Context, dir string) (vm.Instance, error) {
	return (&driver{connect: unixsock.Transport}).Adopt(ctx, dir)
}

func (d *driver) instance(proc *vmproc.Process) *instance {
	return &instance{proc, client{d.connect(filepath.Join(proc.Dir, workDir, apiSocket))}}
}

// inJail has the paths by which a hypervisor opens its files.
type inJail struct {
	vm.Spec
	// state is the saved state of its devices, if any.
	state string
}

// launch starts a hypervisor without a VM, waits for its API, and runs create. Saved is the directory of its saved state, if any.
func (d *driver) launch(ctx context.Context, spec vm.Spec, saved string, create func(*instance, inJail) error) (vm.Instance, error) {
	// The hypervisor does not start if an earlier one left its socket behind.
	work := filepath.Join(spec.Dir, workDir)
	if err := errors.Join(os.RemoveAll(work), os.RemoveAll(filepath.Join(spec.Dir, pausingFile)), os.Mkdir(work, 0o700)); err != nil {
		return nil, err
	}
	events, err := os.OpenFile(filepath.Join(spec.Dir, eventsFile), os.O_WRONLY|os.O_CREATE|os.O_TRUNC|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer events.Close()

	j := jail.New(d.devices...)
	defer j.Close()
	j.WorkIn(work)
	in := inJail{Spec: vmproc.Admit(j, spec)}
	if saved != "" {
		in.state = j.Share(filepath.Join(saved, stateFile))
	}
	switch {
	case spec.HugePages && saved == "":
	case spec.HugePages, spec.CopyOnWrite:
		in.MemoryFile = j.Share(spec.MemoryFile)
	default:
		in.MemoryFile = j.Own(spec.MappedFile())
	}

	l := vmproc.Launch{Jail: j, Program: d.binary, Args: []string{"--api-socket", "path=" + apiSocket, "--event-monitor", fmt.Sprint("fd=", j.Inherit(events)), "--seccomp", "true"}}
	l.Prepare = func(proc *vmproc.Process) error {
		i := d.instance(proc)
		var ping vmmPing
		answers := func() bool {
			ping, err = get[vmmPing](ctx, i.api, "vmm.ping")
			return err == nil
		}
		if err := proc.Await(ctx, answers); err != nil {
			return err
		}
		// The binary may have been upgraded under a running daemon.
		if err := checkVersion(ping.Version); err != nil {
			return err
		}
		return create(i, in)
	}
	// Cloud Hypervisor passes every failed write on to its guest and cannot pause instead.
	l.Guard, l.PrivateRAM, l.Blank = vmproc.HoldWrites, d.privateRAM, saved == ""
	proc, err := vmproc.Start(ctx, spec, l)
	if err != nil {
		return nil, fmt.Errorf("start Cloud Hypervisor: %w", err)
	}
	return d.instance(proc), nil
}
