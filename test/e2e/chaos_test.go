package e2e

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/host/process"
	"github.com/torpor/torpor/provider/keys"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

var (
	chaosCycles = flag.Int64("cycles", 16, "how often, at least, the chaos test stops and starts a guest while there are faults")
	chaosKills  = flag.Int64("kills", 4, "how often, at least, the chaos test kills a daemon")
	chaosSeed   = flag.Uint64("seed", 1, "the seed from which the chaos test chooses its requests and faults")
	chaosGuests = flag.Int("guests", 2, "how many guests the chaos test cycles at once")
)

// chaos counts the cycles and the faults so far.
type chaos struct {
	cycles, kills, helperKills, cuts, fills, untaggings, losses atomic.Int64
	// The loss of a node excludes cycles and restarts of daemons.
	cycling    sync.RWMutex
	restarting sync.Mutex
	// setAside has the IDs of the VMs that a lost node has kept. It starts a hypervisor to save each, which lets no guest run.
	setAside sync.Map
}

func (c *chaos) enough() bool {
	return c.cycles.Load() >= *chaosCycles && c.kills.Load() >= *chaosKills && c.cuts.Load() > 0 && c.fills.Load() > 0 && c.untaggings.Load() > 0 && c.losses.Load() > 0
}

// TestChaos runs several actors at once. The seed decides what each actor does, but not how they interleave.
func TestChaos(t *testing.T) {
	r, c, began := rig.New(t), new(chaos), time.Now()
	t.Logf("the seed is %d", *chaosSeed)
	flags := []string{"--review-every=500ms"}
	for _, node := range rig.Nodes {
		r.OnSmallDisk(node, int64(*chaosGuests+1)*300<<20, flags...)
	}

	applyPolicy(r, "chaos", "{policyTypes: [Ingress], ingress: [{ports: [{port: 80}]}]}")

	// Each node runs one guest first, so that the baseline includes the converted image and the lease file.
	keepers := make([]*keeper, *chaosGuests)
	for _, node := range rig.Nodes {
		warm := r.Create("warm", node, keeperEdits...)
		warm.Hibernate()
		warm.Wake()
		warm.Await("creating", "DHCP lease")
		warm.Remove()
	}
	baseline := settledUsage(r)
	// Every second guest has a claim. The others have a wake schedule, and state that ends with a controller.
	controlled := keptWithDeployment(r, "keepers")
	claims := map[string]rig.Claim{}
	for n := range keepers {
		name := fmt.Sprint("keeper-", n)
		var edits []func(*corev1.Pod)
		if n%2 == 1 {
			claim := r.CreateClaim(name, "16Mi")
			claims[claim.ProvisionOn("node-1")], edits = claim, append(edits, claim.At("/claim"))
		} else {
			edits = append(edits, controlled, rig.Annotated(keys.WakeScheduleAnnotation, "* * * * *"))
		}
		keepers[n] = newKeeper(r, name, rig.Nodes[n%2], rand.New(rand.NewPCG(*chaosSeed, uint64(n))), edits...)
	}

	// together cycles the guests while the other actors run. It stops all of them when done is true or one has failed.
	together := func(done func() bool, others map[string]func(context.Context, *rig.Rig, *rand.Rand)) {
		ctx, stop := context.WithCancel(t.Context())
		var guests, rest sync.WaitGroup
		act := func(name string, do func(*rig.Rig)) {
			if !t.Run(name, func(t *testing.T) { do(&rig.Rig{TB: t, Ctx: r.Ctx, Client: r.Client, Lab: r.Lab}) }) {
				stop()
			}
		}
		for name, do := range others {
			random := rand.New(rand.NewPCG(*chaosSeed, 1<<32+uint64(len(name))))
			rest.Go(func() { act(name, func(r *rig.Rig) { do(ctx, r, random) }) })
		}
		for _, k := range keepers {
			guests.Go(func() {
				act(k.name, func(r *rig.Rig) {
					r.Cleanup(func() {
						if r.Failed() {
							k.explain()
						}
					})
					k.Rig = r
					for ctx.Err() == nil && !done() {
						func() {
							c.cycling.RLock()
							defer c.cycling.RUnlock()
							k.cycle()
						}()
						c.cycles.Add(1)
					}
				})
			})
		}
		guests.Wait()
		stop()
		rest.Wait()
		if t.Failed() {
			t.FailNow()
		}
	}
	together(c.enough, map[string]func(context.Context, *rig.Rig, *rand.Rand){
		"kills":                 func(ctx context.Context, r *rig.Rig, random *rand.Rand) { c.kill(ctx, r, random, flags) },
		"losses of whole nodes": func(ctx context.Context, r *rig.Rig, random *rand.Rand) { c.loseNodes(ctx, r, random, keepers, flags) },
		"faults":                c.disturb,
		"kills of helpers":      c.killHelpers,
		"lost tags":             c.untag,
		"duplicates":            c.wantNoDuplicate,
		"closed port":           wantNoAnswerAtAClosedPort,
		"progress":              c.logProgress,
	})
	// A restart would hide what a daemon leaks, so the last cycles run without faults.
	faulted := c.cycles.Load()
	together(func() bool { return c.cycles.Load() >= faulted+faulted/5 }, map[string]func(context.Context, *rig.Rig, *rand.Rand){"duplicates": c.wantNoDuplicate})

	var asleep, compared, checkpoints, rollbacks int
	for _, k := range keepers {
		k.Rig = r
		asleep, compared = asleep+k.sleeps, compared+k.compared
		checkpoints, rollbacks = checkpoints+k.checkpoints, rollbacks+k.rollbacks
		k.Remove()
	}
	r.KubectlWait("delete", "deployment/keepers")
	r.KubectlWait("delete", "vmcheckpoints", "--all")
	for volume, claim := range claims {
		claim.Remove()
		r.AwaitReclaimed(volume)
	}
	testenv.Eventually(t, func() error { return measureUsage(r).within(baseline) })
	t.Logf("in %s, %d guests went through %d cycles with %d kills, %d cuts, %d full disks and %d lost tags, and then %d with none; %d began in sleep",
		time.Since(began).Round(time.Second), len(keepers), faulted, c.kills.Load(), c.cuts.Load(), c.fills.Load(), c.untaggings.Load(), c.cycles.Load()-faulted, asleep)
	t.Logf("%d guards and pagers were killed, and %d snapshots were compared with a full read", c.helperKills.Load(), compared)
	t.Logf("there were %d checkpoints, %d rollbacks and %d losses of a node", checkpoints, rollbacks, c.losses.Load())
	if compared == 0 && faulted >= 100 {
		t.Error("no snapshot was compared with a full read")
	}
}

