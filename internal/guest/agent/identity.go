package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/guest"
)

const (
	restartTimeout = time.Minute
	// ownClientTime is how long a system's DHCP client gets, before the agent's takes its place.
	ownClientTime = 15 * time.Second
)

// rememberers are the services that would go on with the MAC or machine id that they started with.
var rememberers = []string{"systemd-journald.service", "systemd-networkd.service", "NetworkManager.service", "networking.service", "ifup@*.service", "dhclient*.service"}

// become makes a copy of a guest a machine of its own.
func (a *agent) become(card netlink.Link, id guest.Identity) error {
	mac, err := net.ParseMAC(id.MAC)
	if err != nil {
		return err
	}
	// A system's DHCP client must not speak under the new MAC while it has the old machine id.
	if a.command == nil {
		_ = netlink.LinkSetDown(card) // Setting the MAC would fail too.
	}
	held, _ := netlink.AddrList(card, netlink.FAMILY_ALL) // The port lets none of them out anyway.
	for _, address := range held {
		_ = netlink.AddrDel(card, &address)
	}
	if err := netlink.LinkSetHardwareAddr(card, mac); err != nil {
		return fmt.Errorf("set the MAC: %w", err)
	}
	if err := unix.Sethostname([]byte(id.Hostname)); err != nil {
		return os.NewSyscallError("set the hostname", err)
	}
	if a.command != nil {
		return a.command.rename(id)
	}
	if err := renameSystem(id); err != nil {
		return err
	}
	a.restartNetworkServices()
	// Until then, a DHCP client that was copied while it applied the parent's lease could set the old hostname again.
	return os.NewSyscallError("set the hostname", unix.Sethostname([]byte(id.Hostname)))
}

// busMachineID is most often a link to the one in /etc.
const busMachineID = "/var/lib/dbus/machine-id"

func writeBusMachineID(id string) {
	if info, err := os.Lstat(busMachineID); err == nil && info.Mode().IsRegular() {
		_ = os.WriteFile(busMachineID, []byte(id+"\n"), 0o444) // A read-only root keeps it, and the bus prefers the other.
	}
}

func (s *supervisor) rename(id guest.Identity) error {
	s.runs.Lock()
	defer s.runs.Unlock()
	writeBusMachineID(id.MachineID)
	s.files.writeEtc("hostname", id.Hostname+"\n")
	if s.files.writeEtc("machine-id", id.MachineID+"\n"); s.files.written["machine-id"] != id.MachineID+"\n" {
		return errors.New("cannot write /etc/machine-id; is the guest's disk full?")
	}
	return nil
}

func renameSystem(id guest.Identity) error {
	_ = unix.Unmount("/etc/machine-id", unix.MNT_DETACH) // systemd covers one that it has not stored yet.
	writeBusMachineID(id.MachineID)
	return errors.Join(os.WriteFile("/etc/hostname", []byte(id.Hostname+"\n"), 0o644), os.WriteFile("/etc/machine-id", []byte(id.MachineID+"\n"), 0o444))
}

// restartNetworkServices does nothing in a system without systemd.
func (a *agent) restartNetworkServices() {
	if p, err := a.children.start(guest.Workload{Args: append([]string{"systemctl", "try-restart"}, rememberers...)}, guest.TerminalSize{}); err == nil {
		for _, output := range p.outputs {
			go p.pump(output, io.Discard)
		}
		select {
		case <-p.exited:
		case <-time.After(restartTimeout):
		}
	}
}

// leaveToSystem reports whether a system gets an address for its card by itself.
// One whose configuration names the old MAC does not.
func leaveToSystem(card netlink.Link) bool {
	_ = netlink.LinkSetUp(card) // The agent's own client says why if it cannot be.
	ctx, cancel := context.WithTimeout(context.Background(), ownClientTime)
	defer cancel()
	return backoff.Policy{First: 20 * time.Millisecond, Max: 200 * time.Millisecond}.Until(ctx, func() (bool, error) {
		held, _ := netlink.AddrList(card, netlink.FAMILY_V4)
		return len(held) > 0, nil
	}) == nil
}
