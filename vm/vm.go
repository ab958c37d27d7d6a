// Package vm is the contract between Torpor and a hypervisor.
//
// A VM is a host process that outlives its caller and is identified by a directory. Its RAM is a file
// that the caller names, so a saved VM consists of that file, its disks and a little device state.
// Saving writes only the pages that the guest has changed, and restoring reads only those that it touches.
//
// Driver and Instance gain no methods. Further abilities are separate interfaces that a driver may
// also implement.
package vm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/torpor/torpor/internal/base/sparse"
)

var (
	// ErrAbsent proves that no VM runs in a directory. No other error does.
	ErrAbsent = errors.New("no VM is running")
	// ErrIncompatible marks saved state that this host cannot run.
	ErrIncompatible = errors.New("incompatible with this host")
	// ErrDiskFull means that a guest cannot continue until the host's disk has free space. It wraps
	// syscall.ENOSPC.
	ErrDiskFull = fmt.Errorf("the guest waits for room on the node's disk, and continues by itself when there is some: %w", syscall.ENOSPC)
)

// Driver starts VMs and finds them again.
type Driver interface {
	// Platform describes what Boot creates.
	Platform() Platform
	// CanRestore returns ErrIncompatible, naming the difference, if a VM
	// created on the given platform cannot continue here.
	CanRestore(Platform) error
	// Boot creates a paused VM with fresh memory. It fails if a VM already runs in spec.Dir, and
	// leaves no new process behind when it fails. It returns errors.ErrUnsupported for a spec that the
	// driver cannot honour.
	Boot(ctx context.Context, spec Spec) (Instance, error)
	// Restore is like Boot for a saved VM. The sizes, file contents and first MACs in spec must match
	// the saved VM, but paths and taps may differ. The saved state stays valid until Resume is called.
	Restore(ctx context.Context, spec Spec, from Saved) (Instance, error)
	// Adopt returns the VM running in dir, whoever started it, or ErrAbsent. It
	// does not need the hypervisor to answer.
	Adopt(ctx context.Context, dir string) (Instance, error)
}

// Instance is one hypervisor process. Pause, Resume and Stop succeed when the
// VM is already in the state they ask for.
type Instance interface {
	// State asks the hypervisor for the guest's state. An error means that the state is unknown,
	// because the hypervisor may only be busy.
	State(ctx context.Context) (State, error)
	// Pause stops the vCPUs and completes disk writes in flight.
	Pause(ctx context.Context) error
	// Resume lets the guest run, also after Save.
	Resume(ctx context.Context) error
	// Save pauses the VM, writes its device state into dir and returns the names of the files written.
	// Those files, the memory file and the disks then hold the whole VM. Save syncs nothing. If it is
	// called again, only the last result is valid.
	Save(ctx context.Context, dir string) ([]string, error)
	// Stop ends the process without asking the guest, and waits for its exit.
	Stop(ctx context.Context) error
	// DialAgent opens a byte stream to the guest agent. Only one may be open at a time. Bytes sent
	// before the agent listens may be lost.
	DialAgent(ctx context.Context) (net.Conn, error)
	// Done is closed when the process has exited, as it does when its guest
	// powers off or reboots.
	Done() <-chan struct{}
	// Release frees this handle and leaves the VM running.
	Release()
}

// Hotplugger is an Instance that can add and remove NICs. Both calls are idempotent. A later Restore
// must list the NICs that the VM had when it was saved.
type Hotplugger interface {
	AddNIC(ctx context.Context, nic NIC) error
	// RemoveNIC returns once the guest has ejected the NIC and its tap is free. Only a running guest
	// can eject one.
	RemoveNIC(ctx context.Context, mac net.HardwareAddr) error
}

// Grower is an Instance whose disks can grow while its guest runs.
type Grower interface {
	// GrowDisk tells the guest that the disk with the given index in Spec.Disks has grown to exactly that size. It may be repeated.
	GrowDisk(ctx context.Context, index int, bytes int64) error
}

