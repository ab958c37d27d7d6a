package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"time"

	securejoin "github.com/cyphar/filepath-securejoin"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/guest"
)

const (
	restartTimeout = time.Minute
	// ownClientTime is how long the agent waits for a full-OS guest's own DHCP client before it takes
	// over.
	ownClientTime = 15 * time.Second
)

// identityServices keep using the MAC or machine id that they started with until they are restarted.
var identityServices = []string{"systemd-journald.service", "systemd-networkd.service", "NetworkManager.service", "networking.service", "ifup@*.service", "dhclient*.service"}

// assumeIdentity gives a forked or cloned guest its own MAC, hostname and machine id.
func (a *agent) assumeIdentity(nic netlink.Link, id guest.Identity) error {
	mac, err := net.ParseMAC(id.MAC)
	if err != nil {
		return err
	}
	// Take the NIC down, so that a full-OS guest's DHCP client does not use the new MAC with the old
	// machine id.
	if a.pod == nil {
		// If this fails, setting the MAC fails too and reports why.
		_ = netlink.LinkSetDown(nic)
	}
	// Errors are ignored, because the tap's filter blocks the old addresses anyway.
	held, _ := netlink.AddrList(nic, netlink.FAMILY_ALL)
	for _, address := range held {
		_ = netlink.AddrDel(nic, &address)
	}
	if err := netlink.LinkSetHardwareAddr(nic, mac); err != nil {
		return fmt.Errorf("set the MAC: %w", err)
	}
	if err := unix.Sethostname([]byte(id.Hostname)); err != nil {
		return os.NewSyscallError("set the hostname", err)
	}
	if a.pod != nil {
		return a.pod.files.rename(id, a.pod.roots())
	}
	if err := renameOS(id); err != nil {
		return err
	}
	a.restartNetworkServices()
	// Set the hostname again. A DHCP client that was forked while it applied the parent's lease may
	// have restored the old one.
	return os.NewSyscallError("set the hostname", unix.Sethostname([]byte(id.Hostname)))
}

// writeBusMachineID replaces D-Bus's machine id in a root, unless that is a link to /etc/machine-id, as it usually is.
func writeBusMachineID(root, id string) {
	dir, err := securejoin.SecureJoin(root, "/var/lib/dbus")
	path := filepath.Join(dir, "machine-id")
	if info, missing := os.Lstat(path); err == nil && missing == nil && info.Mode().IsRegular() {
		// A failure is harmless, because /etc/machine-id is preferred.
		_ = os.WriteFile(path, []byte(id+"\n"), 0o444)
	}
}

// roots returns the directory of every root that the pod's containers have.
func (p *pod) roots() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	roots := []string{diskDir}
	for _, c := range p.containers {
		for use := range c.images {
			if use.Reference != "" && !use.Volume {
				roots = append(roots, filesOf(c.name, use))
			}
		}
	}
	return roots
}

// rename gives the roots the new machine id.
func (f *files) rename(id guest.Identity, roots []string) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	err := f.writeEtc("hostname", id.Hostname+"\n")
	for _, root := range roots {
		writeBusMachineID(root, id.MachineID)
		etc, unresolved := securejoin.SecureJoin(root, "/etc")
		// A new file is renamed into place, because an image may have a dangling link there.
		path := filepath.Join(etc, "machine-id")
		if failed := cmp.Or(unresolved, os.MkdirAll(etc, 0o755), os.WriteFile(path+".new", []byte(id.MachineID+"\n"), 0o644)); failed != nil {
			return fmt.Errorf("cannot write /etc/machine-id; is the guest's disk full? %w", failed)
		}
		err = errors.Join(err, os.Rename(path+".new", path))
	}
	return err
}

func renameOS(id guest.Identity) error {
	// systemd mounts over the file while its machine id has not been stored.
	_ = unix.Unmount("/etc/machine-id", unix.MNT_DETACH)
	writeBusMachineID("/", id.MachineID)
	return errors.Join(os.WriteFile("/etc/hostname", []byte(id.Hostname+"\n"), 0o644), os.WriteFile("/etc/machine-id", []byte(id.MachineID+"\n"), 0o444))
}

// restartNetworkServices restarts those of identityServices that are running. It does nothing in a
// guest without systemd.
func (a *agent) restartNetworkServices() {
	args := append([]string{"systemctl", "try-restart"}, identityServices...)
	p, err := a.children.exec(0, guest.Workload{Args: args}, guest.TerminalSize{})
	if err != nil {
		return
	}
	for _, output := range p.outputs {
		go p.pump(output, io.Discard)
	}
	select {
	case <-p.exited:
	case <-time.After(restartTimeout):
	}
}

// awaitOwnClient reports whether a full-OS guest's own DHCP client gets an address in time. It does
// not if the guest's network configuration names the old MAC.
func awaitOwnClient(nic netlink.Link) bool {
	// If this fails, the agent's DHCP client fails too and logs why.
	_ = netlink.LinkSetUp(nic)
	ctx, cancel := context.WithTimeout(context.Background(), ownClientTime)
	defer cancel()
	return backoff.Policy{First: 20 * time.Millisecond, Max: 200 * time.Millisecond}.Until(ctx, func() (bool, error) {
		held, _ := netlink.AddrList(nic, netlink.FAMILY_V4)
		return len(held) > 0, nil
	}) == nil
}