func (c *chaos) logProgress(ctx context.Context, r *rig.Rig, _ *rand.Rand) {
	for ticks := time.Tick(time.Minute); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
			r.Logf("%d cycles and %d kills so far", c.cycles.Load(), c.kills.Load())
		}
	}
}

// wantNoAnswerAtAClosedPort keeps calling a port that the policy denies, at every address that a pod has had.
// A guest that the call reached would refuse it.
func wantNoAnswerAtAClosedPort(ctx context.Context, r *rig.Rig, random *rand.Rand) {
	addresses := map[string]bool{}
	for pause(ctx, random, 300*time.Millisecond) {
		for _, g := range r.Guests("") {
			if g.Pod.Status.PodIP != "" {
				addresses[g.Pod.Status.PodIP] = true
			}
		}
		for address := range addresses {
			if _, err := (&net.Dialer{Timeout: 50 * time.Millisecond}).DialContext(ctx, "tcp", address+":81"); errors.Is(err, syscall.ECONNREFUSED) {
				r.Fatalf("a call has reached %s in spite of the policy", address)
			}
		}
	}
}

// pause waits for a random time of up to most. It reports whether the test is still going on.
func pause(ctx context.Context, random *rand.Rand, most time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(time.Duration(random.Int64N(int64(most)))):
	}
	return ctx.Err() == nil
}

