package simulation_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/torpor/torpor/internal/guest/bootfiles"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/events"
	"github.com/torpor/torpor/internal/machine/fork/templates"
	"github.com/torpor/torpor/internal/machine/ownership/clustertest"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/internal/network/taptest"
	"github.com/torpor/torpor/metrics"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmtest"
)

const (
	diskBytes, diskFiles = 256 << 20, 10_000
	sleepAfter           = time.Second
	reviewEvery          = 20 * time.Second
	// keepUnclaimed passes in the middle of some histories.
	keepUnclaimed = time.Minute
)

var errFault, errDead = errors.New("a passing fault"), errors.New("the daemon is dead")

// counted is shared because it takes longer to set up than a history takes to run.
var counted = sync.OnceValue(func() *metrics.Metrics { return metrics.New(unscraped{}, "fake", lifecycle.Reasons()) })

type unscraped struct{ prometheus.Registerer }

func (unscraped) MustRegister(...prometheus.Collector) {}

// node is a host, and all of it that outlives a daemon.
type node struct {
	// short is true while the host is almost out of memory, and crowded while it has enough for one guest.
	short, crowded atomic.Bool
	*history
	name, disk string
	host       *vmtest.Fake
	// keepsCopies means that its budget has room for spare ones.
	keepsCopies, full   bool
	apiCut, registryCut atomic.Bool

	// readBack has the disks of the snapshots that it has read from the registry while they were whole there.
	readBack map[string]bool

	// lock guards these three.
	lock         sync.Mutex
	taps, leases map[string]bool
	launched     []*guest

	// The rest goes with the daemon.
	daemon *daemon
	swept  bool
	// heard has the pods in its cache, and departed those whose deletion it will see.
	heard, departed map[string]pod
	wants           map[string]spec.Intent
}

// daemon is one process. Every call that leaves it passes through here, and ends with it.
type daemon struct {
	*node
	manager *machine.Manager
	ports   *taptest.Fake
	// called has the machines for which it has held a packet, until their guests run.
	called map[string]bool
	dead   atomic.Bool
	stop   func()
}

func newNode(h *history, name, disk string) *node {
	n := &node{history: h, name: name, disk: disk, host: vmtest.NewFake(), keepsCopies: !h.chance(4), readBack: map[string]bool{}, taps: map[string]bool{}, leases: map[string]bool{}}
	testenv.Must(h, errors.Join(os.Mkdir(n.state(), 0o700), os.WriteFile(n.state("kernel"), []byte("kernel"), 0o600)))
	n.start()
	return n
}

func (n *node) state(parts ...string) string {
	return filepath.Join(n.disk, "state", filepath.Join(parts...))
}

func (n *node) spareMemory() (int64, error) {
	if n.short.Load() {
		return -1, nil
	}
	return 1 << 40, nil
}

func (n *node) machines() string { return n.state("vms") }

func (n *node) start() {
	n.note(n.name, "starts")
	n.cluster.SetOutOfService(n.name, false)
	d := &daemon{node: n, called: map[string]bool{}}
	d.ports = &taptest.Fake{
		Lookup: func(net.HardwareAddr) (netip.Addr, bool) { return address, true },
		Step:   func(what string) error { return d.turn(context.Background(), what, true) },
	}
	config := machine.Config{
		Dir: n.machines(), DeviceDir: n.state("devices"), Driver: func(string) vm.Driver { return driver{n.host, d} }, Boot: bootfiles.Files{Kernel: n.state("kernel"), Initramfs: n.state("kernel")},
		Network: fakeNetwork{d}, Taps: d.ports, IdleMilliCPU: 100, Images: d, Node: n.name, Cluster: api{d}, ReviewEvery: reviewEvery, KeepUnclaimed: keepUnclaimed, AddressWarning: time.Minute,
		Templates: testenv.Value(templates.Open(n.state("templates")))(n), Remote: testenv.Value(snapshot.OpenRemote(registryPrefix, snapshot.Options{Transport: d}))(n),
		SpareMemory: n.spareMemory, FreeMemory: n.freeMemory, Metrics: counted(), Log: slog.New(traceLog{slog.DiscardHandler, d}),
		Hooks: state.Hooks{BeforeWrite: d.crashPoint("storing a record"), AfterWrite: func(r state.Record) {
			d.recordWritten(r)
			d.noteResize(r)
			d.crashPoint("stored a record")(r)
		}},
		Reserve: func(path string, _ int64) error { return os.WriteFile(path, nil, 0o600) },
	}
	config.Checkpoints = new(clustertest.Catalog)
	if n.past != nil {
		config.Checkpoints = catalog{api{d}}
	}
	if n.keepsCopies {
		config.Budget = diskBytes
	}
	d.manager = testenv.Value(machine.Open(config))(n)
	d.manager.Volumes().Use(noDevices{})
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { d.manager.Run(ctx, d, d) })
	d.stop = func() { cancel(); running.Wait() }
	n.daemon, n.swept, n.heard, n.departed, n.wants = d, false, map[string]pod{}, map[string]pod{}, map[string]spec.Intent{}
	synctest.Wait()
}

