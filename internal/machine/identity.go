package machine

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/vm"
)

// identity is the part of a record that travels in a snapshot.
type identity struct {
	Version   int          `json:"version"`
	Namespace string       `json:"namespace"`
	Image     string       `json:"image"`
	Config    image.Config `json:"config"`
	Size      Size         `json:"size"`
	MAC       string       `json:"mac"`
	Address   netip.Addr   `json:"address,omitzero"`
	Platform  vm.Platform  `json:"platform,omitzero"`
	Memory    memory       `json:"memory,omitzero"`
	Windows   bool         `json:"windows,omitempty"`
	// NamespaceUID tells the namespace from others of the same name.
	NamespaceUID string `json:"namespaceUid,omitempty"`
	// NamespaceSeen does so for a machine that has no UID. It is a time at which the namespace existed.
	NamespaceSeen time.Time `json:"namespaceSeen,omitzero"`
	// Controller is the kind and name of its pod's top-level controller, if that has one.
	Controller string `json:"controller,omitempty"`
	// MachineID is set in a copy of another guest.
	MachineID string `json:"machineId,omitempty"`
	// Template means that someone has published the snapshot, for any namespace to copy.
	Template bool `json:"template,omitempty"`
}

// memory is what holds of a guest until it next boots.
type memory struct {
	// Restored means that it has been woken, from a hibernation or a sleep.
	Restored bool `json:"slept,omitempty"`
	// Moved means that it may cling to an address that is no longer its own.
	Moved bool `json:"moved,omitempty"`
	// Agent means that one has answered in a system that need not have any.
	Agent bool `json:"agent,omitempty"`
	// Started names the run that has passed its startup probe.
	Started string `json:"started,omitempty"`
	// Inherited names the run that was started for another pod, if its agent does not know that itself.
	Inherited string `json:"inherited,omitempty"`
	// Unhealthy is set once the VM is to be ended for failing a probe.
	Unhealthy probeFailure `json:"unhealthy,omitzero"`
	// FirstMAC is that of the guest which booted, if this is a copy of it.
	FirstMAC string `json:"firstMac,omitempty"`
	// Unnamed means that the copy has not yet said that it has its own identity.
	Unnamed bool `json:"unnamed,omitempty"`
	// Borrowed means that other guests map the same memory file.
	Borrowed bool `json:"borrowed,omitempty"`
}

// files are in every snapshot of the machine, beside the driver's own.
func (i identity) files() []string {
	switch i.Config.Boot {
	case image.Firmware:
		return []string{memoryFile, diskFile, firmwareFile, seedFile}
	case image.Kernel:
		return []string{memoryFile, diskFile, kernelFile, initramfsFile, seedFile}
	default:
		return []string{memoryFile, diskFile, kernelFile, initramfsFile}
	}
}

// unchanging reports whether no guest writes to such a file, so that copies may link to it.
func unchanging(file string) bool {
	return file == kernelFile || file == initramfsFile || file == firmwareFile
}

// date gives a machine that has nothing to tell its namespace by the given time.
func (i *identity) date(seen time.Time) {
	if i.NamespaceUID == "" && i.NamespaceSeen.IsZero() {
		i.NamespaceSeen = seen
	}
}

// moveTo is for a guest that has memory.
func (i *identity) moveTo(address netip.Addr) {
	i.Memory.Moved = i.Memory.Moved || i.Address.IsValid() && address != i.Address
	i.Address = address
}

func (i identity) mac() net.HardwareAddr {
	mac, _ := net.ParseMAC(i.MAC) // check has seen it.
	return mac
}

// firstMAC is nil unless the guest has changed its own.
func (i identity) firstMAC() net.HardwareAddr {
	mac, _ := net.ParseMAC(i.Memory.FirstMAC)
	return mac
}

// hasAgent reports whether a copy of the guest's memory could be given its own identity.
func (i identity) hasAgent() bool { return !i.Config.System() || i.Memory.Agent }

func (i identity) check() error {
	if i.Version != identityVersion {
		return fmt.Errorf("its machine has the format version %d, and this release reads version %d", i.Version, identityVersion)
	}
	if i.Memory.FirstMAC != "" && len(i.firstMAC()) != 6 || len(i.MachineID) > 32 {
		return errors.New("its first MAC or its machine id is malformed")
	}
	if mac := i.mac(); len(mac) != 6 || mac[0]&1 != 0 {
		return fmt.Errorf("%.40q is not the MAC of an Ethernet card", i.MAC)
	}
	if s := i.Size; s.CPUs < 1 || s.CPUs > MaxCPUs || s.MemoryBytes < MinMemory || s.MemoryBytes > MaxMemory {
		return fmt.Errorf("no VM has %d CPUs and %d bytes of memory", s.CPUs, s.MemoryBytes)
	}
	if !slices.Contains([]image.Boot{"", image.Kernel, image.Firmware}, i.Config.Boot) {
		return fmt.Errorf("no VM boots by %.40q", i.Config.Boot)
	}
	return nil
}

// admits says why a pod may not continue this machine. A name alone is no permission.
func (i identity) admits(in Intent) error {
	switch {
	case i.Namespace != in.Pod.Namespace:
		return fmt.Errorf("the VM name %s has saved state that belongs to another namespace; choose another name", in.Spec.Name)
	case i.Image != in.Spec.Image:
		return fmt.Errorf("the VM name %s has saved state made from the image %.256q; use that image to resume it (deleting that pod while it runs then discards it), or choose another name", in.Spec.Name, image.Redact(i.Image))
	default:
		return i.runsFor(in.Spec, "the VM "+in.Spec.Name)
	}
}

// runsFor says why the saved machine, called what, cannot be as a pod asks.
func (i identity) runsFor(spec Spec, what string) error {
	if i.Platform.Hypervisor != "" && !slices.Contains(spec.Backends, i.Platform.Hypervisor) {
		return unusable(fmt.Errorf("%s was saved by %.40q, and the pod's back end is %s", what, i.Platform.Hypervisor, strings.Join(spec.Backends, " or ")))
	}
	if err := spec.suits(i.Config); err != nil {
		return because(lifecycle.InvalidPod, fmt.Errorf("%s: %w", what, err))
	}
	return nil
}

// maxOtherFile bounds a kernel, an initramfs, firmware, a seed or device state.
const maxOtherFile = image.MaxBootFile

// identityOf checks what a snapshot says of its machine.
func identityOf(s snapshot.Snapshot) (identity, error) {
	machine, err := durable.Decode[identity](s.Machine, identityVersion)
	if err != nil {
		return machine, fmt.Errorf("its machine description: %w", err)
	}
	for _, name := range machine.files() {
		if !slices.ContainsFunc(s.Files, func(f snapshot.File) bool { return f.Name == name }) {
			return machine, fmt.Errorf("it has no %s", name)
		}
	}
	for _, file := range s.Files {
		most := map[string]int64{memoryFile: machine.Size.MemoryBytes, diskFile: min(machine.Size.DiskBytes, MaxDisk)}[file.Name]
		if most = cmp.Or(most, maxOtherFile); file.Size > most {
			return machine, fmt.Errorf("its %s has %d bytes, and that of such a machine at most %d", file.Name, file.Size, most)
		}
	}
	machine.date(s.Created)
	return machine, machine.check()
}