func (c *chaos) kill(ctx context.Context, r *rig.Rig, random *rand.Rand, flags []string) {
	for pause(ctx, random, 5*time.Second) {
		node := rig.Nodes[random.IntN(2)]
		func() {
			c.restarting.Lock()
			defer c.restarting.Unlock()
			r.Run("torpor-lab", "node", "kill", node)
			c.kills.Add(1)
			pause(ctx, random, time.Second)
			r.Run("torpor-lab", append([]string{"node", "start", node, "--"}, flags...)...)
		}()
	}
}

// killHelpers kills a disk guard, or a pager that has a standby.
func (c *chaos) killHelpers(ctx context.Context, r *rig.Rig, random *rand.Rand) {
	for pause(ctx, random, 3*time.Second) {
		var victims []int
		for _, process := range testenv.Value(procfs.AllProcs())(r) {
			switch stat, _ := process.Stat(); {
			case stat.State == "Z":
			case stat.Comm == "disk-guard":
				victims = append(victims, stat.PID)
			case stat.Comm == "standby":
				parent, _ := procfs.NewProc(stat.PPID)
				if name, _ := parent.Comm(); name == "pager" {
					victims = append(victims, stat.PPID, stat.PPID, stat.PID)
				}
			}
		}
		if len(victims) > 0 && syscall.Kill(victims[random.IntN(len(victims))], syscall.SIGKILL) == nil {
			c.helperKills.Add(1)
			// The one that is left needs a moment to start another.
			time.Sleep(2 * time.Second)
		}
	}
}

func (c *chaos) disturb(ctx context.Context, r *rig.Rig, random *rand.Rand) {
	for {
		for _, n := range random.Perm(3) {
			if !pause(ctx, random, 6*time.Second) {
				return
			}
			hit := [][]string{rig.Nodes[:1], rig.Nodes[1:], rig.Nodes}[random.IntN(3)]
			var end func()
			if kind := []string{"disk", "registry", "apiserver"}[n]; kind == "disk" {
				end = r.FillDisk(hit[0])
				c.fills.Add(1)
			} else {
				end = r.Fault(kind, hit...)
				c.cuts.Add(1)
			}
			pause(ctx, random, 4*time.Second)
			end()
		}
	}
}

// untag deletes a guest's tag now and then, whether a node holds the VM or only the Lease remembers it.
func (c *chaos) untag(ctx context.Context, r *rig.Rig, random *rand.Rand) {
	for pause(ctx, random, 10*time.Second) {
		if testenv.Value(r.ManifestRequest(http.MethodDelete, fmt.Sprint("vk-default-keeper-", random.IntN(*chaosGuests)), "hibernate"))(r) {
			c.untaggings.Add(1)
		}
	}
}

// wantNoDuplicate fails if a VM ever runs twice. A VM keeps its MAC on every node, so it looks for two hypervisors with one MAC.
func (c *chaos) wantNoDuplicate(ctx context.Context, r *rig.Rig, _ *rand.Rand) {
	macFlag, sightings := regexp.MustCompile(`mac=([0-9a-f:]{17})`), 0
	macOf := func(path string) string {
		line, _ := os.ReadFile(path)
		lock, _ := os.Readlink(filepath.Join(filepath.Dir(path), "fd", fmt.Sprint(process.LockFD)))
		if _, kept := c.setAside.Load(filepath.Base(filepath.Dir(filepath.Dir(lock)))); kept {
			return ""
		}
		return string(macFlag.Find(line))
	}
	for ticks := time.Tick(100 * time.Millisecond); ctx.Err() == nil; <-ticks {
		seen := map[string]string{}
		for _, path := range testenv.Value(filepath.Glob("/proc/[0-9]*/cmdline"))(r) {
			if mac := macOf(path); mac != "" && seen[mac] != "" && macOf(seen[mac]) == mac {
				r.Fatalf("%s and %s both have %s", path, seen[mac], mac)
			} else if mac != "" {
				seen[mac] = path
				sightings++
			}
		}
	}
	if rig.OnCloudHypervisor() {
		testenv.Without(r, testenv.QEMUNodes, "missing: a MAC on the hypervisor's command line")
	} else if sightings == 0 {
		r.Error("no hypervisor was seen")
	}
}
