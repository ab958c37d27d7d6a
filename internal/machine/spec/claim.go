package spec

import (
	"crypto/sha256"
	"fmt"
	"regexp"
	"strings"

	"github.com/torpor/torpor/snapshot"
)

const (
	// MaxClaims is how many claims a pod may have. Each takes one of a VM's 31 PCI slots.
	MaxClaims = 16
	// VolumeNamespace stands for the namespace of a volume, which has none. No real one can have a dot in its name.
	VolumeNamespace = "torpor.volumes"

	storedSuffix, deviceSuffix = separator + "volume", separator + "device"
	// MaxVolumeName is the longest name of a PersistentVolume.
	MaxVolumeName = snapshot.MaxName - len(storedSuffix)
)

var (
	// Serial matches the serial number of a claim's disk.
	Serial = regexp.MustCompile(`^[a-z0-9-]{1,20}$`)
	// Cloud Hypervisor's other disks have serial numbers of this form.
	reservedSerial = regexp.MustCompile(`^disk\d+$`)
)

// Claim is a PersistentVolumeClaim of a pod, which its VM gets as a disk.
type Claim struct {
	Name, Serial string
	ReadOnly     bool
	// Mounted is true if a container has the claim among its volumeMounts.
	Mounted bool
	// Disposable is true if the volume goes with the pod, so that the pod need not wait for its push.
	Disposable bool

	// Problem says why the claim cannot be used yet, or if Refused is true, at all. The remaining fields are then zero.
	Problem string
	Refused bool
	// Volume is the name of the PersistentVolume.
	Volume string
	// Device is zero for a volume that Torpor itself stores.
	Device Device
	// Raw is true for the volumeMode Block, and Immutable if no pod at all may write to the volume.
	Raw, Immutable bool
	// FileSystem is the type that the volume names, if any.
	FileSystem string
	// Capacity is the size that the claim is known to have, and Bytes is the size that it is to grow to.
	Capacity, Bytes int64
	// Loss applies only while the newest state is in the copy whose ID begins with LostCopy.
	Loss     Loss
	LostCopy string
}

// NeedsFileSystem reports whether the volume is to be formatted if it is empty.
func (c Claim) NeedsFileSystem() bool { return (c.Mounted || !c.Raw) && !c.ReadOnly }

// Device is a volume of other storage than Torpor's. Its JSON is a stored format.
type Device struct {
	// UID is that of the PersistentVolume.
	UID string `json:"uid"`
	// Path is set for a local volume, and Driver and Handle for one of a CSI driver.
	Path   string `json:"path,omitempty"`
	Driver string `json:"driver,omitempty"`
	Handle string `json:"handle,omitempty"`
}

// SerialFor returns the serial number of the disk for a pod's volume. That is the volume's name, if it fits.
func SerialFor(volume string) string {
	if Serial.MatchString(volume) && !reservedSerial.MatchString(volume) {
		return volume
	}
	return fmt.Sprintf("%.11s-%.4x", volume, sha256.Sum256([]byte(volume)))
}

// StoredName is the name under which the state of one of Torpor's own volumes is kept. No pod can give that to its VM.
func StoredName(volume string) Name { return Name{VolumeNamespace, volume + storedSuffix} }

// DeviceName is the name of the Lease of any other volume.
func DeviceName(volume string) Name { return Name{VolumeNamespace, volume + deviceSuffix} }

// IsVolume reports whether the name is a volume's, and not a VM's.
func (n Name) IsVolume() bool { return n.Namespace == VolumeNamespace }

// IsDevice reports whether the name is a DeviceName.
func (n Name) IsDevice() bool { return n.IsVolume() && strings.HasSuffix(n.VM, deviceSuffix) }

// Volume returns the name of the PersistentVolume that a volume's name stands for.
func (n Name) Volume() string {
	volume, _, _ := strings.Cut(n.VM, separator)
	return volume
}
