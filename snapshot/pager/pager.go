// Package pager serves a hypervisor the files of a snapshot that is still being pulled.
//
// The pager is a process that answers a FUSE mount, fetches each page before it is first read, and meanwhile fetches all
// the others. It needs no daemon, and lasts as long as the hypervisor has the files open. A second process stands by with
// the same connection. If either is killed, the other goes on and starts a new one, so the guest only waits.
//
// Both are the calling program, executed again under another name.
package pager

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/host/fuse"
	"github.com/torpor/torpor/internal/host/process"
	"github.com/torpor/torpor/snapshot"
)

// These files are in the snapshot's directory.
const (
	// The serving process locks the byte servingByte of this file. Both processes share a lock on aliveByte.
	lockFile = ".partial/pager.lock"
	// The pager begins to fetch what no guest has asked for once this file exists, or headStart has passed.
	hurryFile = ".partial/pager.hurry"
	logFile   = ".partial/pager.log"

	servingByte, aliveByte = 0, 1
)

// job is what the processes are told. It holds secrets, so it is in memory only.
type job struct {
	Files  Files
	Access snapshot.Access
}

// Files names those that a pager serves.
type Files struct {
	// Mapped is the file that the hypervisor maps privately, if any. Others has the rest.
	Mapped string
	Others []string
}

// Names lists all the files.
func (f Files) Names() []string {
	if f.Mapped == "" {
		return f.Others
	}
	return append([]string{f.Mapped}, f.Others...)
}

// Check says why no pager can run on this host.
var Check = sync.OnceValue(func() error {
	m, err := fuse.NewMount()
	if err == nil {
		m.Close()
	}
	return err
})

// View gives the paths at which a hypervisor that is about to start finds the files of a directory. It must be closed
// once the hypervisor has them open, or has failed.
type View struct {
	dir string
	// mount is nil if the files lack nothing.
	mount *fuse.Mount
}

// Open starts a pager if the files in dir lack pages. The remote may be nil otherwise. No hypervisor may be using them.
func Open(ctx context.Context, dir string, files Files, remote *snapshot.Remote) (View, error) {
	v := View{dir: dir}
	if err := AwaitEnd(ctx, dir); err != nil {
		return v, err
	}
	if err := errors.Join(os.RemoveAll(filepath.Join(dir, lockFile)), os.RemoveAll(filepath.Join(dir, hurryFile))); err != nil || !snapshot.IsPartial(dir) {
		return v, err
	}
	if remote == nil {
		return v, fmt.Errorf("%w, and the node has no registry", snapshot.ErrPartial)
	}
	access, err := remote.AccessFor(ctx, dir)
	if err != nil {
		return v, err
	}
	mount, err := fuse.NewMount()
	if err != nil {
		return v, err
	}
	if err := start(dir, mount.Connection, job{files, access}); err != nil {
		mount.Close()
		return v, fmt.Errorf("start the pager: %w", err)
	}
	// If the pager ends at its start, the files must fail and not block.
	mount.Connection.Close()
	v.mount = &mount
	return v, nil
}

func start(dir string, c fuse.Connection, j job) error {
	lock, err := os.OpenFile(filepath.Join(dir, lockFile), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := unix.FcntlFlock(lock.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Start: aliveByte, Len: 1}); err != nil {
		return err
	}
	fd, err := unix.MemfdCreate(programName, unix.MFD_CLOEXEC)
	if err != nil {
		return err
	}
	told := os.NewFile(uintptr(fd), "the pager's job")
	defer told.Close()
	if err := json.NewEncoder(told).Encode(j); err != nil {
		return err
	}
	log, err := os.OpenFile(filepath.Join(dir, logFile), os.O_WRONLY|os.O_CREATE|os.O_TRUNC|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := command(inherited{c, lock, told}, log)
	cmd.Dir, cmd.SysProcAttr.Setsid = dir, true
	_, err = process.StartUnowned(cmd)
	return err
}

// Paged reports whether a pager serves the files.
func (v View) Paged() bool { return v.mount != nil }

// Path returns where the hypervisor finds one of the Files.
func (v View) Path(name string) string {
	if v.mount == nil {
		return filepath.Join(v.dir, name)
	}
	return v.mount.Path(name)
}

// Close leaves the pager to the hypervisor.
func (v View) Close() {
	if v.mount != nil {
		v.mount.Close()
	}
}
