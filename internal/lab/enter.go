package lab

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/host/process"
	"github.com/torpor/torpor/internal/host/sandbox"
)

// workDirVariable carries the working directory across a change of mount namespace.
const workDirVariable = "TORPOR_LAB_WORKDIR"

// Init is the first process of the sandbox. It closes its standard output to signal that the sandbox is
// ready, and then reaps orphans until it is killed.
func Init() error {
	if err := sandbox.Prepare(); err != nil {
		fmt.Print(err)
		return err
	}
	syscall.CloseOnExec(process.LockFD)
	exits := make(chan os.Signal, 1)
	signal.Notify(exits, syscall.SIGCHLD, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
	if err := os.Stdout.Close(); err != nil {
		return err
	}
	for range exits {
		for reaped := 1; reaped > 0; {
			reaped, _ = unix.Wait4(-1, nil, unix.WNOHANG, nil)
		}
	}
	return nil
}

// CommandLine returns the command line that runs this program in the lab with the
// given arguments, or nil if this process is already in the lab.
func (l Lab) CommandLine(args ...string) ([]string, error) {
	first, err := l.initProcess()
	if err != nil {
		return nil, err
	}
	defer first.Release()
	pid := strconv.Itoa(first.PID())
	shares := func(kind string) bool {
		theirs, _ := os.Readlink("/proc/" + pid + "/ns/" + kind)
		ours, _ := os.Readlink("/proc/self/ns/" + kind)
		return theirs == ours
	}
	if shares("net") {
		return nil, nil
	}
	nsenter, nsenterErr := exec.LookPath("nsenter")
	self, selfErr := os.Executable()
	dir, _ := os.Getwd() // If this fails, the command starts in the root directory.
	if err := errors.Join(nsenterErr, selfErr, os.Setenv(workDirVariable, dir)); err != nil {
		return nil, err
	}
	line := []string{nsenter, "--target", pid, "--net", "--mount", "--pid"}
	if !shares("user") {
		line = append(line, "--user", "--preserve-credentials")
	}
	return append(append(line, "--", self), args...), nil
}

// Enter moves this process into the lab, and sets the lab's environment variables. From outside the lab it does not
// return: it replaces the process with this program inside the lab, which then calls Enter again.
func (l Lab) Enter() (*Inside, error) {
	line, err := l.CommandLine(os.Args[1:]...)
	if err != nil {
		return nil, err
	}
	if line != nil {
		return nil, syscall.Exec(line[0], line, os.Environ())
	}
	if dir, entered := os.LookupEnv(workDirVariable); entered {
		_ = os.Chdir(dir)
		// The caller knows only the process ID of nsenter, so this process must end when nsenter does.
		runtime.LockOSThread()
		if err := errors.Join(os.Unsetenv(workDirVariable), unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(unix.SIGTERM), 0, 0, 0)); err != nil {
			return nil, err
		}
	}

	in := &Inside{Lab: l}
	self, selfErr := os.Executable()
	in.programs = filepath.Dir(self)
	in.plan, err = l.plan()
	if err != nil || selfErr != nil {
		return nil, errors.Join(err, selfErr)
	}
	for name, value := range map[string]string{
		"PATH":                       in.programs + ":" + os.Getenv("PATH"),
		"KUBECONFIG":                 l.path("admin.kubeconfig"),
		"KUBECACHEDIR":               l.path("kubectl-cache"),
		"OCI_REGISTRY":               snapshotPrefix,
		"TORPOR_ENV_FILE":            os.DevNull,
		"TORPOR_INSECURE_REGISTRIES": cmp.Or(os.Getenv("TORPOR_INSECURE_REGISTRIES"), registryAddress),
		"LAB_IMAGE":                  imageReference,
		"LAB_METRICS_URL":            node(1).url("/metrics"),
	} {
		err = errors.Join(err, os.Setenv(name, value))
	}
	// The lab has no route to any proxy.
	for _, name := range []string{"http_proxy", "https_proxy", "all_proxy"} {
		err = errors.Join(err, os.Unsetenv(name), os.Unsetenv(strings.ToUpper(name)))
	}
	return in, errors.Join(err, in.plan.Tools.Activate())
}

// Inside is a lab that this process has entered.
type Inside struct {
	Lab
	plan plan
	// programs is the directory of torpor and torpor-guest.
	programs string
}

// Run replaces this process with the given command.
func (in *Inside) Run(command []string) error {
	path, err := exec.LookPath(command[0])
	if err != nil {
		return err
	}
	return syscall.Exec(path, command, os.Environ())
}
