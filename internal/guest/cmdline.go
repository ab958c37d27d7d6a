package guest

import "regexp"

var plainName = regexp.MustCompile(`^[a-z0-9.-]{1,64}$`)

// ModuleDir is the initramfs directory whose kernel modules the agent loads, in
// the order of their names.
const ModuleDir = "modules"

// DisklessCmdline boots a guest whose agent only answers the protocol.
//
// A panic reboots at once, which ends the hypervisor. The kernel's timer check is off because it
// panics when a busy host delays the guest's first interrupts. The self-tests of its ciphers take a sixth of its boot.
const DisklessCmdline = "console=ttyS0 quiet panic=-1 no_timer_check cryptomgr.notests"

// Cmdline boots a guest whose first disk is its root. The kernel hands what
// follows "--" to the agent.
const Cmdline = DisklessCmdline + " -- /dev/vda"

// FullOSCmdline returns the kernel command line of a full-OS guest. It turns off predictable interface
// names, so that the NIC has the same name under every hypervisor. machineID is set only for a fork or
// a clone.
func FullOSCmdline(hostname, machineID string) string {
	line := "console=ttyS0 panic=-1 no_timer_check root=/dev/vda rw net.ifnames=0"
	if plainName.MatchString(hostname) {
		line += " hostname=" + hostname + " systemd.hostname=" + hostname
	}
	if plainName.MatchString(machineID) {
		line += " systemd.machine_id=" + machineID
	}
	return line
}
