package network

import (
	"context"
	"net/netip"

	"github.com/torpor/torpor/netwatch"
	"github.com/torpor/torpor/netwatch/dhcp"
)

// Untouched is the network for commands that save guests while no daemon runs. It assumes that every
// address and tap is as the daemon left it and changes nothing, so it needs no network settings.
type Untouched struct{}

// Reserve returns the address that the VM already has.
func (Untouched) Reserve(_ NIC, has netip.Addr) (netip.Addr, error) { return has, nil }

// Plug returns the name of the VM's existing tap.
func (Untouched) Plug(c NIC, _ netip.Addr) (string, error) { return TapName(c.Owner), nil }

// Unplug leaves the tap in place for the VM's next start.
func (Untouched) Unplug(string) error { return nil }

// ExternalDHCP reports false.
func (Untouched) ExternalDHCP(NIC) bool { return false }

// MTU implements machine.Network.
func (Untouched) MTU(NIC) int { return 0 }

// Advise leaves the DHCP options unchanged.
func (Untouched) Advise(NIC, dhcp.Advice) error { return nil }

// Release keeps the address.
func (Untouched) Release(string) error { return nil }

// Retain keeps every address.
func (Untouched) Retain(func(id string) bool) error { return nil }

// Check finds nothing wrong.
func (Untouched) Check(NIC) TapCondition { return TapCondition{} }

// Traffic counts nothing.
func (Untouched) Traffic(string) (received, sent uint64, err error) { return 0, 0, nil }

// Watch reports nothing.
func (Untouched) Watch(context.Context, NIC, func(netwatch.Evidence)) {}
