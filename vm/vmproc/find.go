package vmproc

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/prometheus/procfs"

	"github.com/torpor/torpor/internal/host/process"
	"github.com/torpor/torpor/internal/host/unixsock"
	"github.com/torpor/torpor/vm/vmproc/jail"
)

const (
	// dirVariable is the environment variable that holds the directory in which a hypervisor was
	// started. Unlike a file, it lasts exactly as long as the process.
	dirVariable = "TORPOR_VM_DIR"
	// runDir is the name of the hypervisor's directory inside the VM's directory.
	runDir = "run"
	// askTimeout limits the wait for a hypervisor that has to be asked for the path of its disk.
	askTimeout = 2 * time.Second
)

// Found is a running hypervisor. It holds nothing that must be released.
type Found struct {
	// Dir is the directory that the hypervisor was started in, root/ID/run.
	Dir string
	// PID is the hypervisor's process ID.
	PID int
	// User is its user ID.
	User uint64
	// Now is the current path of that directory. It equals Dir unless someone has moved the directory.
	// It is empty if the directory was deleted, or was moved out of the mount through which the
	// hypervisor opened it. systemd's StateDirectory= is such a mount.
	Now string
	// Deleted is true if the directory no longer exists anywhere.
	Deleted bool

	lock    os.FileInfo
	started uint64
}

// Find lists the hypervisors that a daemon started in a directory root/ID/run,
// also if that has since been moved or deleted.
//
// It misses one case: a Cloud Hypervisor without dirVariable whose directory was
// first moved out of root and then deleted.
func Find(root string) ([]Found, error) {
	all, err := procfs.AllProcs()
	if err != nil {
		return nil, fmt.Errorf("list the host's processes: %w", err)
	}
	var hypervisors []Found
	for _, proc := range all {
		if found, ok := identify(proc, root); ok {
			hypervisors = append(hypervisors, found)
		}
	}
	return hypervisors, nil
}

// Kill ends the hypervisor and waits for it to exit. It succeeds if the hypervisor has already exited,
// and never signals another process that has reused the PID.
func (f Found) Kill(ctx context.Context) error {
	pinned, lock, err := process.Owner(f.PID)
	if errors.Is(err, process.ErrAbsent) {
		return nil
	} else if err != nil {
		return err
	}
	defer pinned.Release()
	if !os.SameFile(lock, f.lock) || startTime(f.PID) != f.started {
		return nil
	}
	return pinned.Stop(ctx, syscall.SIGKILL)
}

// startTime returns when a process started, or zero if it has exited.
func startTime(pid int) uint64 {
	proc, err := procfs.NewProc(pid)
	if err != nil {
		return 0
	}
	stat, _ := proc.Stat()
	return stat.Starttime
}

// identify reports whether proc is a hypervisor of a VM under root. It assumes that an unreadable
// process has exited or belongs to another user.
func identify(proc procfs.Proc, root string) (Found, bool) {
	found := Found{PID: proc.PID}
	pinned, lock, err := process.Owner(proc.PID)
	if err != nil {
		return found, false
	}
	pinned.Release()
	found.lock, found.started = lock, startTime(proc.PID)

	keyboard, _ := os.Readlink(procPath(proc, "fd", fmt.Sprint(keyboardFD)))
	status, err := proc.NewStatus()
	hasConsole := filepath.Base(keyboard) == "ptmx" || strings.HasPrefix(keyboard, "/dev/pts/")
	if err != nil || status.UIDs[0] != uint64(os.Getuid()) && !jail.IsUser(status.UIDs[0]) || !hasConsole {
		return found, false
	}

	found.User = status.UIDs[0]

	lockPath, _ := os.Readlink(procPath(proc, "fd", fmt.Sprint(process.LockFD)))
	lockPath, found.Deleted = strings.CutSuffix(lockPath, " (deleted)")
	if sameFile(lockPath, lock) {
		found.Now = filepath.Dir(lockPath)
	}

	vmDir := filepath.Dir(startedIn(proc, found.Now, lockPath))
	if !isRoot(proc, filepath.Dir(vmDir), root) {
		return found, false
	}
	found.Dir = filepath.Join(root, filepath.Base(vmDir), runDir)
	if sameFile(filepath.Join(found.Dir, filepath.Base(lockPath)), lock) {
		// Prefer the caller's spelling of the path, since the kernel's has symbolic links resolved.
		found.Now = found.Dir
	}
	return found, true
}

func procPath(proc procfs.Proc, parts ...string) string {
	return filepath.Join("/proc", fmt.Sprint(proc.PID), filepath.Join(parts...))
}

func sameFile(path string, want os.FileInfo) bool {
	got, err := os.Stat(path)
	return err == nil && os.SameFile(got, want)
}

// isRoot reports whether dir, as the process sees it, is root. A node in another
// container may use the same path for another directory.
func isRoot(proc procfs.Proc, dir, root string) bool {
	theirs, err := os.Stat(procPath(proc, "root", dir))
	if err != nil {
		return dir == filepath.Clean(root)
	}
	return sameFile(root, theirs)
}

var memoryArgument = regexp.MustCompile(`^memory-backend-file,.*?,mem-path=(.*)$`)

// startedIn returns the original path of a directory directly inside the VM's directory. A hypervisor
// that an earlier release started has no dirVariable, so the path is then taken from its guest's
// memory file or disk.
func startedIn(proc procfs.Proc, now, lockPath string) string {
	environment, _ := proc.Environ()
	for _, variable := range environment {
		if dir, ok := strings.CutPrefix(variable, dirVariable+"="); ok {
			return dir
		}
	}
	arguments, _ := proc.CmdLine()
	for _, argument := range arguments {
		if match := memoryArgument.FindStringSubmatch(argument); match != nil {
			return filepath.Dir(strings.ReplaceAll(match[1], ",,", ","))
		}
	}
	if now != "" {
		if memory, err := os.Readlink(filepath.Join(now, memoryLink)); err == nil {
			return filepath.Dir(memory)
		}
	}
	if slices.Contains(arguments, "path=api.sock") {
		if disk, err := askForDisk(procPath(proc, "cwd", "api.sock")); err == nil {
			return filepath.Dir(disk)
		}
	}
	return filepath.Dir(lockPath)
}

// askForDisk returns the path with which a Cloud Hypervisor opened its first disk.
func askForDisk(socket string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), askTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://localhost/api/v1/vm.info", nil)
	if err != nil {
		return "", err
	}
	response, err := unixsock.Transport(socket).RoundTrip(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	var info struct {
		Config struct{ Disks []struct{ Path string } }
	}
	if err := json.NewDecoder(io.LimitReader(response.Body, 1<<20)).Decode(&info); err != nil {
		return "", err
	}
	if len(info.Config.Disks) == 0 {
		return "", errors.New("the VM has no disk")
	}
	return info.Config.Disks[0].Path, nil
}
