package simulation_test

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/torpor/torpor/internal/machine/ownership/clustertest"
	"github.com/torpor/torpor/test/testenv"
)

var (
	histories = flag.Uint64("histories", 10_000, "how many to run")
	firstSeed = flag.Uint64("first", 1, "the seed of the first")
	onlySeed  = flag.Uint64("seed", 0, "the only one to run")
)

const (
	replays = 20
	// settleWithin is ten times the longest back-off that a history this short can earn.
	settleWithin = 30 * time.Minute
	// maxSteps ends a history that is busy for ever.
	maxSteps, maxTrace = 20_000, 1000
)

func TestMain(m *testing.M) { os.Exit(testenv.Main(m.Run)) }

func TestEveryHistoryKeepsThePromisesAndConverges(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(1000))
	warmUp(t)
	var begun atomic.Uint64
	var seen coverage
	next := func() (seed uint64, more bool) {
		n := begun.Add(1)
		if *onlySeed != 0 {
			return *onlySeed, n <= replays
		}
		return *firstSeed + n - 1, n <= *histories
	}
	t.Run("lanes", func(lanes *testing.T) {
		for range runtime.GOMAXPROCS(0) {
			lanes.Run("", func(t *testing.T) {
				t.Parallel()
				disks := [...]string{testenv.SmallDisk(t, diskBytes), testenv.SmallDisk(t, diskBytes), testenv.SmallDisk(t, diskBytes)}
				for seed, more := next(); more && !lanes.Failed(); seed, more = next() {
					synctest.Test(t, func(t *testing.T) { play(t, seed, disks[:], &seen) })
				}
			})
		}
	})
	if !t.Failed() && *onlySeed == 0 && *histories >= 10_000 {
		seen.wantAll(t)
	}
}

// history is one run. Only its own goroutine acts, and only while all others wait.
type history struct {
	*testing.T
	*rand.Rand
	seed    uint64
	began   time.Time
	nodes   []*node
	cluster cluster
	store   *store
	observer
	// claim is nil unless the pods have one.
	claim *claim
	// past is nil unless the VM has checkpoints. Scratch is a directory for looking at those.
	past    *past
	scratch string
	steps   int
	// calm means that the faults have ended.
	calm bool

	mu      sync.Mutex
	waiting []*call
	asked   chan struct{}
	trace   []string
	broken  string
	seen    map[string]bool
}

// call is a daemon's goroutine that waits for its turn.
type call struct {
	node *node
	what string
	// mayFail means that a passing fault can end it.
	mayFail bool
	answer  chan error
}

func play(t *testing.T, seed uint64, disks []string, seen *coverage) {
	h := &history{T: t, Rand: rand.New(rand.NewPCG(seed, 0)), seed: seed, began: time.Now(), asked: make(chan struct{}, 1), seen: map[string]bool{}}
	h.store, h.observer, h.cluster.Cluster = newStore(), newObserver(), new(clustertest.Cluster)
	h.cluster.controller = pick(h, []string{"", "StatefulSet/desk", "CocoonSet/desk", sandbox})
	h.openNamespace()
	if seed%4 == 0 {
		h.claim = new(claim)
	}
	if seed%3 == 0 {
		h.past, h.scratch = newPast(h), disks[2]
	}
	for n, disk := range disks[:2] {
		h.nodes = append(h.nodes, newNode(h, string(rune('a'+n)), disk))
	}
	defer func() {
		for _, n := range h.nodes {
			n.close()
		}
		seen.add(h.seen)
		if *onlySeed != 0 && !t.Failed() {
			t.Log("\n" + strings.Join(h.trace, "\n"))
		}
	}()

	h.create(podName)
	h.run(h.IntN(40))
	for range 4 + h.IntN(10) {
		h.act()
		h.run(h.IntN(1 << h.IntN(7)))
		h.checkSetAside()
	}
	h.heal()
	h.finish()
}

func (h *history) chance(oneIn int) bool { return h.IntN(oneIn) == 0 }

func pick[T any](h *history, from []T) T { return from[h.IntN(len(from))] }

func (h *history) note(parts ...string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.trace = append(h.trace, time.Since(h.began).Truncate(time.Millisecond).String()+" "+strings.Join(parts, " "))
}

// saw counts what the histories together must come across.
func (h *history) saw(what string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.seen[what] = true
}

// violate may be called from any goroutine. The history ends after the step.
func (h *history) violate(format string, args ...any) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.broken = cmp.Or(h.broken, fmt.Sprintf(format, args...))
}

// ask returns when it is the call's turn.
func (h *history) ask(ctx context.Context, c *call) error {
	c.answer = make(chan error, 1)
	h.mu.Lock()
	h.waiting = append(h.waiting, c)
	h.mu.Unlock()
	select {
	case h.asked <- struct{}{}:
	default:
	}
	select {
	case err := <-c.answer:
		return err
	case <-ctx.Done():
		h.mu.Lock()
		defer h.mu.Unlock()
		h.waiting = slices.DeleteFunc(h.waiting, func(other *call) bool { return other == c })
		return ctx.Err()
	}
}