// Linker is an Instance that can change the link state of a NIC.
type Linker interface {
	// SetLink tells the guest whether the link of its first NIC is up.
	SetLink(ctx context.Context, up bool) error
}

// Console is an Instance whose serial port takes input. Its output is in Spec.ConsoleLog.
type Console interface {
	Keyboard() (io.WriteCloser, error)
}

// PowerButton is an Instance whose guest can be asked to shut down. The guest may ignore the request.
type PowerButton interface {
	PressPower(ctx context.Context) error
}

// TapSharer is an Instance whose taps can be kept open after it exits, so that the frames queued in
// them survive. Its driver's Restore accepts such a tap in NIC.Open.
//
// A hypervisor may still read one frame while its guest is paused. That frame never reaches the guest.
type TapSharer interface {
	// ShareTap duplicates the hypervisor's file descriptor for the named tap.
	ShareTap(name string) (*os.File, error)
}

// DiskWaiter is an Instance whose guest gets no I/O error when the host's disk is full. The write
// waits instead. State then reports Paused, and Resume fails with ErrDiskFull until there is free
// space.
type DiskWaiter interface {
	// WaitsForDisk reports whether a write is waiting for free space now.
	WaitsForDisk(ctx context.Context) bool
}

// Tracker is an Instance that knows which parts of its files its guest has used since the hypervisor started.
type Tracker interface {
	// Changes is exact only for a guest that is paused. The memory file has the guest's changes only after WriteMemory or Save.
	Changes() Changes
	// ForgetChanges has Changes count from now on. The guest must be paused.
	ForgetChanges() error
	// Touched returns the parts of the memory file that the guest has read or written, or nil if that is not known.
	Touched() sparse.Set
	// WriteMemory does as much of Save's work as is possible while the guest runs.
	WriteMemory(ctx context.Context) error
}

// Changes describes the memory file, and each of Spec.Disks.
type Changes struct {
	Memory Change
	Disks  []Change
}

// Disk returns the change of the disk with the given index.
func (c Changes) Disk(index int) Change {
	if index >= len(c.Disks) {
		return Change{}
	}
	return c.Disks[index]
}

// Change says where a file may differ from what it was. Unless it is Known, any part may.
type Change struct {
	Known   bool
	Extents sparse.Set
}

// Meter is an Instance that can report its resource usage.
type Meter interface {
	Usage() (Usage, error)
}

// Usage is the resource usage of one hypervisor process, including its guest.
type Usage struct {
	// CPU is the time used since the process started.
	CPU time.Duration
	// Waited is the time for which its present threads have been ready to run, and have had no CPU.
	Waited time.Duration
	// MemoryBytes is the resident memory, not counting huge pages.
	MemoryBytes int64
	// OwnBytes is the part of that which no file has.
	OwnBytes int64
}

// State is a guest's run state, as its hypervisor reports it.
type State int

const (
	// Unknown is the state when the hypervisor did not answer.
	Unknown State = iota
	// Running means that the guest's vCPUs run.
	Running
	// Paused means that the vCPUs are stopped, and that Resume can start them.
	Paused
	// Broken means that the process lives but its guest can never run again.
	Broken
)

// Spec describes a VM. Every path is absolute and chosen by the caller. The driver changes the group and the mode
// of the files, so they must be in directories that only the caller may enter.
type Spec struct {
	// Dir is an existing directory in which the driver keeps sockets, locks and logs.
	Dir         string
	CPUs        int
	MemoryBytes int64
	// MemoryFile holds the guest's RAM whenever that has been saved. It is on the file system of Dir.
	MemoryFile string
	// MemoryView, unless empty, is what the hypervisor opens in place of MemoryFile, which may still lack pages that
	// the view has. A page that the guest has touched must be in the file.
	MemoryView string
	// CopyOnWrite makes Restore map MemoryFile privately, so that many VMs can share the file and the
	// pages that they leave unchanged. Save then reads all of the RAM, and renames a new file over
	// MemoryFile.
	CopyOnWrite bool
	// HugePages keeps the RAM in 2 MiB pages instead of in MemoryFile. Save then copies all of it to
	// MemoryFile, and Restore copies it back.
	HugePages bool
	// A guest boots either Firmware, or Kernel with Initramfs and Cmdline.
	Firmware  string
	Kernel    string
	Initramfs string
	Cmdline   string
	// Generation adds a VM generation ID device, if the hypervisor has one. It tells the guest about
	// each restore, and Linux then reseeds its random number generator.
	Generation bool
	// Balloon adds a device by which the guest reports its free memory. That memory goes back to the host, and is saved as zeros.
	Balloon bool
	// Windows gives the guest the CPU features that Windows expects.
	Windows bool
	// Cgroup is the cgroup v2 directory in which the process starts. It may be empty.
	Cgroup string
	Disks  []Disk
	NICs   []NIC
	// ConsoleLog receives the serial console, in append mode.
	ConsoleLog string
}

