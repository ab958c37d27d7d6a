package state

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/vm"
)

const (
	// Version 3 adds Modules, Balloon and all that is about containers, claims and resizing. A machine of version 2 becomes one of version 3 when it next boots.
	oldestMachineVersion, machineVersion = 2, 3
	// maxOtherFile is the largest kernel, initramfs, disk of modules, firmware, seed or device state that a snapshot may have.
	maxOtherFile = image.MaxBootFile
	maxSecrets   = 32
)

// Machine is the part of a record that travels in a snapshot.
type Machine struct {
	Version   int          `json:"version"`
	Namespace string       `json:"namespace"`
	Image     string       `json:"image"`
	Config    image.Config `json:"config"`
	Size      spec.Size    `json:"size"`
	MAC       string       `json:"mac"`
	Address   netip.Addr   `json:"address,omitzero"`
	Platform  vm.Platform  `json:"platform,omitzero"`
	Memory    Memory       `json:"memory,omitzero"`
	Windows   bool         `json:"windows,omitempty"`
	// Modules is true if the guest has the disk with its kernel's modules.
	Modules bool `json:"modules,omitempty"`
	// Balloon is true if the guest has a device by which it reports free memory.
	Balloon bool `json:"balloon,omitempty"`
	// ImageRoot is empty if Image stands for the files of the disk itself. Otherwise it is the reference of the
	// root, in a directory of the disk, that Image stands for.
	ImageRoot string `json:"imageRoot,omitempty"`
	// MainRoot names the image of the main container's root. It is zero if that root is the disk itself.
	MainRoot guest.Origin `json:"mainRoot,omitzero"`
	// Containers are those of the guest but the main one.
	Containers []Container `json:"containers,omitempty"`
	// Disks are the guest's claims, in the order of their serial numbers.
	Disks []Disk `json:"disks,omitempty"`
	// Asked is what the machine has been sized for. Growing is true until the guest fills a root disk that has grown.
	Asked   *spec.Asked `json:"asked,omitempty"`
	Growing bool        `json:"growing,omitempty"`
	// SavedWith is for a volume. It is the ID of the snapshot of the VM that last wrote to it, if that VM was saved then.
	SavedWith string `json:"savedWith,omitempty"`
	// Checkpoint is true if the snapshot is that of a checkpoint.
	Checkpoint bool `json:"checkpoint,omitempty"`
	// Rollback is the outcome of the last request for one.
	Rollback Rollback `json:"rollback,omitzero"`
	Served   Served   `json:"served,omitempty"`

	// NamespaceUID tells the VM's namespace from others of the same name.
	NamespaceUID string `json:"namespaceUid,omitempty"`
	// NamespaceSeen is a time at which the namespace existed. It stands in where there is no NamespaceUID.
	NamespaceSeen time.Time `json:"namespaceSeen,omitzero"`
	// Controller is the Kind/name of the pod's top-level controller, if it has one.
	Controller string `json:"controller,omitempty"`
	// Lifetime names that controller too, if the state ends with it.
	Lifetime spec.Lifetime `json:"lifetime,omitzero"`
	// MachineID is the content of /etc/machine-id in a fork or clone, and otherwise empty.
	MachineID string `json:"machineId,omitempty"`
	// Template is true if someone has published the snapshot, for any namespace to clone.
	Template bool `json:"template,omitempty"`
	// TemplateFor takes the place of Template if only these namespaces may clone it. A release that lacks
	// this field then takes the snapshot for no template.
	TemplateFor []string `json:"templateFor,omitempty"`
	// Secrets names those that this guest, or one that it is a copy of, has ever been given. They may be in its memory or on its disk.
	Secrets []string `json:"secrets,omitempty"`
	// SecretMounts are the paths at which the guest has Secrets and tokens, if its agent is too old to empty those in a copy.
	SecretMounts []string `json:"secretMounts,omitempty"`
}

// Encode returns the machine as a snapshot has it.
func (m Machine) Encode() json.RawMessage {
	text, _ := json.Marshal(m) // Plain values always encode.
	return text
}

// IsTemplate reports whether someone has published the snapshot, for any or for some namespaces.
func (m Machine) IsTemplate() bool { return m.Template || len(m.TemplateFor) > 0 }

// WithSecrets adds to the machine's Secrets, and reports whether that has changed them. The list stops growing at maxSecrets.
func (m Machine) WithSecrets(names []string) (_ Machine, changed bool) {
	for _, name := range names {
		if len(m.Secrets) < maxSecrets && !slices.Contains(m.Secrets, name) {
			m.Secrets, changed = append(slices.Clip(m.Secrets), name), true
		}
	}
	return m, changed
}

