// Package hostnet joins the bridge, the lease pool and netwatch into the
// network that machines use.
package hostnet

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/torpor/torpor/internal/backoff"
	"github.com/torpor/torpor/netwatch"
	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/netwatch/dhcp"
)

var relisten = backoff.Policy{First: 100 * time.Millisecond, Max: 5 * time.Second}

// Network is a bridge whose addresses come from its own pool.
type Network struct {
	*dhcp.Pool
	Bridge *bridge.Bridge
}

// tapName fits the 15 bytes of a link's name.
func tapName(id string) string {
	sum := sha256.Sum256([]byte(id))
	return fmt.Sprintf("tp%x", sum[:6])
}

// Plug returns the tap of the machine with the given id, which carries only the
// given MAC and address.
func (n Network) Plug(id string, mac net.HardwareAddr, address netip.Addr) (string, error) {
	tap := tapName(id)
	if err := n.Bridge.Plug(tap); err != nil {
		return "", err
	}
	return tap, n.Bridge.Confine(tap, mac, address)
}

// Unplug removes the machine's tap.
func (n Network) Unplug(id string) error { return n.Bridge.Unplug(tapName(id)) }

// Watch reports on the machine's address until ctx ends.
func (n Network) Watch(ctx context.Context, id string, mac net.HardwareAddr, report func(netwatch.Evidence)) {
	for attempt := 0; ; attempt++ {
		port, err := n.Bridge.Listen(tapName(id), mac)
		if err == nil {
			netwatch.Watch(ctx, mac, n.Pool, port, report)
			_ = port.Close()
			return
		}
		report(netwatch.Evidence{Problem: err.Error()})
		if relisten.Sleep(ctx, attempt) != nil {
			return
		}
	}
}