// MappedFile returns the file that the hypervisor maps as the guest's RAM.
func (s Spec) MappedFile() string { return cmp.Or(s.MemoryView, s.MemoryFile) }

// Disk is a raw image. The driver declares it as raw, so the hypervisor never interprets
// guest data that looks like another image format. At worst it refuses the disk.
type Disk struct {
	Path string
	// ReadOnly keeps the guest from writing to the disk, so that many VMs can share its file.
	ReadOnly bool
	// Block is true if Path is a block device of the host. Its owner and mode are left as they are.
	Block bool
	// Serial, unless empty, is the serial number that the guest sees. It has up to 20 letters, digits and hyphens.
	Serial string
}

// NIC is a virtio network interface on an existing tap.
type NIC struct {
	Tap string
	MAC net.HardwareAddr
	// FirstMAC is the MAC that the NIC was created with, if the guest has changed it since. RemoveNIC
	// identifies the NIC by this MAC.
	FirstMAC net.HardwareAddr
	// Open is an optional open descriptor of the tap, which the driver uses instead of opening the tap
	// again. The caller closes it.
	Open *os.File
}

// MadeWith returns the MAC that the NIC was created with, which identifies it to the hypervisor.
func (n NIC) MadeWith() net.HardwareAddr {
	if n.FirstMAC != nil {
		return n.FirstMAC
	}
	return n.MAC
}

// Saved locates the device state of a saved VM.
type Saved struct {
	// Dir holds the files that Save wrote.
	Dir string
	// Platform describes the driver that last ran the VM, as Platform.Continuing returns it.
	Platform Platform
}

// Platform describes the hypervisor and CPU that saved state depends on.
type Platform struct {
	Hypervisor string `json:"hypervisor"`
	Version    string `json:"version"`
	// Accelerator is "kvm", or "tcg" for emulation.
	Accelerator string `json:"accelerator"`
	// Machine is the machine type, if the hypervisor has several.
	Machine string `json:"machine,omitempty"`
	// CPU names the processor that the guest sees.
	CPU string `json:"cpu"`
	// Features is a space-separated list of the host's instruction sets that the guest may use.
	Features string `json:"features,omitempty"`
	// AddressBits is the width of the guest's physical addresses, and TSCKHz the
	// frequency of its time stamp counter. Each is zero where it is not known, or
	// does not matter to the hypervisor.
	AddressBits int `json:"addressBits,omitempty"`
	TSCKHz      int `json:"tscKHz,omitempty"`
}

// WindowsAddressBits is the widest physical address that Windows is known to boot with.
const WindowsAddressBits = 39

// Booting returns the platform of a guest that boots on p. See Spec.Windows.
func (p Platform) Booting(windows bool) Platform {
	if windows {
		p.AddressBits = min(p.AddressBits, WindowsAddressBits)
	}
	return p
}

// Continuing returns the platform of a saved guest after it has been restored on p. The guest keeps
// the properties that were fixed when it booted.
func (p Platform) Continuing(saved Platform) Platform {
	p.Machine, p.AddressBits, p.TSCKHz = saved.Machine, saved.AddressBits, saved.TSCKHz
	return p
}
