package volumes

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/base/units"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/volume"
)

// ErrDirectory marks a volume that has no block device.
var ErrDirectory = errors.New("it exists only as a directory of the host, with which a VM cannot hibernate; " +
	"use the storage class torpor, or a volume with the volumeMode Block")

// Storage is the cluster's storage. Every call may be repeated.
type Storage interface {
	// Publish returns the path of a claim's device on the host.
	Publish(ctx context.Context, pod spec.Pod, claim spec.Claim) (path string, err error)
	// Unpublish undoes all or any part of Publish, even if the claim and its volume no longer exist.
	Unpublish(ctx context.Context, volume string, device spec.Device) error
	// Expand has the host see the new size of a device that has grown.
	Expand(ctx context.Context, claim spec.Claim) error
	// DevicesChanged says that Manager.Devices may have another result. It must not block.
	DevicesChanged()
	// NodeIsGone reports whether an administrator has deleted a Node, or declared it out of service.
	NodeIsGone(ctx context.Context, node string) bool
}

// attachDevice stores the user before it does anything that must be undone, and takes the Lease before it looks at the device.
func (m *Manager) attachDevice(ctx context.Context, q Request) error {
	c := q.Claim
	unlock, err := m.busy.Lock(ctx, spec.DeviceName(c.Volume).VM)
	if err != nil {
		return err
	}
	defer unlock()
	d, user := m.device(c.Volume), deviceUser{User: q.user()}
	if err := cmp.Or(d.damage, m.checkUsers(q, d.users())); err != nil {
		return err
	}
	lease, err := ownership.ReadDevice(ctx, m.Cluster, c.Volume, c.Device, q.Pod)
	switch {
	case err != nil:
		return err
	case lease.Held() && lease.Node != m.Node && !m.storage.NodeIsGone(ctx, lease.Node):
		return ownership.InUse(lease.Pod, lease.Node)
	case user.Writes && q.Snapshot != "" && !slices.Contains([]string{q.Snapshot, cmp.Or(q.Saved.From.Over, q.Snapshot)}, lease.Stamp().Snapshot):
		return ErrChanged
	}

	d.Version, d.Volume, d.Device, d.Raw = deviceVersion, c.Volume, c.Device, c.Raw && !c.Mounted
	if err := m.saveDevice(d.with(user)); err != nil {
		return err
	}
	stamp := lease.Stamp()
	// A reader too keeps the writers of other nodes away, if there can be any.
	if !c.Immutable {
		if err := lease.Hold(ctx, m.Node, q.VM, q.Pod, stamp); err != nil {
			return err
		}
	}
	if d, err = m.publish(ctx, q); err != nil {
		return err
	}
	if user.Seen, err = d.check(ctx, q, stamp); err != nil && !errors.Is(err, ErrChanged) {
		return err
	}
	// Either the VM is about to write, or the stamp has proved wrong.
	if user.Writes {
		err = cmp.Or(lease.Hold(ctx, m.Node, q.VM, q.Pod, ownership.Stamp{}), err)
	}
	if err != nil {
		return err
	}
	q.Show("checking whether the volume " + c.Volume + " is empty")
	defer q.Show("")
	due, err := needsFormat(ctx, q, d.Path)
	if due {
		err = m.format(ctx, q, d.Path)
	}
	if err != nil {
		return err
	}
	user.Ready, user.Version, user.Written = true, cmp.Or(q.Saved.Version, rand.Text()), volume.Written(d.Number)
	return m.saveDevice(d.with(user))
}

