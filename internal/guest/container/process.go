package container

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/moby/sys/user"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/guest"
)

// process is a workload, resolved against the files of its container.
type process struct {
	path, dir  string
	env        []string
	credential syscall.Credential
}

// prepareProcess resolves a workload in the root of the calling thread, and puts that thread under the workload's limits.
func prepareProcess(w guest.Workload, stdio Stdio) (p process, err error) {
	if len(w.Args) == 0 {
		return p, errors.New("neither the image nor the pod gives a command")
	}
	var home string
	p.credential, home, err = lookupUser(w.User, w.Security, "/etc/passwd", "/etc/group")
	if err != nil {
		return p, err
	}
	// The streams belong to the program's user, so that it can open them again as /dev/stdout and the like.
	for n, stream := range stdio {
		if n > 0 || w.Stdin || w.TTY {
			err = errors.Join(err, stream.Chown(int(p.credential.Uid), -1))
		}
	}
	if err != nil {
		return p, err
	}
	hostname, _ := os.Hostname() // The kernel always has one.
	p.env, p.dir = w.Environment(home, hostname), filepath.Join("/", w.Dir)
	// The working directory of a replacement pod does not exist until that pod's own command has started.
	if _, err := os.Stat(p.dir); err != nil {
		p.dir = "/"
	}
	p.path, err = lookPath(w.Args[0], p.dir, p.env)
	if err != nil {
		return p, err
	}
	return p, limitThread(w.Security)
}

// lookupUser resolves "user[:group]" in an image's files, and returns the credentials and the home directory.
// A numeric id need not be listed there, and the files need not exist.
func lookupUser(spec string, limits guest.Security, passwd, groups string) (credential syscall.Credential, home string, err error) {
	name, _, _ := strings.Cut(spec, ":")
	defaults := &user.ExecUser{Home: "/"}
	found, err := user.GetExecUserPath(spec, defaults, passwd, groups)
	if err != nil {
		return credential, "", fmt.Errorf("%q is not a user of the image: %w", spec, err)
	}
	if found.Uid == 0 && limits.NonRoot {
		return credential, "", guest.ErrRunsAsRoot
	}
	ids := []int{found.Gid}
	// The image's groups for a user apply even if the pod gives that user another primary group.
	if member, err := user.GetExecUserPath(name, defaults, passwd, groups); err == nil && !limits.OnlyGroups {
		ids = append(ids, member.Sgids...)
	}
	if slices.ContainsFunc(append(ids, found.Uid), func(id int) bool { return id < 0 || id >= math.MaxUint32 }) {
		return credential, "", fmt.Errorf("the image gives %q an id that is out of range", spec)
	}
	all := slices.Clone(limits.Groups)
	for _, id := range ids {
		all = append(all, uint32(id))
	}
	slices.Sort(all)
	return syscall.Credential{Uid: uint32(found.Uid), Gid: uint32(found.Gid), Groups: slices.Compact(all)}, cmp.Or(found.Home, "/"), nil
}

// lookPath finds a program in the PATH of env, rather than in the agent's own.
func lookPath(name, dir string, env []string) (string, error) {
	if strings.Contains(name, "/") {
		return name, nil
	}
	for _, entry := range env {
		if list, is := strings.CutPrefix(entry, "PATH="); is {
			for _, place := range filepath.SplitList(list) {
				if !filepath.IsAbs(place) {
					place = filepath.Join(dir, place)
				}
				if path, err := exec.LookPath(filepath.Join(place, name)); err == nil {
					return path, nil
				}
			}
		}
	}
	return "", &exec.Error{Name: name, Err: exec.ErrNotFound}
}

// limitThread applies limits to the calling thread, and so to every program that it executes.
func limitThread(limits guest.Security) error {
	if limits.NoEscalation {
		if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
			return os.NewSyscallError("forbid privilege escalation", err)
		}
	}
	for capability := range 64 {
		if !dropped(limits, capability) {
			continue
		}
		// EINVAL means that this kernel does not have the capability, so there is nothing to drop.
		if err := unix.Prctl(unix.PR_CAPBSET_DROP, uintptr(capability), 0, 0, 0); err != nil && !errors.Is(err, unix.EINVAL) {
			return os.NewSyscallError("drop a capability", err)
		}
	}
	return nil
}

func dropped(limits guest.Security, capability int) bool { return limits.Dropped>>capability&1 == 1 }