// look lets every goroutine come to rest, and checks the promises.
func (h *history) look() {
	synctest.Wait()
	h.checkPromises()
	if h.steps > maxSteps {
		h.violate("the nodes are still busy after %d steps", maxSteps)
	}
	if h.broken != "" {
		h.Fatalf("seed %d: %s\n%s\n%s\nseed %[1]d: %[2]s", h.seed, h.broken, strings.Join(h.trace[:min(len(h.trace), maxTrace)], "\n"), h.describe())
	}
}

// step lets one thing happen, and reports whether anything was due.
func (h *history) step() bool {
	if h.past != nil {
		// No two states have the same time.
		h.yield()
		time.Sleep(time.Microsecond)
	}
	h.look()
	// Calls that a daemon makes at once arrive in any order.
	slices.SortStableFunc(h.waiting, func(a, b *call) int {
		return cmp.Or(cmp.Compare(a.node.name, b.node.name), cmp.Compare(a.what, b.what))
	})
	news := h.news()
	if len(h.waiting)+len(news) == 0 {
		return false
	}
	h.steps++
	n := h.IntN(len(h.waiting) + len(news))
	if n >= len(h.waiting) {
		news[n-len(h.waiting)]()
		return true
	}
	c := h.waiting[n]
	h.waiting = slices.Delete(h.waiting, n, n+1)
	if c.mayFail && !h.calm && h.chance(25) {
		h.note(c.node.name, "FAILS", c.what)
		c.answer <- errFault
	} else {
		h.note(c.node.name, c.what)
		c.answer <- nil
	}
	return true
}

// yield must be called before the history lets time pass. The race detector sees no order between the
// history and a goroutine that a timer wakes, unless the history has released the lock that ask takes.
func (h *history) yield() {
	h.mu.Lock()
	defer h.mu.Unlock()
}

// pass lets time go by until a daemon does something.
func (h *history) pass(most time.Duration) {
	h.yield()
	select {
	case <-h.asked:
	default:
	}
	select {
	case <-h.asked:
	case <-time.After(most):
	}
}

// run takes up to so many steps, and waits a few times for a retry.
func (h *history) run(steps int) {
	for pauses := 0; steps > 0 && pauses < 3; steps-- {
		if !h.step() {
			pauses++
			h.pass(time.Second)
		}
	}
	h.look()
}

// settle runs until holds does, with nothing else due.
func (h *history) settle(what string, holds func() bool) {
	for deadline := time.Now().Add(settleWithin); ; {
		switch {
		case h.step():
			continue
		case holds():
			return
		case time.Now().After(deadline):
			h.violate("stuck: %s after the last fault, it is not so that %s", settleWithin, what)
		}
		h.pass(time.Second + time.Since(deadline.Add(-settleWithin))/4)
	}
}

// coverage counts the histories in which each thing was seen.
type coverage struct {
	mu     sync.Mutex
	counts map[string]int
}

func (c *coverage) add(seen map[string]bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.counts == nil {
		c.counts = map[string]int{}
	}
	for what := range seen {
		c.counts[what]++
	}
}

// wantAll fails a simulation that has stopped reaching the hard cases.
func (c *coverage) wantAll(t *testing.T) {
	t.Log(c.counts)
	for _, what := range []string{
		"Woken", "Inherited", "Pushed", "Archived", "Superseded", "StateGivenUp", "StateOutOfReach", "NameInUse", "SnapshotMissing", "LocalCopyDropped",
		"PortLost", "VMExited", "StorageError", "RegistryError", "APIServerError", "HypervisorError", "NetworkError", "moved with its memory",
		"Forked", "EarlierNamespace", "handed over", "RegistryCopyDamaged", "TagOverruled", "a spare copy went", "lost in the registry", "outlasted its time",
		"a sandbox ended with its pod", "a sandbox ended without a pod", "ControllerEnded", "woke on schedule", "stayed awake", "slept to make room",
		"Asleep", "Roused", "called while falling asleep", "called without the cluster",
		"VolumePushed", "VolumeInUse", "VolumeChanged", "a volume moved", "DiskGrown", "Resizing",
		"a checkpoint of the kind named", "a checkpoint of the kind scheduled", "a checkpoint of the kind undo", "a checkpoint of the kind fork",
		"RolledBack", "RollbackRefused", "NodeLost", "Rebooting", "Precopied", "forked in the registry", "went on without a node", "a volume went back", "a volume outlasted its node",
		"a checkpoint was deleted during its push",
	} {
		if c.counts[what] < 10 {
			t.Errorf("only %d histories came across %s", c.counts[what], what)
		}
	}
}
