package machine_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm"
)

// clockWatcher fails its test if packets could ever reach a running guest whose clock is wrong.
// It looks whenever a guest is resumed, and whenever a gate opens.
type clockWatcher struct {
	network.Taps
	vm.Driver
	node  *node
	looks atomic.Int64
}

func (c *clockWatcher) look(id string) {
	c.looks.Add(1)
	if behind, running := c.node.host.ClockError(filepath.Join(c.node.config.Dir, id, "run")); running && behind.Abs() > time.Second {
		c.node.Errorf("packets reach a guest whose clock is %s behind", behind)
	}
}

type watchedGate struct {
	network.Gate
	look func()
}

func (g watchedGate) Open() error {
	g.look()
	return g.Gate.Open()
}

func (c *clockWatcher) CloseGate(card network.NIC, queue *os.File) (network.Gate, error) {
	gate, err := c.Taps.CloseGate(card, queue)
	return watchedGate{gate, func() { c.look(card.Owner) }}, err
}

// watchedInstance takes a while to save, so that a pause shows in its clock.
type watchedInstance struct {
	vm.Instance
	vm.Meter
	vm.TapSharer
	watcher *clockWatcher
	id      string
}

func (i watchedInstance) Save(ctx context.Context, dir string) ([]string, error) {
	err := i.Pause(ctx)
	time.Sleep(3 * time.Second)
	files, failed := i.Instance.Save(ctx, dir)
	return files, errors.Join(err, failed)
}

func (i watchedInstance) Resume(ctx context.Context) error {
	err := i.Instance.Resume(ctx)
	if !i.watcher.node.fakeTaps.Gated(i.id) {
		i.watcher.look(i.id)
	}
	return err
}

func (c *clockWatcher) wrap(dir string, instance vm.Instance, err error) (vm.Instance, error) {
	if err != nil {
		return nil, err
	}
	return watchedInstance{instance, instance.(vm.Meter), instance.(vm.TapSharer), c, filepath.Base(filepath.Dir(dir))}, nil
}

func (c *clockWatcher) Boot(ctx context.Context, spec vm.Spec) (vm.Instance, error) {
	instance, err := c.Driver.Boot(ctx, spec)
	return c.wrap(spec.Dir, instance, err)
}

func (c *clockWatcher) Restore(ctx context.Context, spec vm.Spec, from vm.Saved) (vm.Instance, error) {
	instance, err := c.Driver.Restore(ctx, spec, from)
	return c.wrap(spec.Dir, instance, err)
}

func (c *clockWatcher) Adopt(ctx context.Context, dir string) (vm.Instance, error) {
	instance, err := c.Driver.Adopt(ctx, dir)
	return c.wrap(dir, instance, err)
}

func (n *node) watchClocks() *clockWatcher {
	c := &clockWatcher{Taps: n.fakeTaps, Driver: n.host, node: n}
	n.stop()
	n.config.Taps, n.config.Driver = c, func(string) vm.Driver { return c }
	testenv.Must(n, n.start())
	return c
}

func (n *node) pauseVM() {
	testenv.Must(n, testenv.Value(n.host.Adopt(n.Context(), n.host.Dirs()[0]))(n).Pause(n.Context()))
}

// eachAgent runs a test against today's agent and one of version 2, in a container guest and in a full-OS guest.
func eachAgent(t *testing.T, test func(*node)) {
	for name, c := range map[string]struct {
		boot image.Boot
		old  error
	}{"container": {}, "full OS": {boot: image.Kernel}, "version 2": {old: errors.ErrUnsupported}} {
		t.Run(name, func(t *testing.T) {
			onFakeClock(t, func(n *node) {
				n.change(func() { n.boot = c.boot })
				n.host.Fail("Version", c.old)
				test(n)
			})
		})
	}
}

