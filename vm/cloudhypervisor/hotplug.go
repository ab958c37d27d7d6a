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

	"github.com/torpor/torpor/vm"
)

// eventPatience is how long an event is awaited before the API is asked. The
// hypervisor drops one that it cannot write.
const eventPatience = 30 * time.Second

var _ vm.Hotplugger = (*instance)(nil)

// hasCard reports whether the guest has a card, and whether it has been asked to give it up.
func (i *instance) hasCard(ctx context.Context, id string) (present, leaving bool, err error) {
	info, err := get[vmInfo](ctx, i.api, "vm.info")
	_, present = info.DeviceTree[id]
	return present, present && !slices.ContainsFunc(info.Config.Net, func(n netConfig) bool { return n.ID == id }), err
}

func (i *instance) AddNIC(ctx context.Context, nic vm.NIC) error {
	switch present, leaving, err := i.hasCard(ctx, card(nic).ID); {
	case leaving:
		return fmt.Errorf("the guest is still giving up its card %s", nic.MAC)
	case present || err != nil:
		return err
	default:
		return put(ctx, i.api, "vm.add-net", card(nic))
	}
}

func (i *instance) RemoveNIC(ctx context.Context, mac net.HardwareAddr) error {
	for id := cardID(mac); ; {
		// An earlier card of that id must not pass for this one.
		if err := os.Truncate(filepath.Join(i.Dir, eventsFile), 0); err != nil {
			return err
		}
		present, leaving, err := i.hasCard(ctx, id)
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
			return fmt.Errorf("wait for the guest to give up its card %s: %w", mac, err)
		}
	}
}

// happened reads the event monitor's file, whose last entry may be unfinished.
func (i *instance) happened(name, id string) bool {
	f, err := os.Open(filepath.Join(i.Dir, eventsFile))
	if err != nil {
		return false
	}
	defer f.Close()
	for events := json.NewDecoder(f); ; {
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
