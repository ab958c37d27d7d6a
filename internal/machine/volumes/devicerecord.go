package volumes

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
)

const deviceVersion, deviceSuffix = 1, ".json"

// deviceRecord is what the node stores of a device, from before it is published until after it is unpublished.
// Its JSON is a stored format.
type deviceRecord struct {
	Version int         `json:"version"`
	Volume  string      `json:"volume"`
	Device  spec.Device `json:"device"`
	// Raw is true if the device need not hold a file system, whose superblock would show that it has been written to.
	Raw bool `json:"raw,omitempty"`
	// Path and Number are those of the block device, during the host's boot with the given ID.
	Path   string       `json:"path,omitempty"`
	Number uint64       `json:"number,omitempty"`
	Boot   string       `json:"boot,omitempty"`
	Users  []deviceUser `json:"users"`

	// damage says why the record cannot be read. No VM gets the device then.
	damage error
}

type deviceUser struct {
	state.User
	// Ready is true from when the VM may use the device until it begins to detach.
	Ready bool `json:"ready,omitempty"`
	// Seen is the digest of what a reader found.
	Seen string `json:"seen,omitempty"`
	// Version is that of the writer's disk when it attached, and Written is what volume.Written returned then.
	Version string `json:"version,omitempty"`
	Written string `json:"written,omitempty"`
	// Stamp is what a writer that is detaching leaves in the Lease.
	Stamp ownership.Stamp `json:"stamp,omitzero"`
}

// hostBoot tells this boot of the host from all others, since a device's path and number last only that long.
var hostBoot = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // Every Linux has it.
	return strings.TrimSpace(string(id))
})

// user returns the zero value if the VM does not hold the device.
func (d deviceRecord) user(vm string) deviceUser {
	if n := slices.IndexFunc(d.Users, func(u deviceUser) bool { return u.VM == vm }); n >= 0 {
		return d.Users[n]
	}
	return deviceUser{}
}

func (d deviceRecord) without(vm string) deviceRecord {
	d.Users = slices.DeleteFunc(slices.Clone(d.Users), func(u deviceUser) bool { return u.VM == vm })
	return d
}

func (d deviceRecord) with(u deviceUser) deviceRecord {
	d = d.without(u.VM)
	d.Users = append(d.Users, u)
	return d
}

func (d deviceRecord) users() (all []state.User) {
	for _, u := range d.Users {
		all = append(all, u.User)
	}
	return all
}

func (m *Manager) devicePath(volume string) string {
	return filepath.Join(m.DeviceDir, volume+deviceSuffix)
}

func (m *Manager) loadDevices() error {
	entries, err := os.ReadDir(m.DeviceDir)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	for _, entry := range entries {
		if volume, is := strings.CutSuffix(entry.Name(), deviceSuffix); is {
			d, err := durable.Read[deviceRecord](m.devicePath(volume), deviceVersion)
			if err != nil {
				d = deviceRecord{damage: fmt.Errorf("%w; once no VM on the node has the volume, remove that file and restart the daemon", err)}
				m.Log.Error("a volume is held up", "volume", volume, "error", d.damage)
			}
			m.devices[volume] = d
		}
	}
	return nil
}

// device returns the zero value if the node has no record.
func (m *Manager) device(volume string) deviceRecord {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.devices[volume]
}

// saveDevice stores the record, or removes one without users.
func (m *Manager) saveDevice(d deviceRecord) (err error) {
	path := m.devicePath(d.Volume)
	if len(d.Users) == 0 {
		err = os.RemoveAll(path)
	} else if err = os.MkdirAll(m.DeviceDir, 0o700); err == nil {
		err = durable.Write(path, d)
	}
	if err != nil {
		return err
	}
	defer m.storage.DevicesChanged()
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.devices[d.Volume] = d; len(d.Users) == 0 {
		delete(m.devices, d.Volume)
	}
	return nil
}