// Memory is what is true of a guest until it next boots.
type Memory struct {
	// Restored is true if the guest has been woken, from a hibernation or a sleep.
	Restored bool `json:"slept,omitempty"`
	// Moved is true if the guest may still use an address that is no longer its own.
	Moved bool `json:"moved,omitempty"`
	// Agent is true if an agent has answered in a full-OS guest.
	Agent bool `json:"agent,omitempty"`
	// Started names the run of the main container that has passed its startup probe.
	Started string `json:"started,omitempty"`
	// Inherited names the run that was started for another pod, if the agent is too old to know that itself.
	Inherited string `json:"inherited,omitempty"`
	// Unhealthy is set once the VM is to be ended for failing a probe.
	Unhealthy ProbeFailure `json:"unhealthy,omitzero"`
	// Rebooting is since when the guest is being ended, so that it can boot with another size.
	Rebooting time.Time `json:"rebooting,omitzero"`
	// Terminated is when the guest was told to end with its pod. If the VM is kept all the same, it must boot again.
	Terminated time.Time `json:"terminated,omitzero"`
	// FirstMAC is the MAC of the guest that booted, if this is a fork or clone of it.
	FirstMAC string `json:"firstMac,omitempty"`
	// NeedsIdentity is true until a fork or clone says that it has its own MAC, hostname and machine id.
	NeedsIdentity bool `json:"unnamed,omitempty"`
	// DiskOnly is true if the saved guest is never to resume, so that the VM boots from its disks.
	DiskOnly bool `json:"diskOnly,omitempty"`
	// Shared is true if other guests map the same memory file.
	Shared bool `json:"borrowed,omitempty"`
}

// ProbeFailure is a failed liveness or startup probe that ends the whole VM. It is stored before the
// guest is asked to end, so that no later daemon or node takes the clean shutdown for a success.
type ProbeFailure struct {
	Failed bool `json:"failed,omitempty"`
	// Grace is how long the guest gets to shut down.
	Grace time.Duration `json:"grace,omitempty"`
}

// MachineOf returns the machine that a snapshot holds, once it has checked it against the snapshot's files.
func MachineOf(s snapshot.Snapshot) (Machine, error) {
	m, err := durable.Decode[Machine](s.Machine, machineVersion)
	if err != nil {
		return m, fmt.Errorf("its machine description: %w", err)
	}
	for _, name := range m.Files() {
		if !slices.ContainsFunc(s.Files, func(f snapshot.File) bool { return f.Name == name }) {
			return m, fmt.Errorf("it has no %s", name)
		}
	}
	limits := map[string]int64{MemoryFile: m.Size.MemoryBytes, DiskFile: min(m.Size.DiskBytes, spec.MaxDisk)}
	for _, file := range s.Files {
		if limit := cmp.Or(limits[file.Name], maxOtherFile); file.Size > limit {
			return m, fmt.Errorf("its %s has %d bytes, and that of such a machine at most %d", file.Name, file.Size, limit)
		}
	}
	m.dateNamespace(s.Created)
	return m, m.check()
}

func (m Machine) check() error {
	mac, size := m.HardwareAddr(), m.Size
	switch {
	case m.Version < oldestMachineVersion, m.Version > machineVersion:
		return fmt.Errorf("its machine has the format version %d, and this release reads versions %d to %d", m.Version, oldestMachineVersion, machineVersion)
	case len(m.Containers) > guest.MaxContainers+guest.MaxEphemeral:
		return fmt.Errorf("no pod has %d containers", len(m.Containers))
	case m.Memory.FirstMAC != "" && len(m.FirstHardwareAddr()) != 6, len(m.MachineID) > 32:
		return errors.New("its first MAC or its machine id is malformed")
	case len(mac) != 6, mac[0]&1 != 0:
		return fmt.Errorf("%.40q is not the MAC of an Ethernet card", m.MAC)
	case m.IsVolume():
		return nil
	case size.CPUs < 1, size.CPUs > spec.MaxCPUs, size.MemoryBytes < spec.MinMemory, size.MemoryBytes > spec.MaxMemory:
		return fmt.Errorf("no VM has %d CPUs and %d bytes of memory", size.CPUs, size.MemoryBytes)
	case !slices.Contains([]image.Boot{"", image.Kernel, image.Firmware}, m.Config.Boot):
		return fmt.Errorf("no VM boots by %.40q", m.Config.Boot)
	default:
		return m.checkDisks()
	}
}

// dateNamespace sets NamespaceSeen, if the machine has nothing else to identify its namespace.
func (m *Machine) dateNamespace(seen time.Time) {
	if m.NamespaceUID == "" && m.NamespaceSeen.IsZero() {
		m.NamespaceSeen = seen
	}
}

