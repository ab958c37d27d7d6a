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
	// Device is true for a volume of other storage than Torpor's. Version then changes with each save after a write to it.
	Device  bool   `json:"device,omitempty"`
	Version string `json:"version,omitempty"`
	// From is set in a snapshot that was not saved with the volume as that is now.
	From DiskSource `json:"from,omitzero"`
}

// DiskSource says where the content is that a volume must get before its guest resumes.
type DiskSource struct {
	// Snapshot is the ID of that content, which the stored volume with this name has under this tag.
	Volume   string `json:"volume,omitempty"`
	Tag      string `json:"tag,omitempty"`
	Snapshot string `json:"snapshot,omitempty"`
	// Over is the ID of the VM's snapshot that a rollback has replaced. A volume that was last saved with that has not been changed by others.
	Over string `json:"over,omitempty"`
}

// Checkpointed reports whether a checkpoint has the volume's content.
func (d Disk) Checkpointed() bool { return !d.Device && !d.ReadOnly }

// Same reports whether a guest gets the same volume in the same way by both disks.
func (d Disk) Same(other Disk) bool {
	return d.Serial == other.Serial && d.Volume == other.Volume && d.ReadOnly == other.ReadOnly
}

// DiskFor returns the disk of a guest that boots with the claim.
func DiskFor(c spec.Claim) Disk {
	return Disk{Serial: c.Serial, Claim: c.Name, Volume: c.Volume, ReadOnly: c.ReadOnly, Bytes: c.Capacity, Device: c.Device != spec.Device{}}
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
	return slices.EqualFunc(m.Disks, claims, func(d Disk, c spec.Claim) bool { return d.Same(DiskFor(c)) })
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
