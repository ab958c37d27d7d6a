// Package vm is the contract between Torpor and a hypervisor.
//
// A VM is a host process that outlives its caller and is identified by a
// directory. Its RAM is a file that the caller names, so a saved VM is that
// file, its disks and a little device state: saving copies no memory, and
// restoring reads only what the guest touches.
//
// The interfaces here do not grow. Further abilities are separate interfaces
// that a driver may also implement.
package vm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"time"
)

var (
	// ErrAbsent proves that no VM runs in a directory. No other error does.
	ErrAbsent = errors.New("no VM is running")
	// ErrIncompatible marks saved state that this host cannot run.
	ErrIncompatible = errors.New("incompatible with this host")
	// ErrDiskFull means that a guest cannot run on until the host's disk has room. It wraps syscall.ENOSPC.
	ErrDiskFull = fmt.Errorf("the guest waits for room on the node's disk, and continues by itself when there is some: %w", syscall.ENOSPC)
)

// Driver starts VMs and finds them again.
type Driver interface {
	// Platform describes what Boot creates.
	Platform() Platform
	// CanRestore returns ErrIncompatible, naming the difference, if a VM
	// created on the given platform cannot continue here.
	CanRestore(Platform) error
	// Boot creates a paused VM with fresh memory. It fails if a VM already runs
	// in spec.Dir, and on any failure leaves no process of its own. A spec that
	// the driver cannot honour is errors.ErrUnsupported.
	Boot(ctx context.Context, spec Spec) (Instance, error)
	// Restore is Boot for a saved VM. Spec's sizes, files and first MACs must be those
	// that were saved; its paths and taps may differ. The saved VM stays valid
	// until Resume.
	Restore(ctx context.Context, spec Spec, from Saved) (Instance, error)
	// Adopt returns the VM running in dir, whoever started it, or ErrAbsent. It
	// does not need the hypervisor to answer.
	Adopt(ctx context.Context, dir string) (Instance, error)
}

// Instance is one hypervisor process. Pause, Resume and Stop succeed when the
// VM is already in the state they ask for.
type Instance interface {
	// State asks the hypervisor. An error means unknown: it may only be busy.
	State(ctx context.Context) (State, error)
	// Pause stops the processors and completes disk writes in flight.
	Pause(ctx context.Context) error
	// Resume lets the guest run, also after Save.
	Resume(ctx context.Context) error
	// Save pauses the VM, writes its device state into dir and returns the
	// names of the files written. Together with the memory file and the disks,
	// as they are on return, those are the VM. Nothing is synced. Save may be
	// repeated, and only the last result is then valid.
	Save(ctx context.Context, dir string) ([]string, error)
	// Stop ends the process without asking the guest, and waits for its exit.
	Stop(ctx context.Context) error
	// DialAgent opens a byte stream to the agent in the guest, one at a time.
	// Bytes sent before the agent listens may be lost.
	DialAgent(ctx context.Context) (net.Conn, error)
	// Done is closed when the process has exited, as it does when its guest
	// powers off or reboots.
	Done() <-chan struct{}
	// Release frees this handle and leaves the VM as it is.
	Release()
}

// Hotplugger is an Instance whose cards can change. Both calls may be repeated.
// A later Restore must list the cards that the VM then had.
type Hotplugger interface {
	AddNIC(ctx context.Context, nic NIC) error
	// RemoveNIC returns once the guest has given up the card and its tap is free,
	// which only a running guest can do.
	RemoveNIC(ctx context.Context, mac net.HardwareAddr) error
}

// Linker is an Instance whose cables can be pulled.
type Linker interface {
	// SetLink tells the guest whether its first card is plugged in.
	SetLink(ctx context.Context, up bool) error
}

// Console is an Instance whose serial port takes input. Its output is in Spec.ConsoleLog.
type Console interface {
	Keyboard() (io.WriteCloser, error)
}

// PowerButton is an Instance whose guest can be asked to shut down. It may not listen.
type PowerButton interface {
	PressPower(ctx context.Context) error
}

