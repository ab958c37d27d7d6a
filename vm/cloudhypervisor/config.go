package cloudhypervisor

import (
	"cmp"
	"fmt"
	"net"

	"github.com/torpor/torpor/vm"
)

const (
	hugePageSize = 2 << 20
	// guestCID can be the same for every VM, because each vsock device ends in its own Unix socket.
	guestCID = 3
	// maxAddressBits is the widest physical address that the hypervisor gives a guest by default.
	maxAddressBits = 46
)

// vmConfig has the fields of the API's VmConfig that the driver sets. The
// hypervisor ignores a field that it does not know, so tests check these names
// against its specification.
type vmConfig struct {
	CPUs    cpusConfig    `json:"cpus"`
	Memory  memoryConfig  `json:"memory"`
	Payload payloadConfig `json:"payload"`
	Disks   []diskConfig  `json:"disks,omitempty"`
	Net     []netConfig   `json:"net,omitempty"`
	Serial  consoleConfig `json:"serial"`
	Console consoleConfig `json:"console"`
	Vsock   vsockConfig   `json:"vsock"`
	Balloon balloonConfig `json:"balloon,omitzero"`
}

type balloonConfig struct {
	Size      int64 `json:"size"`
	Reporting bool  `json:"free_page_reporting"`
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
	// THP (transparent huge pages) is off for file-backed memory, where it would make the first access
	// to each page read megabytes.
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
	ReadOnly  bool   `json:"readonly,omitempty"`
}

type netConfig struct {
	ID  string `json:"id"`
	MAC string `json:"mac"`
	// Descriptors holds one placeholder for each file descriptor of the NIC. The real descriptors are
	// sent with the restore request.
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

// configure builds a VM's configuration, for both a boot and a restore. The configuration in the
// hypervisor's own snapshot names files on the host, so the driver never keeps it.
// The spec has the paths by which the hypervisor opens its files.
//
// The devices and their ids are part of the snapshot format.
func configure(spec vm.Spec) vmConfig {
	c := vmConfig{
		// Nested virtualisation stays off, because it widens the host's attack surface.
		CPUs: cpusConfig{Boot: spec.CPUs, Max: spec.CPUs},
		// The hypervisor leaves a shared memory file out of its snapshot, and maps it again on
		// restore.
		Memory:  memoryConfig{Zones: []zoneConfig{{ID: "ram", Size: spec.MemoryBytes, File: spec.MemoryFile, Shared: !spec.CopyOnWrite}}},
		Payload: payloadConfig{Kernel: payloadLink, Initramfs: spec.Initramfs, Cmdline: spec.Cmdline},
		// The mode Tty uses the process's standard input and output. The mode File would truncate the
		// log.
		Serial:  consoleConfig{Mode: "Tty"},
		Console: consoleConfig{Mode: "Off"},
		// The path is relative to the working directory, because a socket's path must be short.
		Vsock:   vsockConfig{ID: "vsock", CID: guestCID, Socket: vsockSocket},
		Balloon: balloonConfig{Reporting: spec.Balloon},
	}
	if spec.HugePages {
		// Without Reserve, a shortage of huge pages would kill the guest later instead of failing its
		// start.
		c.Memory = memoryConfig{Size: spec.MemoryBytes, Shared: true, HugePages: true, HugePageSize: hugePageSize, Reserve: true}
	}
	if spec.Firmware != "" {
		c.Payload = payloadConfig{Firmware: payloadLink}
	}
	if spec.Windows {
		c.CPUs.HyperV, c.CPUs.AddressBits = true, vm.WindowsAddressBits
	}
	for n, disk := range spec.Disks {
		id := diskID(n)
		// The default serial number comes from the file's inode, which changes when the VM moves.
		c.Disks = append(c.Disks, diskConfig{ID: id, Path: disk.Path, ImageType: "Raw", Serial: cmp.Or(disk.Serial, id), ReadOnly: disk.ReadOnly})
	}
	for _, nic := range spec.NICs {
		config := nicConfig(nic)
		config.Descriptors = []int{-1}
		c.Net = append(c.Net, config)
	}
	return c
}

func diskID(index int) string { return fmt.Sprint("disk", index) }

// nicConfig leaves out the tap, whose descriptor is sent beside the request.
func nicConfig(nic vm.NIC) netConfig {
	return netConfig{ID: nicID(nic.MadeWith()), MAC: nic.MAC.String()}
}

// nicID derives a device id from the MAC, so that the id does not depend on the order in which NICs
// were added.
func nicID(mac net.HardwareAddr) string { return fmt.Sprintf("net%x", []byte(mac)) }
