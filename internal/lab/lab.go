// Package lab runs a disposable cluster of real parts on one machine.
//
// Everything lives in one sandbox and one directory. The sandbox has no route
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
	// MaxNodes is the most nodes that a lab has.
	MaxNodes = 32
	// InitCommand is the argument with which the program must call Init.
	InitCommand = "init"

	planFile    = "lab.json"
	planVersion = 1
)

// ErrDown means that no lab is up.
var ErrDown = errors.New("no lab is up; `torpor-lab up` starts one")

// Lab is the directory of one lab, which may or may not be up.
type Lab string

// plan is what the lab was started with. Its file also marks the directory as a lab's.
type plan struct {
	Version int         `json:"version"`
	Nodes   int         `json:"nodes"`
	Tools   tools.Cache `json:"tools"`
	// Settings are the node's variables that were set at the time.
	Settings []string `json:"settings"`
}

// Open names the lab without touching it. Its files are large, so by default
// they go where the disk is, and not into memory.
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

// plan trusts only the caller's own directory, since its name is easy to guess.
func (l Lab) plan() (plan, error) {
	info, err := os.Lstat(string(l))
	if errors.Is(err, os.ErrNotExist) {
		return plan{}, ErrDown
	} else if err != nil {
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

func (l Lab) first() (*process.Process, error) {
	if _, err := l.plan(); err != nil {
		return nil, err
	}
	first, err := process.Find(string(l))
	if errors.Is(err, process.ErrAbsent) {
		return nil, ErrDown
	}
	return first, err
}

// Create installs what is missing and makes an empty sandbox, in which Start
// must then be called.
func (l Lab) Create(ctx context.Context, nodes int, out io.Writer) error {
	if nodes < 1 || nodes > MaxNodes {
		return fmt.Errorf("a lab has 1 to %d nodes, not %d", MaxNodes, nodes)
	}
	if first, err := l.first(); err == nil {
		first.Release()
		return errors.New("a lab is already up; `torpor-lab down` ends it")
	} else if !errors.Is(err, ErrDown) {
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
	cmd.Args[0], cmd.Dir = "torpor-lab", "/"
	sandbox.Isolate(cmd)
	said, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	first, err := process.Start(string(l), cmd)
	if err != nil {
		return errors.Join(fmt.Errorf("create the lab's namespaces: %w", err), os.RemoveAll(string(l)))
	}
	first.Release()
	if problem, _ := io.ReadAll(said); len(problem) > 0 {
		return errors.Join(fmt.Errorf("prepare the lab's namespaces: %s", problem), l.Down(ctx))
	}
	return nil
}

// Install gets the programs that a lab needs, and puts them on PATH.
func Install(ctx context.Context, out io.Writer) (tools.Cache, error) {
	cache, err := tools.Open()
	if err == nil {
		err = cache.Activate()
	}
	if err == nil {
		err = cache.Install(ctx, out)
	}
	return cache, err
}

// Down ends every process of the lab and removes its files. It may be repeated.
func (l Lab) Down(ctx context.Context) error {
	first, err := l.first()
	if err == nil {
		defer first.Release()
		if first.PID() == 1 {
			return errors.New("`torpor-lab down` cannot run inside the lab that it ends")
		}
		// The kernel reports this exit only after all the others have been reaped,
		// which on a host without a proper init may be never. They are dead regardless.
		ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
		defer cancel()
		if err = first.Stop(ctx, syscall.SIGKILL); errors.Is(err, context.DeadlineExceeded) {
			err = nil
		}
	}
	if err != nil && !errors.Is(err, ErrDown) {
		return err
	}
	return os.RemoveAll(string(l))
}
