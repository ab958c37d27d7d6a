// Package lab runs a disposable Kubernetes cluster with a registry and Torpor nodes on one machine.
//
// Everything lives in one directory and one sandbox, which is a set of Linux namespaces. The sandbox has no route
// out, and ending its first process ends all of it. There is no supervisor: each
// command enters the sandbox and does its own work.
package lab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/host/process"
	"github.com/torpor/torpor/internal/host/sandbox"
	"github.com/torpor/torpor/internal/lab/tools"
)

const (
	// DirVariable overrides where the lab keeps its files, so several can exist.
	DirVariable = "TORPOR_LAB_DIR"
	// APIServerVariable names another kube-apiserver than the one that the lab installs, followed by any flags for it.
	APIServerVariable = "TORPOR_LAB_API_SERVER"
	// MaxNodes is the largest number of nodes that a lab can have.
	MaxNodes = 32
	// InitCommand is the subcommand with which Create starts this program again. It must call Init.
	InitCommand = "init"

	planFile    = "lab.json"
	planVersion = 1
)

// ErrDown means that no lab is up.
var ErrDown = errors.New("no lab is up; `torpor-lab up` starts one")

// Lab is the directory of one lab, which may or may not be up.
type Lab string

// plan holds the options that the lab was started with. Its file also marks the directory as a lab's.
type plan struct {
	Version int         `json:"version"`
	Nodes   int         `json:"nodes"`
	Tools   tools.Cache `json:"tools"`
	// Settings are the TORPOR_ and VK_ variables that were set when the lab was started. Every node gets them.
	Settings []string `json:"settings"`
}

// Open returns the lab's directory without touching it. A lab's files are large, so the default
// is in /var/tmp, which unlike /tmp is not kept in memory.
func Open() (Lab, error) {
	dir := os.Getenv(DirVariable)
	if dir == "" {
		dir = fmt.Sprintf("/var/tmp/torpor-lab-%d", os.Getuid())
	}
	dir, err := filepath.Abs(dir)
	return Lab(dir), errors.Join(err, os.Setenv(DirVariable, dir))
}

func (l Lab) path(parts ...string) string { return filepath.Join(string(l), filepath.Join(parts...)) }

// Exists reports whether the lab has a directory.
func (l Lab) Exists() bool {
	_, err := os.Lstat(string(l))
	return !errors.Is(err, os.ErrNotExist)
}

// plan reads the lab's plan. It refuses a directory of another user, because the default name is easy to guess.
func (l Lab) plan() (plan, error) {
	info, err := os.Lstat(string(l))
	if errors.Is(err, os.ErrNotExist) {
		return plan{}, ErrDown
	}
	if err != nil {
		return plan{}, err
	}
	if owner, ok := info.Sys().(*syscall.Stat_t); !ok || !info.IsDir() || int(owner.Uid) != os.Geteuid() {
		return plan{}, fmt.Errorf("%s is not a directory of yours; set %s to another", l, DirVariable)
	}
	p, err := durable.Read[plan](l.path(planFile), planVersion)
	if errors.Is(err, os.ErrNotExist) {
		if entries, _ := os.ReadDir(string(l)); len(entries) > 0 {
			return p, fmt.Errorf("%s holds files that are not a lab's; set %s to another directory", l, DirVariable)
		}
		return p, ErrDown
	}
	return p, err
}

// initProcess finds the first process of the sandbox, or returns ErrDown.
func (l Lab) initProcess() (*process.Process, error) {
	if _, err := l.plan(); err != nil {
		return nil, err
	}
	first, err := process.Find(string(l))
	if errors.Is(err, process.ErrAbsent) {
		return nil, ErrDown
	}
	return first, err
}

// Create installs missing tools and makes an empty sandbox. The caller must then
// run Start inside it.
func (l Lab) Create(ctx context.Context, nodes int, out io.Writer) error {
	if nodes < 1 || nodes > MaxNodes {
		return fmt.Errorf("a lab has 1 to %d nodes, not %d", MaxNodes, nodes)
	}
	first, err := l.initProcess()
	if err == nil {
		first.Release()
		return errors.New("a lab is already up; `torpor-lab down` ends it")
	}
	if !errors.Is(err, ErrDown) {
		return err
	}
	cache, err := Install(ctx, out)
	if err != nil {
		return err
	}
	if err := errors.Join(os.RemoveAll(string(l)), os.MkdirAll(filepath.Dir(string(l)), 0o755), os.Mkdir(string(l), 0o700)); err != nil {
		return err
	}
	if err := durable.Write(l.path(planFile), plan{Version: planVersion, Nodes: nodes, Tools: cache, Settings: nodeSettings()}); err != nil {
		return err
	}

	cmd := exec.Command("/proc/self/exe", InitCommand) //nolint:noctx // The lab outlives this command.
	cmd.Args[0] = "torpor-lab"
	cmd.Dir = "/"
	sandbox.Isolate(cmd)
	said, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	first, err = process.Start(string(l), cmd)
	if err != nil {
		return errors.Join(fmt.Errorf("create the lab's namespaces: %w", err), os.RemoveAll(string(l)))
	}
	first.Release()
	// Init closes its output when the sandbox is ready, and writes to it only if that has failed.
	problem, _ := io.ReadAll(said)
	if len(problem) > 0 {
		return errors.Join(fmt.Errorf("prepare the lab's namespaces: %s", problem), l.Down(ctx))
	}
	return nil
}

// Install installs the programs that a lab needs, and puts them on PATH.
func Install(ctx context.Context, out io.Writer) (tools.Cache, error) {
	cache, err := tools.Open()
	if err != nil {
		return "", err
	}
	if err := cache.Activate(); err != nil {
		return "", err
	}
	return cache, cache.Install(ctx, out)
}

// Down ends every process of the lab and removes its files. It succeeds if there is no lab.
func (l Lab) Down(ctx context.Context) error {
	first, err := l.initProcess()
	if err == nil {
		defer first.Release()
		if first.PID() == 1 {
			return errors.New("`torpor-lab down` cannot run inside the lab that it ends; leave the lab's shell first")
		}
		// The kernel reports the first process's exit only after all others have been reaped. On a host without
		// a proper init that may never happen, but the processes are dead all the same.
		ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
		defer cancel()
		err = first.Stop(ctx, syscall.SIGKILL)
		if errors.Is(err, context.DeadlineExceeded) {
			err = nil
		}
	}
	if err != nil && !errors.Is(err, ErrDown) {
		return err
	}
	return os.RemoveAll(string(l))
}
