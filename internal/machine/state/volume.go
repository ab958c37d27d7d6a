package state

import (
	"fmt"
	"slices"

	"github.com/torpor/torpor/internal/machine/spec"
)

// One of Torpor's own volumes is stored as a VM is, with a directory, a record and snapshots. Its machine
// is in spec.VolumeNamespace, and has only a disk. Its stage is Live while a VM may write to it.

// Disk is a claim as a guest has it.
type Disk struct {
	Serial   string `json:"serial"`
	Claim    string `json:"claim"`
	Volume   string `json:"volume"`
	ReadOnly bool   `json:"readOnly,omitempty"`
	// Bytes is the capacity that the guest has been given.
	Bytes int64 `json:"bytes"`
	// Seen identifies the volume's content at the guest's last save, where the volume does not name that save itself.
	Seen string `json:"seen,omitempty"`
}

// DiskFor returns the disk of a guest that boots with the claim.
func DiskFor(c spec.Claim) Disk {
	return Disk{Serial: c.Serial, Claim: c.Name, Volume: c.Volume, ReadOnly: c.ReadOnly, Bytes: c.Capacity}
}

// User is a VM that has a volume attached.
type User struct {
	// VM is the ID of its record.
	VM     string   `json:"vm"`
	Pod    spec.Pod `json:"pod"`
	Writes bool     `json:"writes,omitempty"`
}

// IsVolume reports whether the machine is a volume, and not a VM.
func (m Machine) IsVolume() bool { return m.Namespace == spec.VolumeNamespace }

// HasDisksFor reports whether the guest has exactly the disks of the given claims.
func (m Machine) HasDisksFor(claims []spec.Claim) bool {
	return slices.EqualFunc(m.Disks, claims, func(d Disk, c spec.Claim) bool {
		return d.Serial == c.Serial && d.Volume == c.Volume && d.ReadOnly == c.ReadOnly
	})
}

func (m Machine) checkDisks() error {
	if len(m.Disks) > spec.MaxClaims || slices.ContainsFunc(m.Disks, func(d Disk) bool { return !spec.Serial.MatchString(d.Serial) }) {
		return fmt.Errorf("it has more than %d claims, or one with a malformed serial number", spec.MaxClaims)
	}
	return nil
}

// Namespace is that of the VM's pod, or else spec.VolumeNamespace.
func (r Record) Namespace() string {
	if r.Machine.IsVolume() {
		return spec.VolumeNamespace
	}
	return r.Pod.Namespace
}
