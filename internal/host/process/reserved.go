package process

import (
	"errors"

	"golang.org/x/sys/unix"
)

// LeaveReservedBlocks has a disk be full for the calling thread when it is for a hypervisor, which is not root. If a
// helper wrote a guest's data into the blocks that ext4 reserves for root, the room that the node frees for a save would
// only refill those. The caller must be locked to its thread, and can open few files until it calls restore.
func LeaveReservedBlocks() (restore func(), err error) {
	const nobody = 65534
	before, err := unix.SetfsuidRetUid(nobody)
	header, sets := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	restore = func() { _ = unix.Setfsuid(before) } // The thread has had that ID, so this cannot fail.
	if err := errors.Join(err, unix.Capget(&header, &sets[0])); err != nil {
		return restore, err
	}
	sets[0].Effective &^= 1 << unix.CAP_SYS_RESOURCE
	return restore, unix.Capset(&header, &sets[0])
}