func TestNoPacketReachesAGuestBeforeItHasTheTime(t *testing.T) {
	for name, interrupt := range map[string]func(n *node, memory, id string){
		"a sleep": func(n *node, _, id string) {
			n.wantAfter(time.Hour, true)
			n.fakeTaps.Send(id)
		},
		"a sleep that ends before the cluster is heard": func(n *node, _, id string) {
			n.wantAfter(time.Hour, true)
			n.restart()
			synctest.Wait()
			n.fakeTaps.Send(id)
		},
		"a sleep that is undone": func(n *node, _, _ string) {
			n.host.Fail("Save", syscall.EIO)
			time.Sleep(idleFor + time.Minute)
			n.Set(pod("a", lifecycle.Run))
		},
		"a hibernation": func(n *node, memory, _ string) {
			n.hibernate("a")
			n.resume("a", memory)
		},
		"a hibernation that fails": func(n *node, _, _ string) {
			n.host.Fail("Save", syscall.EIO)
			n.Set(pod("a", lifecycle.Hibernate))
			time.Sleep(time.Minute)
			n.Set(pod("a", lifecycle.Run))
		},
		"a fork": func(n *node, _, _ string) { n.run("b", childOfDesk) },
		"a pause by the hypervisor": func(n *node, _, _ string) {
			n.pauseVM()
			time.Sleep(time.Minute)
		},
		"a pause that a dead daemon left": func(n *node, _, _ string) {
			n.stop()
			n.pauseVM()
			time.Sleep(time.Minute)
			testenv.Must(n, n.start())
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachAgent(t, func(n *node) {
				watcher := n.watchClocks()
				memory, id := n.sleeper()
				synctest.Wait()
				before := watcher.looks.Load()
				interrupt(n, memory, id)
				time.Sleep(4 * time.Second)
				if watcher.looks.Load() == before || n.fakeTaps.Gated(id) {
					n.Error("the guest has not been let run, or its packets still wait")
				}
			})
		})
	}
}

func TestPacketsWaitOnlySoLongForAnAgent(t *testing.T) {
	for name, c := range map[string]struct {
		boot  image.Boot
		waits time.Duration
	}{"that hangs": {"", 5 * time.Second}, "that the guest never had": {image.Kernel, 0}} {
		t.Run(name, func(t *testing.T) {
			onFakeClock(t, func(n *node) {
				n.change(func() { n.boot = c.boot })
				if c.waits == 0 {
					n.host.Fail("Agent", errors.New("there is none"))
				}
				_, id := n.sleeper()
				n.wantAfter(time.Hour, true)
				n.host.Fail("Agent", errors.New("it does not answer"))
				n.fakeTaps.Send(id)
				began := time.Now()
				for synctest.Wait(); n.fakeTaps.Gated(id) && time.Since(began) < time.Minute; synctest.Wait() {
					time.Sleep(time.Second)
				}
				if _, running := n.host.ClockError(n.host.Dirs()[0]); !running || time.Since(began) != c.waits {
					n.Errorf("they waited for %s", time.Since(began))
				}
			})
		})
	}
}

func TestNoGateStaysClosedThroughARestart(t *testing.T) {
	onFakeClock(t, func(n *node) {
		_, id := n.sleeper()
		n.wantAfter(time.Hour, true)
		n.host.Fail("Agent", errors.New("it is slow"))
		n.fakeTaps.Send(id)
		time.Sleep(time.Second)
		if !n.fakeTaps.Gated(id) {
			n.Fatal("no packet waits")
		}
		n.stop()
		if n.fakeTaps.Gated(id) {
			n.Error("a daemon that stops leaves the gate closed")
		}
		// This is what one that is killed leaves.
		testenv.Value(n.fakeTaps.CloseGate(network.NIC{Owner: id}, nil))(n)
		testenv.Must(n, n.start())
		synctest.Wait()
		if n.fakeTaps.Gated(id) {
			n.Error("the next daemon leaves the gate closed")
		}
	})
}

func TestARunningGuestKeepsTheTime(t *testing.T) {
	eachAgent(t, func(n *node) {
		n.run("a")
		for _, drift := range []time.Duration{2 * time.Second, -time.Hour} {
			n.host.Drift(drift)
			time.Sleep(31 * time.Second)
			if behind, running := n.host.ClockError(n.host.Dirs()[0]); !running || behind != 0 {
				n.Errorf("after a drift of %s, its clock is %s behind", drift, behind)
			}
			// The next round is without the cluster.
			n.restart()
			synctest.Wait()
		}
	})
}
