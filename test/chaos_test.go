package test

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/torpor/torpor/test/testenv"
)

var (
	chaosCycles = flag.Int64("cycles", 16, "how often, at least, the chaos test stops and starts a guest while there are faults")
	chaosKills  = flag.Int64("kills", 4, "how often, at least, it kills a daemon")
	chaosSeed   = flag.Uint64("seed", 1, "what chooses its requests and faults")
	chaosGuests = flag.Int("guests", 2, "how many guests it cycles at once")
)

// chaos counts what has been done.
type chaos struct {
	cycles, kills, cuts, fills, untaggings atomic.Int64
}

func (c *chaos) enough() bool {
	return c.cycles.Load() >= *chaosCycles && c.kills.Load() >= *chaosKills && c.cuts.Load() > 0 && c.fills.Load() > 0 && c.untaggings.Load() > 0
}

// TestChaos is seeded in what each of its actors does. How they interleave is up to the host.
func TestChaos(t *testing.T) {
	r, c, began := newRig(t), new(chaos), time.Now()
	t.Logf("the seed is %d", *chaosSeed)
	flags := []string{"--review-every=500ms"}
	for _, node := range nodes {
		r.onSmallDisk(node, int64(*chaosGuests+1)*300<<20, flags...)
	}

	// A node at rest has converted the image, and has had a lease to store.
	keepers := make([]*keeper, *chaosGuests)
	for _, node := range nodes {
		warm := r.create("warm", node, keeping...)
		warm.hibernate()
		warm.wake()
		warm.await("creating", "DHCP lease")
		warm.remove()
	}
	baseline := r.settledUsage()
	for n := range keepers {
		keepers[n] = r.newKeeper(fmt.Sprint("keeper-", n), nodes[n%2], rand.New(rand.NewPCG(*chaosSeed, uint64(n))))
	}

	// together ends every actor once the guests are through, or one of them has failed.
	together := func(through func() bool, others map[string]func(context.Context, *rig, *rand.Rand)) {
		ctx, stop := context.WithCancel(t.Context())
		var guests, rest sync.WaitGroup
		act := func(name string, do func(*rig)) {
			if !t.Run(name, func(t *testing.T) { do(&rig{TB: t, ctx: r.ctx, client: r.client, dir: r.dir}) }) {
				stop()
			}
		}
		for name, do := range others {
			random := rand.New(rand.NewPCG(*chaosSeed, 1<<32+uint64(len(name))))
			rest.Go(func() { act(name, func(r *rig) { do(ctx, r, random) }) })
		}
		for _, k := range keepers {
			guests.Go(func() {
				act(k.name, func(r *rig) {
					r.Cleanup(func() {
						if r.Failed() {
							k.tell()
						}
					})
					for k.rig = r; ctx.Err() == nil && !through(); c.cycles.Add(1) {
						k.cycle()
					}
				})
			})
		}
		guests.Wait()
		stop()
		if rest.Wait(); t.Failed() {
			t.FailNow()
		}
	}
	together(c.enough, map[string]func(context.Context, *rig, *rand.Rand){
		"kills":      func(ctx context.Context, r *rig, random *rand.Rand) { c.kill(ctx, r, random, flags) },
		"faults":     c.disturb,
		"lost tags":  c.untag,
		"duplicates": wantNoDuplicate,
	})
	// A kill would hide what a daemon leaks.
	faulted := c.cycles.Load()
	together(func() bool { return c.cycles.Load() >= faulted+faulted/5 }, map[string]func(context.Context, *rig, *rand.Rand){"duplicates": wantNoDuplicate})

	asleep := 0
	for _, k := range keepers {
		k.rig, asleep = r, asleep+k.sleeps
		k.remove()
	}
	testenv.Eventually(t, func() error { return r.usage().within(baseline) })
	t.Logf("in %s, %d guests went through %d cycles with %d kills, %d cuts, %d full disks and %d lost tags, and then %d with none; %d began in sleep",
		time.Since(began).Round(time.Second), len(keepers), faulted, c.kills.Load(), c.cuts.Load(), c.fills.Load(), c.untaggings.Load(), c.cycles.Load()-faulted, asleep)
}

// lapse is the length of a fault, or of the time between two. It reports whether there are to be more.
func lapse(ctx context.Context, random *rand.Rand, most time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(time.Duration(random.Int64N(int64(most)))):
	}
	return ctx.Err() == nil
}

func (c *chaos) kill(ctx context.Context, r *rig, random *rand.Rand, flags []string) {
	for lapse(ctx, random, 5*time.Second) {
		node := nodes[random.IntN(2)]
		r.run("torpor-lab", "node", "kill", node)
		c.kills.Add(1)
		lapse(ctx, random, time.Second)
		r.run("torpor-lab", append([]string{"node", "start", node, "--"}, flags...)...)
	}
}

func (c *chaos) disturb(ctx context.Context, r *rig, random *rand.Rand) {
	for {
		for _, n := range random.Perm(3) {
			if !lapse(ctx, random, 6*time.Second) {
				return
			}
			hit := [][]string{nodes[:1], nodes[1:], nodes}[random.IntN(3)]
			var end func()
			if kind := []string{"disk", "registry", "apiserver"}[n]; kind == "disk" {
				end = r.fill(hit[0])
				c.fills.Add(1)
			} else {
				end = r.fault(kind, hit...)
				c.cuts.Add(1)
			}
			lapse(ctx, random, 4*time.Second)
			end()
		}
	}
}

// untag deletes a guest's tag now and then, whether a node holds the VM or only the Lease remembers it.
func (c *chaos) untag(ctx context.Context, r *rig, random *rand.Rand) {
	for lapse(ctx, random, 10*time.Second) {
		if testenv.Value(r.manifest(http.MethodDelete, fmt.Sprint("vk-default-keeper-", random.IntN(*chaosGuests)), "hibernate"))(r) {
			c.untaggings.Add(1)
		}
	}
}

// wantNoDuplicate looks for two hypervisors with one MAC, which a VM keeps wherever it goes.
func wantNoDuplicate(ctx context.Context, r *rig, _ *rand.Rand) {
	card, sightings := regexp.MustCompile(`mac=([0-9a-f:]{17})`), 0
	macOf := func(path string) string {
		line, _ := os.ReadFile(path)
		return string(card.Find(line))
	}
	for ticks := time.Tick(100 * time.Millisecond); ctx.Err() == nil; <-ticks {
		seen := map[string]string{}
		for _, path := range testenv.Value(filepath.Glob("/proc/[0-9]*/cmdline"))(r) {
			if mac := macOf(path); mac != "" && seen[mac] != "" && macOf(seen[mac]) == mac {
				r.Fatalf("%s and %s both have %s", path, seen[mac], mac)
			} else if mac != "" {
				seen[mac], sightings = path, sightings+1
			}
		}
	}
	if onCloudHypervisor() {
		testenv.Without(r, testenv.QEMUNodes, "missing: a MAC on the hypervisor's command line")
	} else if sightings == 0 {
		r.Error("no hypervisor was seen")
	}
}
