// Package jail starts a hypervisor so that a guest which takes it over gains next to nothing.
//
// The hypervisor runs as a user of its own, with no capabilities and no network. It cannot enter the state directory.
// It inherits a descriptor for each of its files instead, and opens them as /proc/self/fd/N. Landlock keeps it from
// all other files but those of the system's programs. None of this needs a namespace or CAP_SYS_ADMIN.
package jail

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/host/process"
	"github.com/torpor/torpor/internal/host/seccomp"
)

// firstFD is the first descriptor that a jail hands out. Those below it have fixed meanings.
const firstFD = 20

// Jail collects what one hypervisor may use. Its methods keep their errors for Command. It must be closed once the
// hypervisor has started.
type Jail struct {
	// credential is nil if the hypervisor has to run as the daemon's user.
	credential *syscall.Credential
	// inherited are the descriptors from firstFD on, and opened are those that the jail must close.
	inherited, opened []*os.File
	grants            []grant
	workDir           string
	// private is set by SharePrivately.
	private *privateFile
	err     error
}

// New returns a jail for a hypervisor that needs the given devices.
func New(devices ...string) *Jail {
	j := &Jail{workDir: "/"}
	if CheckUsers(devices...) == nil {
		j.credential, j.err = newUser(devices)
	}
	for _, path := range devices {
		j.open(path, readWrite)
	}
	return j
}

// open returns a descriptor that only names the file, and grants that access to it. It returns nil after an error.
func (j *Jail) open(path string, access uint64) *os.File {
	file, err := os.OpenFile(path, unix.O_PATH, 0)
	if err != nil {
		j.err = errors.Join(j.err, err)
		return nil
	}
	j.opened, j.grants = append(j.opened, file), append(j.grants, grant{file, access})
	return file
}

// Inherit hands an open file to the hypervisor, and returns its descriptor's number there. The caller closes it.
func (j *Jail) Inherit(file *os.File) int {
	j.inherited = append(j.inherited, file)
	return firstFD + len(j.inherited) - 1
}

func pathOf(fd int) string { return fmt.Sprint("/proc/self/fd/", fd) }

// Own lets the hypervisor, and no other, read and write a file. It returns the path by which the hypervisor opens it.
func (j *Jail) Own(path string) string {
	j.err = errors.Join(j.err, j.lend(path, 0o660))
	return pathOf(j.Inherit(j.open(path, readWrite)))
}

// Share lets the hypervisor read a file that others may use too. The file becomes readable by everyone who can
// reach it, so it must be in a private directory.
func (j *Jail) Share(path string) string {
	if info, err := os.Stat(path); err == nil && info.Mode().Perm() != 0o644 {
		j.err = errors.Join(j.err, os.Chmod(path, 0o644))
	}
	return pathOf(j.Inherit(j.open(path, unix.LANDLOCK_ACCESS_FS_READ_FILE)))
}

// WorkIn gives the hypervisor a working directory, in which it can create files and sockets. It cannot remove or
// replace what the daemon puts there.
func (j *Jail) WorkIn(dir string) {
	j.err = errors.Join(j.err, j.lend(dir, fs.ModeSticky|0o770))
	if file := j.open(dir, workDirAccess); file != nil {
		// The child changes its directory after its user, and while it still has the daemon's descriptors.
		j.workDir = pathOf(int(file.Fd()))
	}
}

// lend gives a file to the hypervisor's group, with the given mode. The daemon remains its owner.
func (j *Jail) lend(path string, mode fs.FileMode) error {
	if j.credential != nil {
		if err := os.Chown(path, -1, int(j.credential.Gid)); err != nil {
			return err
		}
	}
	return os.Chmod(path, mode)
}

// Command returns the hypervisor's command, which must be started on a thread that has called Restrict.
func (j *Jail) Command(program string, args ...string) (*exec.Cmd, error) {
	// A guest must be able to wake under a program that was installed for its owner alone. The doctor finds such hypervisors.
	if info, err := os.Stat(program); err == nil && info.Mode()&0o005 != 0o005 {
		j.credential = nil
	}
	path := j.reach(program)
	cmd := &exec.Cmd{Path: path, Args: append([]string{program}, args...), Dir: j.workDir, SysProcAttr: &syscall.SysProcAttr{Credential: j.credential}}
	for n, file := range j.inherited {
		process.Pass(cmd, firstFD+n, file)
	}
	return cmd, j.err
}

// reach returns a path to the program that also works if it is installed below a private directory. A program in
// PREFIX/bin may read all of PREFIX, where its libraries and firmware are.
func (j *Jail) reach(program string) string {
	resolved, err := filepath.EvalSymlinks(program)
	j.err = errors.Join(j.err, err)
	prefix := filepath.Dir(filepath.Dir(resolved))
	below, _ := filepath.Rel(prefix, resolved) // The one path is below the other.
	if info, err := os.Stat(prefix); err == nil && prefix != "/" && info.Mode()&0o001 != 0 && slices.Contains([]string{"bin", "sbin", "libexec"}, filepath.Dir(below)) {
		return filepath.Join(pathOf(j.Inherit(j.open(prefix, treeAccess))), below)
	}
	return pathOf(j.Inherit(j.open(resolved, programAccess)))
}

// Restrict confines the calling thread and the programs that it starts. The thread must not be used again.
func (j *Jail) Restrict() error {
	// Hypervisors need Unix sockets to listen on, and for questions about their taps. io_uring would get around the filter.
	err := seccomp.Restrict(
		seccomp.When(unix.SYS_SOCKET, seccomp.Fail(unix.EPERM), seccomp.Argument{N: 0, Test: bpf.JumpNotEqual, Value: unix.AF_UNIX}),
		seccomp.When(unix.SYS_CONNECT, seccomp.Fail(unix.EPERM)),
		seccomp.When(unix.SYS_IO_URING_SETUP, seccomp.Fail(unix.ENOSYS)))
	if err == nil {
		err = restrictFiles(j.grants)
	}
	if err == nil && j.private != nil {
		err = j.private.intercept()
	}
	if err == nil && j.credential == nil {
		// A change of user would drop the capabilities. After a seccomp filter, a program gets none that its parent lacks.
		var none [2]unix.CapUserData
		err = unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &none[0])
	}
	return err
}

// Close frees the jail's descriptors. A hypervisor that has started keeps its own.
func (j *Jail) Close() {
	for _, file := range j.opened {
		_ = file.Close() // Nothing is written through these.
	}
}