// crash ends the daemon where it stands. While its goroutines run out, they find
// neither its directory nor anything else.
func (n *node) crash() {
	n.note(n.name, "CRASHES")
	away := filepath.Join(n.disk, "away")
	testenv.Must(n, errors.Join(os.Rename(n.state(), away), os.Rename(filepath.Join(away, "kernel"), n.state())))
	n.daemon.dead.Store(true)
	n.waiting = slices.DeleteFunc(n.waiting, func(c *call) bool {
		if c.node == n {
			c.answer <- errDead
		}
		return c.node == n
	})
	n.daemon.stop()
	n.daemon = nil
	testenv.Must(n, errors.Join(os.Rename(n.state(), filepath.Join(away, "kernel")), os.Rename(away, n.state())))
}

func (n *node) close() {
	synctest.Wait()
	if n.daemon != nil {
		n.crash()
	}
	n.setFull(false)
	testenv.Must(n, os.RemoveAll(n.state()))
}

func (n *node) inTouch() bool { return n.daemon != nil && !n.apiCut.Load() }

func (n *node) status(uid string) (machine.Status, bool) {
	if n.daemon == nil {
		return machine.Status{}, false
	}
	return n.daemon.manager.Status(uid)
}

func (n *node) toggle(cut *atomic.Bool, what string) {
	cut.Store(!cut.Load())
	n.note(n.name, "is", what+":", fmt.Sprint(cut.Load()))
}

// setFull leaves no room for another file, until one is removed.
func (n *node) setFull(full bool) {
	if full == n.full {
		return
	}
	n.note(n.name, "has a full disk:", fmt.Sprint(full))
	var has syscall.Statfs_t
	files := uint64(diskFiles)
	testenv.Must(n, syscall.Statfs(n.disk, &has))
	if full {
		files = has.Files - has.Ffree
	}
	n.full = full
	testenv.Must(n, syscall.Mount("", n.disk, "", syscall.MS_REMOUNT, fmt.Sprint("nr_inodes=", files)))
}

func (d *daemon) cutOff(cut *atomic.Bool) error {
	if d.dead.Load() {
		return errDead
	} else if cut != nil && cut.Load() {
		return errors.New("no route to host")
	}
	return nil
}

// turn is a point at which the daemon may die, and the call may fail if it can.
func (d *daemon) turn(ctx context.Context, what string, mayFail bool) error {
	if err := d.cutOff(nil); err != nil {
		return err
	}
	return d.ask(ctx, &call{node: d.node, what: what, mayFail: mayFail})
}

// reach is a turn for a call over a network.
func (d *daemon) reach(ctx context.Context, cut *atomic.Bool, what string) error {
	if err := d.turn(ctx, what, true); err != nil {
		return err
	}
	return d.cutOff(cut)
}

// crashPoint returns a hook at which the daemon may die.
func (d *daemon) crashPoint(what string) func(state.Record) {
	return func(r state.Record) {
		_ = d.turn(context.Background(), fmt.Sprint(what, " ", r.Name, " ", r.Stage), false)
	}
}

// traceLog copies the daemon's debug log into the trace that a failed history prints.
type traceLog struct {
	slog.Handler
	*daemon
}

func (traceLog) Enabled(_ context.Context, level slog.Level) bool { return level == slog.LevelDebug }

func (l traceLog) Handle(_ context.Context, r slog.Record) error {
	what := r.Message
	r.Attrs(func(a slog.Attr) bool { what += " " + a.Value.String(); return true })
	if l.cutOff(nil) == nil {
		l.note(l.name, "is", what)
	}
	return nil
}

func (d *daemon) Changed(spec.Pod) {}

func (d *daemon) Removed(spec.Name) {}

func (d *daemon) Ended(spec.Pod, machine.Status) {}

func (d *daemon) Event(pod spec.Pod, e events.Event) {
	if d.cutOff(nil) == nil {
		d.saw(e.Reason)
		d.note(d.name, "tells", pod.UID, e.Reason+":", e.Message)
	}
}