// publish returns the record with the block device, which nothing else on the host is known to write to.
func (m *Manager) publish(ctx context.Context, q Request) (deviceRecord, error) {
	d := m.device(q.Claim.Volume)
	path, err := m.storage.Publish(ctx, q.Pod, q.Claim)
	var found unix.Stat_t
	if err == nil {
		err = os.NewSyscallError("find "+path, unix.Stat(path, &found))
	}
	if err == nil && found.Mode&unix.S_IFMT != unix.S_IFBLK {
		err = ErrDirectory
	}
	if errors.Is(err, ErrDirectory) {
		return d, lifecycle.Because(lifecycle.InvalidPod, err)
	}
	if err != nil {
		return d, lifecycle.Because(lifecycle.VolumeUnavailable, err)
	}
	if !q.Claim.ReadOnly {
		// The kernel refuses this for a device that is mounted, or is part of another.
		alone, err := os.OpenFile(path, os.O_RDONLY|os.O_EXCL, 0)
		if errors.Is(err, unix.EBUSY) {
			return d, lifecycle.Because(lifecycle.VolumeInUse, fmt.Errorf("the host itself uses %s", path))
		}
		if err != nil {
			return d, lifecycle.Because(lifecycle.VolumeUnavailable, err)
		}
		_ = alone.Close()
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	for name, other := range m.devices {
		// Two PersistentVolumes may name one device.
		if name != d.Volume && other.Number == found.Rdev && other.Boot == hostBoot() {
			if err := m.checkUsers(q, other.users()); err != nil {
				return d, err
			}
		}
	}
	if d.Boot != hostBoot() {
		// Other readers must attach again.
		d.Users = slices.Clone(d.Users)
		for n := range d.Users {
			d.Users[n].Ready = false
		}
	}
	d.Path, d.Number, d.Boot = path, found.Rdev, hostBoot()
	m.devices[d.Volume] = d
	return d, nil
}

// check returns ErrChanged if anyone has written to the device since the guest was saved, even one who takes no Lease.
// It also returns what a reader has seen.
func (d deviceRecord) check(ctx context.Context, q Request, stamp ownership.Stamp) (seen string, err error) {
	matches := true
	switch {
	case q.Claim.ReadOnly && d.Raw:
		seen, err = d.wholeDigest(ctx, q.Saved.Seen)
		matches = seen == q.Saved.Seen
	case q.Claim.ReadOnly:
		seen, err = volume.Digest(ctx, d.Path, volume.HeadBytes)
		matches = seen == q.Saved.Seen
	case q.Snapshot != "":
		var digest string
		digest, err = volume.Digest(ctx, d.Path, volume.HeadBytes)
		if matches = digest == q.Saved.Seen; matches && err == nil && stamp.Digest != "" {
			digest, err = d.wholeDigest(ctx, stamp.Digest)
			matches = digest == stamp.Digest
		}
	}
	if err == nil && !matches && q.Snapshot != "" {
		err = ErrChanged
	}
	return seen, err
}

// wholeDigest reads all of a device, which is the only way to know that no one has written to a raw one. It leaves
// out whatever the device has grown by since an earlier digest, unless that is empty.
func (d deviceRecord) wholeDigest(ctx context.Context, earlier string) (string, error) {
	length, _, _ := strings.Cut(earlier, ":")
	size, err := strconv.ParseInt(length, 10, 64)
	if err != nil {
		if size, err = volume.Size(d.Path); err != nil {
			return "", err
		}
	}
	digest, err := volume.Digest(ctx, d.Path, size)
	return fmt.Sprint(size, ":", digest), err
}

// look returns the fields of those names of a VM's disk. They are empty for a device that the VM does not hold, and its guest then never resumes.
func (d deviceRecord) look(ctx context.Context, vm string) (seen, version string, err error) {
	u := d.user(vm)
	if !u.Writes {
		return u.Seen, "", nil
	}
	if err := durable.Sync(d.Path); err != nil {
		return "", "", err
	}
	switch written := volume.Written(d.Number); written {
	case "":
		version = rand.Text()
	case u.Written:
		version = u.Version
	default:
		version = fmt.Sprintf("%.16x", sha256.Sum256([]byte(u.Version+d.Boot+written)))
	}
	seen, err = volume.Digest(ctx, d.Path, volume.HeadBytes)
	return seen, version, err
}

// detachDevice first stores that the VM may no longer use the device, and removes the user only once all is undone.
func (m *Manager) detachDevice(ctx context.Context, vm, name, saved string) error {
	unlock, err := m.busy.Lock(ctx, spec.DeviceName(name).VM)
	if err != nil {
		return err
	}
	defer unlock()
	d := m.device(name)
	user := d.user(vm)
	if user.VM == "" {
		return nil
	}
	if user.Ready && user.Writes {
		user.Ready, user.Stamp = false, d.stampFor(ctx, saved)
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := m.saveDevice(d.with(user)); err != nil {
			return err
		}
	}
	if err := m.leaveLease(ctx, d, user); err != nil {
		return err
	}
	if len(d.Users) == 1 {
		user.Ready = false
		if err := m.saveDevice(d.with(user)); err != nil {
			return err
		}
		if err := m.storage.Unpublish(ctx, name, d.Device); err != nil {
			return lifecycle.Because(lifecycle.VolumeUnavailable, err)
		}
	}
	return m.saveDevice(d.without(vm))
}

// leaveLease passes the Lease to another reader on the node, or else releases it. A VM that never came to write leaves
// the stamp that it found.
func (m *Manager) leaveLease(ctx context.Context, d deviceRecord, user deviceUser) error {
	lease, err := ownership.ReadDevice(ctx, m.Cluster, d.Volume, d.Device, user.Pod)
	switch others := d.without(user.VM).Users; {
	case err != nil || !lease.HeldBy(user.VM):
		return err
	case len(others) > 0:
		return lease.Hold(ctx, m.Node, others[0].VM, others[0].Pod, lease.Stamp())
	default:
		return lease.Release(ctx, cmp.Or(lease.Stamp(), user.Stamp))
	}
}

// stampFor flushes what a VM has written, and returns the stamp for its snapshot. A device that fails has none, and can still be detached.
func (d deviceRecord) stampFor(ctx context.Context, saved string) ownership.Stamp {
	stamp := ownership.Stamp{Snapshot: saved}
	switch {
	case d.Boot == hostBoot():
	case d.Raw:
		// It has not been digested whole, and anyone may have written to it while the host was down.
		return ownership.Stamp{}
	default:
		return stamp
	}
	err := durable.Sync(d.Path)
	if err == nil && d.Raw && saved != "" {
		stamp.Digest, err = d.wholeDigest(ctx, "")
	}
	if err != nil {
		return ownership.Stamp{}
	}
	return stamp
}

func (m *Manager) growDevice(ctx context.Context, claim spec.Claim) (bytes int64, err error) {
	if err = m.storage.Expand(ctx, claim); err == nil {
		bytes, err = volume.Size(m.device(claim.Volume).Path)
	}
	if err == nil && bytes < claim.Bytes {
		err = fmt.Errorf("its device still has %s of the %s that its PersistentVolume names", units.Bytes(bytes), units.Bytes(claim.Bytes))
	}
	return bytes, lifecycle.Because(lifecycle.VolumeUnavailable, err)
}
