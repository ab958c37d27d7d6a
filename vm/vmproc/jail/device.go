package jail

import (
	"crypto/rand"
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// Device is like Own or Share, for a block device. The host's own node for it keeps its owner and mode. The hypervisor
// gets another, which is made in /dev, since other file systems may forbid devices, and is removed again at once.
func (j *Jail) Device(path string, readOnly bool) string {
	var device unix.Stat_t
	private := "/dev/.torpor-" + rand.Text()
	err := unix.Stat(path, &device)
	if err == nil && device.Mode&unix.S_IFMT != unix.S_IFBLK {
		err = unix.ENOTBLK
	}
	if err == nil {
		err = unix.Mknod(private, unix.S_IFBLK|0o600, int(device.Rdev))
	}
	if err != nil {
		j.err = errors.Join(j.err, &os.PathError{Op: "lend the device", Path: path, Err: err})
		return ""
	}
	defer os.Remove(private)
	if !readOnly {
		return j.Own(private)
	}
	j.err = errors.Join(j.err, j.lend(private, 0o640))
	return pathOf(j.Inherit(j.open(private, unix.LANDLOCK_ACCESS_FS_READ_FILE)))
}
