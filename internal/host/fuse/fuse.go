// Package fuse serves a fixed set of files through the kernel's FUSE interface, in a mount that has no path.
//
// It uses no FUSE library, because another process must be able to take over from a server that was killed. The
// kernel delivers each request only once, so requests are read straight into memory that all servers of a mount share.
package fuse

import (
	"errors"
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// Mount is a file system that lasts while it, or any of its files, is open.
type Mount struct {
	root *os.File
	// Connection is for Serve. The files fail once no process has it open any more.
	Connection
}

// Connection is what the servers of one mount share.
type Connection struct{ Device, Journal *os.File }

// Close closes this process's descriptors.
func (c Connection) Close() { _, _ = c.Device.Close(), c.Journal.Close() }

// NewMount returns a mount whose files block until a server runs. It needs CAP_SYS_ADMIN.
func NewMount() (m Mount, err error) {
	defer func() {
		if err != nil {
			m.Close()
		}
	}()
	// The device is not opened with package os, which would make it non-blocking.
	device, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return m, &os.PathError{Op: "open", Path: "/dev/fuse", Err: err}
	}
	m.Device = os.NewFile(uintptr(device), "/dev/fuse")
	journal, err := unix.MemfdCreate("fuse-journal", unix.MFD_CLOEXEC)
	if err != nil {
		return m, err
	}
	m.Journal = os.NewFile(uintptr(journal), "the FUSE journal")
	if err := m.Journal.Truncate(workers * slotBytes); err != nil {
		return m, err
	}
	root, err := mount(device)
	if err != nil {
		return m, fmt.Errorf("mount a FUSE file system (this needs CAP_SYS_ADMIN, and the system calls fsopen, fsconfig and fsmount): %w", err)
	}
	m.root = os.NewFile(uintptr(root), "the FUSE mount")
	return m, nil
}

func mount(device int) (root int, err error) {
	context, err := unix.Fsopen("fuse", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return 0, err
	}
	defer unix.Close(context)
	for key, value := range map[string]int{"fd": device, "rootmode": 40000, "user_id": os.Geteuid(), "group_id": os.Getegid()} {
		err = errors.Join(err, unix.FsconfigSetString(context, key, strconv.Itoa(value)))
	}
	// The kernel checks each file's owner and mode, as on any other file system.
	err = errors.Join(err, unix.FsconfigSetFlag(context, "allow_other"), unix.FsconfigSetFlag(context, "default_permissions"))
	if err == nil {
		err = unix.FsconfigCreate(context)
	}
	if err != nil {
		return 0, err
	}
	return unix.Fsmount(context, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_NODEV|unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NOEXEC)
}

// Path returns a path to the named file, which works in this process until Close.
func (m Mount) Path(name string) string { return fmt.Sprintf("/proc/self/fd/%d/%s", m.root.Fd(), name) }

// Close leaves the mount to those that have its files open.
func (m Mount) Close() {
	_ = m.root.Close()
	m.Connection.Close()
}