// Files lists the files that every snapshot of the machine has, beside the driver's own. The memory comes first.
func (m Machine) Files() []string {
	if m.IsVolume() {
		return []string{DiskFile}
	}
	switch m.Config.Boot {
	case image.Firmware:
		return []string{MemoryFile, DiskFile, FirmwareFile, SeedFile}
	case image.Kernel:
		return []string{MemoryFile, DiskFile, KernelFile, InitramfsFile, SeedFile}
	}
	if m.Modules {
		return []string{MemoryFile, DiskFile, KernelFile, InitramfsFile, ModulesFile}
	}
	return []string{MemoryFile, DiskFile, KernelFile, InitramfsFile}
}

// Booting returns the machine as it is for a guest that boots on the given platform. Modules is true if
// the node has a disk of modules for container guests.
func (m Machine) Booting(platform vm.Platform, modules bool) Machine {
	m.Version, m.Platform = machineVersion, platform.Booting(m.Windows)
	m.Address, m.Memory, m.SecretMounts = netip.Addr{}, Memory{}, nil
	m.Modules = modules && !m.FullOS()
	// Windows has no driver for it, and huge pages stay the guest's anyway.
	m.Balloon = !m.Windows && !m.Size.HugePages
	return m
}

// FullOS reports whether the guest boots its own operating system, in place of running one command.
func (m Machine) FullOS() bool { return m.Config.FullOS() }

// RunsContainers reports whether the guest has booted with an agent that runs more than the main container.
func (m Machine) RunsContainers() bool { return !m.FullOS() && m.Version > oldestMachineVersion }

// MainRootFor returns the reference of the root that a pod's main container is to have. It is empty for the disk itself.
// The image of a clone's pod names a template, and so cannot replace a root.
func (m Machine) MainRootFor(wanted spec.VM) string {
	if wanted.Image == m.Image || wanted.From.Template != "" || !m.RunsContainers() {
		return m.ImageRoot
	}
	return image.Redact(wanted.Image)
}

// MainImage returns the image that a pod must name for the main container to go on as it is.
func (m Machine) MainImage() string {
	if m.MainRoot.Reference == m.ImageRoot || m.MainRoot.Reference == "" {
		return image.Redact(m.Image)
	}
	return m.MainRoot.Reference
}

// HasImage reports whether the machine was made from the image, or its main container now runs it.
func (m Machine) HasImage(reference string) bool {
	return reference == m.Image || m.MainRoot.Reference != "" && image.Redact(reference) == m.MainRoot.Reference
}

// HasAgent reports whether the guest is known to run the agent.
func (m Machine) HasAgent() bool { return !m.FullOS() || m.Memory.Agent }

// HardwareAddr returns the parsed MAC.
func (m Machine) HardwareAddr() net.HardwareAddr {
	mac, _ := net.ParseMAC(m.MAC) // A machine with a malformed one is never loaded.
	return mac
}

// FirstHardwareAddr returns the parsed FirstMAC, which is nil unless the guest is a fork or clone.
func (m Machine) FirstHardwareAddr() net.HardwareAddr {
	mac, _ := net.ParseMAC(m.Memory.FirstMAC)
	return mac
}

// MoveTo gives the machine an address, and notes whether its guest remembers another.
func (m *Machine) MoveTo(address netip.Addr) {
	if m.Address.IsValid() && address != m.Address {
		m.Memory.Moved = true
	}
	m.Address = address
}

// CheckRunnable says why this saved machine cannot run as a pod asks. The error calls the machine by the given name.
func (m Machine) CheckRunnable(wanted spec.VM, name string) error {
	if saved := m.Platform.Hypervisor; saved != "" && !slices.Contains(wanted.Backends, saved) && !m.RebootAsked(wanted) {
		return CannotResume(fmt.Errorf("%s was saved by %.40q, and the pod's back end is %s", name, saved, strings.Join(wanted.Backends, " or ")))
	}
	if err := wanted.CheckImage(m.Config); err != nil {
		return lifecycle.Because(lifecycle.InvalidPod, fmt.Errorf("%s: %w", name, err))
	}
	return nil
}

// Unusable marks err as the reason why a snapshot cannot be woken on this node, and says what to do.
func Unusable(err error) error {
	return lifecycle.Because(lifecycle.Incompatible, fmt.Errorf("%w; run the pod where the snapshot can be used, or give that up with `torpor snapshot rm --force`", err))
}

// CannotResume is Unusable for a snapshot whose disks can still boot.
func CannotResume(err error) error {
	return lifecycle.Because(lifecycle.Incompatible, fmt.Errorf("%w; run the pod where the snapshot can be used, or boot from its disks with `kubectl torpor reboot`", err))
}