// TapSharer is an Instance whose taps can stay open after it, with the frames that
// wait in them. Its driver's Restore takes one in NIC.Open.
//
// A process whose guest is paused may still read one frame, which is lost with it
// or never reaches the guest that it restores.
type TapSharer interface {
	// ShareTap returns another descriptor for the process's own of the named tap.
	ShareTap(name string) (*os.File, error)
}

// DiskWaiter is an Instance whose guest gets no I/O error from a full host disk. The
// write waits instead. State is then Paused, and Resume fails with ErrDiskFull
// until there is room.
type DiskWaiter interface {
	// WaitsForDisk reports whether that is so now.
	WaitsForDisk(ctx context.Context) bool
}

// Meter is an Instance that knows what it costs the host.
type Meter interface {
	Usage() (Usage, error)
}

// Usage is that of one hypervisor process, with its guest.
type Usage struct {
	// CPU is the time used since the process started.
	CPU time.Duration
	// MemoryBytes is what is resident, apart from huge pages.
	MemoryBytes int64
}

// State is what a hypervisor says of its guest.
type State int

const (
	// Unknown is the state when the hypervisor did not answer.
	Unknown State = iota
	// Running means that the guest's processors run.
	Running
	// Paused means that Resume would let them run.
	Paused
	// Broken means that the process lives but its guest can never run again.
	Broken
)

// Spec describes a VM. Every path is absolute and chosen by the caller.
type Spec struct {
	// Dir exists and belongs to the driver, for sockets, locks and logs.
	Dir         string
	CPUs        int
	MemoryBytes int64
	// MemoryFile is the guest's RAM, mapped shared. It is on the file system of Dir.
	MemoryFile string
	// CopyOnWrite has Restore map it privately instead, so that many VMs share one
	// file and the pages that they leave unchanged. Save then reads all of the RAM,
	// and renames a new file over MemoryFile.
	CopyOnWrite bool
	// HugePages puts the RAM in 2 MiB pages instead. Save then copies all of it
	// to MemoryFile, and Restore copies it back.
	HugePages bool
	// A guest boots either Firmware, or Kernel with Initramfs and Cmdline.
	Firmware  string
	Kernel    string
	Initramfs string
	Cmdline   string
	// Generation adds a device, where the hypervisor has one, that tells the guest
	// of each restore. Linux then reseeds its random generator.
	Generation bool
	// Windows gives the guest the processor that Windows expects.
	Windows bool
	// Cgroup, unless empty, is the version 2 cgroup in which the process starts.
	Cgroup string
	Disks  []Disk
	NICs   []NIC
	// ConsoleLog receives the serial console, in append mode.
	ConsoleLog string
}

// Disk is a writable raw image. It is declared as such, so content that looks
// like another format is at worst refused, and never followed.
type Disk struct {
	Path string
}

// NIC is a virtio network card on an existing tap.
type NIC struct {
	Tap string
	MAC net.HardwareAddr
	// FirstMAC is the one with which the card was made, if its guest has since given
	// it another. It then stands for the card in RemoveNIC.
	FirstMAC net.HardwareAddr
	// Open, unless nil, is the tap, which Restore then does not open anew. The caller closes it.
	Open *os.File
}

// MadeWith is the MAC that stands for the card.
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
	// Platform is that of the driver which last ran the VM, as Continuing returns it.
	Platform Platform
}

// Platform is what saved state depends on.
type Platform struct {
	Hypervisor string `json:"hypervisor"`
	Version    string `json:"version"`
	// Accelerator is "kvm", or "tcg" for emulation.
	Accelerator string `json:"accelerator"`
	// Machine names the virtual board, where the hypervisor has several.
	Machine string `json:"machine,omitempty"`
	// CPU names the processor that the guest sees.
	CPU string `json:"cpu"`
	// Features lists, with spaces between, the instruction sets that the guest
	// may use because the host has them.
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

// Continuing returns the platform of a saved guest once it has been restored on p.
// It keeps what was fixed when it booted.
func (p Platform) Continuing(saved Platform) Platform {
	p.Machine, p.AddressBits, p.TSCKHz = saved.Machine, saved.AddressBits, saved.TSCKHz
	return p
}
