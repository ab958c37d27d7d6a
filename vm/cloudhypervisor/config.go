package cloudhypervisor

import (
	"fmt"
	"net"
	"path/filepath"

	"github.com/torpor/torpor/vm"
)

const (
	hugePageSize = 2 << 20
	// guestCID is private to each VM, since its vsock ends in a Unix socket.
	guestCID = 3
	// maxAddressBits is the most that the hypervisor gives a guest by default.
	maxAddressBits = 46
)

// vmConfig has the fields of the API's VmConfig that the driver sets. The
// hypervisor ignores a field that it does not know, so tests check these names
// against its specification.
type vmConfig struct {
	CPUs          cpusConfig     `json:"cpus"`
	Memory        memoryConfig   `json:"memory"`
	Payload       payloadConfig  `json:"payload"`
	Disks         []diskConfig   `json:"disks,omitempty"`
	Net           []netConfig    `json:"net,omitempty"`
	Serial        consoleConfig  `json:"serial"`
	Console       consoleConfig  `json:"console"`
	Vsock         vsockConfig    `json:"vsock"`
	Landlock      bool           `json:"landlock_enable"`
	LandlockRules []landlockRule `json:"landlock_rules,omitempty"`
}

type cpusConfig struct {
	Boot        int  `json:"boot_vcpus"`
	Max         int  `json:"max_vcpus"`
	Nested      bool `json:"nested"`
	HyperV      bool `json:"kvm_hyperv,omitempty"`
	AddressBits int  `json:"max_phys_bits,omitempty"`
}

type memoryConfig struct {
	Size         int64 `json:"size"`
	Shared       bool  `json:"shared,omitempty"`
	HugePages    bool  `json:"hugepages,omitempty"`
	HugePageSize int64 `json:"hugepage_size,omitempty"`
	// THP is off for a file, where it makes each first touch read megabytes.
	THP     bool         `json:"thp"`
	Reserve bool         `json:"reserve,omitempty"`
	Zones   []zoneConfig `json:"zones,omitempty"`
}

type zoneConfig struct {
	ID     string `json:"id"`
	Size   int64  `json:"size"`
	File   string `json:"file"`
	Shared bool   `json:"shared"`
}

type payloadConfig struct {
	Firmware  string `json:"firmware,omitempty"`
	Kernel    string `json:"kernel,omitempty"`
	Initramfs string `json:"initramfs,omitempty"`
	Cmdline   string `json:"cmdline,omitempty"`
}

type diskConfig struct {
	ID        string `json:"id"`
	Path      string `json:"path"`
	ImageType string `json:"image_type"`
	Serial    string `json:"serial"`
}

type netConfig struct {
	ID  string `json:"id"`
	Tap string `json:"tap,omitempty"`
	MAC string `json:"mac"`
	// Descriptors only says how many the card has. A restore is sent the real ones.
	Descriptors []int `json:"fds,omitempty"`
}

type consoleConfig struct {
	Mode string `json:"mode"`
}

type vsockConfig struct {
	ID     string `json:"id"`
	CID    int    `json:"cid"`
	Socket string `json:"socket"`
}

type landlockRule struct {
	Path   string `json:"path"`
	Access string `json:"access"`
}

// configure describes a VM, for booting and for restoring alike. The
// configuration in a hypervisor's snapshot names host files, so it is never kept.
//
// The devices and their ids are part of the snapshot format.
func configure(spec vm.Spec, landlock bool) vmConfig {
	c := vmConfig{
		// Nesting stays off, as it widens what a guest can attack.
		CPUs: cpusConfig{Boot: spec.CPUs, Max: spec.CPUs},
		// A shared file is left out of snapshots, and mapped again by a restore.
		Memory:  memoryConfig{Zones: []zoneConfig{{ID: "ram", Size: spec.MemoryBytes, File: spec.MemoryFile, Shared: !spec.CopyOnWrite}}},
		Payload: payloadConfig{Kernel: payloadLink, Initramfs: spec.Initramfs, Cmdline: spec.Cmdline},
		// Tty is the process's input and output. The mode File would truncate.
		Serial:  consoleConfig{Mode: "Tty"},
		Console: consoleConfig{Mode: "Off"},
		// Relative to the working directory, to keep the socket's name short.
		Vsock:    vsockConfig{ID: "vsock", CID: guestCID, Socket: vsockSocket},
		Landlock: landlock,
	}
	if spec.HugePages {
		// Unless they are reserved, a shortage kills the guest later instead of failing its start.
		c.Memory = memoryConfig{Size: spec.MemoryBytes, Shared: true, HugePages: true, HugePageSize: hugePageSize, Reserve: true}
	}
	if spec.Firmware != "" {
		c.Payload = payloadConfig{Firmware: payloadLink}
	}
	if spec.Windows {
		c.CPUs.HyperV, c.CPUs.AddressBits = true, vm.WindowsAddressBits
	}
	for n, disk := range spec.Disks {
		id := fmt.Sprint("disk", n)
		// The default serial number comes from the file's inode, which a move changes.
		c.Disks = append(c.Disks, diskConfig{ID: id, Path: disk.Path, ImageType: "Raw", Serial: id})
	}
	for _, nic := range spec.NICs {
		c.Net = append(c.Net, card(nic))
	}
	if landlock {
		// The files named above are allowed without a rule. Opening a tap reads its flags from sysfs.
		c.LandlockRules = []landlockRule{{filepath.Join(spec.Dir, workDir), "rw"}, {"/dev/net/tun", "rw"}, {"/sys/devices/virtual/net", "r"}}
	}
	return c
}

func card(nic vm.NIC) netConfig {
	config := netConfig{ID: cardID(nic.MadeWith()), Tap: nic.Tap, MAC: nic.MAC.String()}
	if nic.Open != nil {
		config.Tap, config.Descriptors = "", []int{-1}
	}
	return config
}

// cardID does not depend on when the card was added.
func cardID(mac net.HardwareAddr) string { return fmt.Sprintf("net%x", []byte(mac)) }
