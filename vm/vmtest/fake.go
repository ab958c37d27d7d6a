package vmtest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/vm"
)

const fakeState = "fake.state"

var errExited = errors.New("the process has exited")

// Fake is a driver whose VMs are values in memory. It starts no process and opens no socket, so it
// works under a fake clock.
//
// A guest's memory file and its device state both hold its boot id and how often it has been resumed.
// Restore therefore fails if the two were saved at different moments.
type Fake struct {
	mu     sync.Mutex
	guests map[string]*fakeGuest
	faults map[string]error
	// saved holds the pod config and the further containers that the guest in each directory had when it
	// was saved. A real guest keeps them in its memory.
	saved map[string]fakeMemory
	// programs holds the arguments of every Exec call.
	programs     [][]string
	memoryWrites int
	sleepTerms   guest.SleepTerms
}

type fakeMemory struct {
	agent  guest.Status
	config guest.PodConfig
}

type fakeGuest struct {
	host    *Fake
	spec    vm.Spec
	done    chan struct{}
	state   vm.State
	bootID  string
	resumed int
	agent   guest.Status
	used    time.Duration
	grown   int64
	conn    net.Conn
	// config is the last pod config.
	config guest.PodConfig
	// behind is how far the guest's clock is behind. The clock stands still from pausedAt until the
	// guest resumes.
	behind   time.Duration
	pausedAt time.Time
}

// NewFake returns a host with no VMs.
func NewFake() *Fake {
	return &Fake{guests: map[string]*fakeGuest{}, faults: map[string]error{}, saved: map[string]fakeMemory{}}
}

// Fail makes the named method return err, until it is called again with nil. These other
// names inject faults into the guests:
//
//   - "Run" makes them pause again as soon as they are resumed.
//   - "Agent" keeps their agents silent.
//   - "Terminate" makes their commands ignore the stop signal.
//   - "Version" gives them an agent of version 2.
//   - "True" makes `true` fail. The only other programs that they run are `sleep 5` and `env`.
func (f *Fake) Fail(method string, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.faults[method] = err
}

// Guest returns the boot id of the running guest with the given MAC, if there is one.
func (f *Fake) Guest(mac net.HardwareAddr) (bootID string, running bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, g := range f.guests {
		if g.state == vm.Running && len(g.spec.NICs) > 0 && g.spec.NICs[0].MAC.String() == mac.String() {
			return g.bootID, true
		}
	}
	return "", false
}

// Work adds to the CPU time of every guest.
func (f *Fake) Work(used time.Duration) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, g := range f.guests {
		g.used += used
	}
}

// SetSleepTerms has every guest ask that of a sleep.
func (f *Fake) SetSleepTerms(terms guest.SleepTerms) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.sleepTerms = terms
}

// HangUp has every guest's agent end its connection.
func (f *Fake) HangUp() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, g := range f.guests {
		if g.conn != nil {
			_ = g.conn.Close()
		}
	}
}

// MemoryWrites counts the calls of WriteMemory.
func (f *Fake) MemoryWrites() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.memoryWrites
}

// Grow adds to the memory that every guest holds.
func (f *Fake) Grow(bytes int64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, g := range f.guests {
		g.grown += bytes
	}
}

// Drift sets the clock of every guest back.
func (f *Fake) Drift(by time.Duration) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, g := range f.guests {
		g.behind += by
	}
}

// ClockError returns how far the clock of the running guest in dir is behind.
func (f *Fake) ClockError(dir string) (behind time.Duration, running bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if g := f.guests[dir]; g != nil && g.state == vm.Running {
		return g.behind, true
	}
	return 0, false
}

// Programs returns the arguments of every program that guests have been asked to run.
func (f *Fake) Programs() [][]string {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.programs)
}

// Dirs lists the directories in which a VM exists.
func (f *Fake) Dirs() (dirs []string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for dir := range f.guests {
		dirs = append(dirs, dir)
	}
	return dirs
}

// Platform implements vm.Driver.
func (f *Fake) Platform() vm.Platform {
	return vm.Platform{Hypervisor: "fake", Version: "1", Accelerator: "tcg", CPU: "none"}
}

