package cloudhypervisor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/host/unixsock"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmproc"
)

// eventPatience is how long RemoveNIC waits for an event before it asks the API again. The hypervisor
// drops events that it cannot write.
const eventPatience = 30 * time.Second

var _ vm.Hotplugger = (*instance)(nil)

// hasNIC reports whether the guest has the NIC, and whether its removal has been requested.
func (i *instance) hasNIC(ctx context.Context, id string) (present, leaving bool, err error) {
	info, err := get[vmInfo](ctx, i.api, "vm.info")
	_, present = info.DeviceTree[id]
	configured := slices.ContainsFunc(info.Config.Net, func(n netConfig) bool { return n.ID == id })
	return present, present && !configured, err
}

func (i *instance) AddNIC(ctx context.Context, nic vm.NIC) error {
	present, leaving, err := i.hasNIC(ctx, nicConfig(nic).ID)
	switch {
	case leaving:
		return fmt.Errorf("the guest is still giving up its NIC %s; try again when it has", nic.MAC)
	case present || err != nil:
		return err
	default:
		return i.addNet(ctx, nic)
	}
}

func (i *instance) addNet(ctx context.Context, nic vm.NIC) error {
	taps, release, err := vmproc.OpenTaps(nic)
	if err != nil {
		return err
	}
	defer release()
	return put(unixsock.WithFiles(ctx, taps), i.api, "vm.add-net", nicConfig(nic))
}

func (i *instance) RemoveNIC(ctx context.Context, mac net.HardwareAddr) error {
	id := nicID(mac)
	for {
		// Clear old events, so that the removal of an earlier NIC with this id is not mistaken for
		// this one.
		if err := os.Truncate(filepath.Join(i.Dir, eventsFile), 0); err != nil {
			return err
		}
		present, leaving, err := i.hasNIC(ctx, id)
		if !present || err != nil {
			return err
		}
		if !leaving {
			if err := put(ctx, i.api, "vm.remove-device", deviceID{id}); err != nil {
				return err
			}
		}
		patience, cancel := context.WithTimeout(ctx, eventPatience)
		err = i.Await(patience, func() bool { return i.happened("device-removed", id) })
		cancel()
		if err == nil {
			return nil
		} else if ctx.Err() != nil || !errors.Is(err, context.DeadlineExceeded) {
			return fmt.Errorf("wait for the guest to give up its NIC %s: %w", mac, err)
		}
	}
}

// happened reports whether the hypervisor has logged the named event for a device. The last entry of
// the event file may be incomplete.
func (i *instance) happened(name, id string) bool {
	f, err := os.Open(filepath.Join(i.Dir, eventsFile))
	if err != nil {
		return false
	}
	defer f.Close()
	events := json.NewDecoder(f)
	for {
		var event struct {
			Event      string   `json:"event"`
			Properties deviceID `json:"properties"`
		}
		if events.Decode(&event) != nil {
			return false
		}
		if event.Event == name && event.Properties.ID == id {
			return true
		}
	}
}