// CanRestore implements vm.Driver.
func (f *Fake) CanRestore(saved vm.Platform) error {
	if saved != f.Platform() {
		return fmt.Errorf("%w: saved on %v", vm.ErrIncompatible, saved)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.faults["CanRestore"]
}

// Boot implements vm.Driver.
func (f *Fake) Boot(_ context.Context, spec vm.Spec) (vm.Instance, error) {
	return f.launch("Boot", spec, func(g *fakeGuest) error {
		g.bootID = rand.Text()
		return g.write(spec.MemoryFile)
	})
}

// Restore implements vm.Driver.
func (f *Fake) Restore(_ context.Context, spec vm.Spec, from vm.Saved) (vm.Instance, error) {
	if err := f.CanRestore(from.Platform); err != nil {
		return nil, err
	}
	return f.launch("Restore", spec, func(g *fakeGuest) error {
		memory, memoryErr := os.ReadFile(spec.MemoryFile)
		state, stateErr := os.ReadFile(filepath.Join(from.Dir, fakeState))
		if err := errors.Join(memoryErr, stateErr); err != nil {
			return err
		}
		if string(memory) != string(state) {
			return fmt.Errorf("device state %q does not belong to memory %q", state, memory)
		}
		// The fake does not save when it was paused, so a restored guest's clock is always an hour
		// behind.
		g.agent, g.config, g.behind = f.saved[spec.Dir].agent, f.saved[spec.Dir].config, time.Hour
		_, err := fmt.Sscan(string(memory), &g.bootID, &g.resumed)
		return err
	})
}

func (f *Fake) launch(method string, spec vm.Spec, load func(*fakeGuest) error) (vm.Instance, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.faults[method]; err != nil {
		return nil, err
	}
	if f.guests[spec.Dir] != nil {
		return nil, fmt.Errorf("a VM already runs in %s", spec.Dir)
	}
	for _, disk := range spec.Disks {
		if _, err := os.Stat(disk.Path); err != nil {
			return nil, err
		}
	}
	g := &fakeGuest{host: f, spec: spec, done: make(chan struct{}), state: vm.Paused}
	if err := load(g); err != nil {
		return nil, err
	}
	f.guests[spec.Dir] = g
	return g, nil
}

// Adopt implements vm.Driver.
func (f *Fake) Adopt(_ context.Context, dir string) (vm.Instance, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.faults["Adopt"]; err != nil {
		return nil, err
	}
	if g := f.guests[dir]; g != nil {
		return g, nil
	}
	return nil, vm.ErrAbsent
}

func (g *fakeGuest) write(path string) error {
	return os.WriteFile(path, fmt.Appendln(nil, g.bootID, g.resumed), 0o600)
}

func (g *fakeGuest) do(method string, act func() error) error {
	g.host.mu.Lock()
	defer g.host.mu.Unlock()
	if g.state == vm.Unknown {
		return errExited
	}
	if err := g.host.faults[method]; err != nil {
		return err
	}
	return act()
}

func (g *fakeGuest) State(context.Context) (state vm.State, err error) {
	err = g.do("State", func() error { state = g.state; return nil })
	return state, err
}

func (g *fakeGuest) Pause(context.Context) error {
	return g.do("Pause", func() error {
		if g.state == vm.Running {
			g.pausedAt = time.Now()
		}
		g.state = vm.Paused
		return nil
	})
}

func (g *fakeGuest) Resume(ctx context.Context) error {
	if strings.Contains(g.spec.Cmdline, withoutInit) {
		return g.Stop(ctx)
	}
	return g.do("Resume", func() error {
		if err := ctx.Err(); err != nil {
			return err
		}
		if !g.pausedAt.IsZero() {
			g.behind += time.Since(g.pausedAt)
			g.pausedAt = time.Time{}
		}
		g.state = vm.Running
		if g.host.faults["Run"] != nil {
			g.state = vm.Paused
		}
		g.resumed++
		if g.spec.CopyOnWrite {
			return nil
		}
		return g.write(g.spec.MemoryFile)
	})
}

func (g *fakeGuest) Save(ctx context.Context, dir string) ([]string, error) {
	if err := g.Pause(ctx); err != nil {
		return nil, err
	}
	return []string{fakeState}, g.do("Save", func() (err error) {
		main := guest.ContainerStatus{Started: g.agent.Started, Root: g.agent.Root, Needs: g.agent.Needs}
		g.host.saved[g.spec.Dir] = fakeMemory{guest.Status{ContainerStatus: main, Supplied: g.agent.Supplied, Others: g.agent.Others}, g.config}
		if g.spec.CopyOnWrite {
			err = errors.Join(os.Remove(g.spec.MemoryFile), g.write(g.spec.MemoryFile))
		}
		return errors.Join(err, g.write(filepath.Join(dir, fakeState)))
	})
}

func (g *fakeGuest) Stop(context.Context) error {
	err := g.do("Stop", func() error {
		g.state = vm.Unknown
		delete(g.host.guests, g.spec.Dir)
		close(g.done)
		return nil
	})
	if errors.Is(err, errExited) {
		return nil
	}
	return err
}

func (g *fakeGuest) DialAgent(context.Context) (net.Conn, error) {
	node, agent := net.Pipe()
	if err := g.do("DialAgent", func() error { g.conn = agent; return nil }); err != nil {
		return nil, err
	}
	go g.serve(agent)
	return node, nil
}

func (g *fakeGuest) Usage() (usage vm.Usage, err error) {
	err = g.do("Usage", func() error {
		usage.CPU, usage.OwnBytes = g.used, g.spec.MemoryBytes+g.grown
		usage.MemoryBytes = usage.OwnBytes
		return nil
	})
	return usage, err
}

// ShareTap returns a nil file, because a fake guest has no tap.
func (g *fakeGuest) ShareTap(string) (*os.File, error) {
	return nil, g.do("ShareTap", func() error { return nil })
}

func (g *fakeGuest) GrowDisk(_ context.Context, index int, bytes int64) error {
	return g.do("GrowDisk", func() error { return os.Truncate(g.spec.Disks[index].Path, bytes) })
}

// Changes counts all of each disk as changed, because tests write to disks in a guest's place.
func (g *fakeGuest) Changes() vm.Changes {
	changes := vm.Changes{Memory: vm.Change{Known: !g.spec.CopyOnWrite, Extents: g.Touched()}}
	for range g.spec.Disks {
		changes.Disks = append(changes.Disks, vm.Change{Known: true, Extents: sparse.Set{{End: 16 << 40}}})
	}
	return changes
}

func (g *fakeGuest) ForgetChanges() error { return g.do("ForgetChanges", func() error { return nil }) }

func (g *fakeGuest) Touched() sparse.Set { return sparse.Set{{End: 4096}} }

func (g *fakeGuest) WriteMemory(context.Context) error {
	return g.do("WriteMemory", func() error { g.host.memoryWrites++; return nil })
}

func (g *fakeGuest) Done() <-chan struct{} { return g.done }

func (g *fakeGuest) Release() {}
