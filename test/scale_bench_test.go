package test

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

const (
	// quietTime covers a resync of the pods and a look at the saved VMs.
	quietTime      = 75 * time.Second
	scrapeInterval = 15 * time.Second
	// heartbeatLasts is the duration of a Node's Lease.
	heartbeatLasts = 40 * time.Second
)

// crowd is the pods of one node, and its daemon.
type crowd struct {
	*rig
	node, metricsURL string
	pods             []*corev1.Pod
	process          procfs.Proc
}

func (r *rig) newCrowd(node, metricsURL string, pid, size int) *crowd {
	c := &crowd{rig: r, node: node, metricsURL: metricsURL, pods: make([]*corev1.Pod, size), process: testenv.Value(procfs.NewProc(pid))(r)}
	c.all("ready", func(n int) (err error) {
		pod := testenv.Value(lab.Pod(fmt.Sprint(node, "-", n)))(r)
		r.withContainer("resources: {requests: {cpu: 1m}, limits: {memory: 128Mi}}")(pod)
		pod.Labels["crowd"], pod.Spec.NodeName, pod.Spec.TerminationGracePeriodSeconds = node, node, new(int64(1))
		c.pods[n], err = r.client.CoreV1().Pods(pod.Namespace).Create(r.ctx, pod, metav1.CreateOptions{})
		return err
	})
	return c
}

// all asks something of every pod at once, and returns the seconds until each has been seen in the state.
func (c *crowd) all(state string, ask func(n int) error) float64 {
	began, which := time.Now(), metav1.ListOptions{LabelSelector: "crowd=" + c.node}
	var asking errgroup.Group
	asking.SetLimit(16)
	for n := range c.pods {
		asking.Go(func() error { return ask(n) })
	}
	testenv.Must(c, asking.Wait())
	for there := map[string]bool{}; len(there) < len(c.pods); {
		changes := c.watch(which)
		for open := true; open && len(there) < len(c.pods); {
			var change watch.Event
			select {
			case change, open = <-changes.ResultChan():
				if pod, is := change.Object.(*corev1.Pod); is && pod.Annotations[lab.StateAnnotation] == state {
					there[pod.Name] = true
				}
			case <-time.After(testenv.Patience):
				c.Fatalf("only %d pods are %s", len(there), state)
			}
		}
		changes.Stop()
	}
	return time.Since(began).Seconds()
}

func (c *crowd) hibernating(value string) func(int) error {
	return func(n int) error { return lab.Annotate(c.ctx, c.client, c.pods[n], lab.HibernateAnnotation, value) }
}

// write is one of a node's, from the API server's audit log.
type write struct {
	ObjectRef      struct{ Resource, Namespace, Name string }
	Verb           string
	StageTimestamp time.Time
}

// writes returns those during do: the node's renewals of its heartbeat, and all that is not about a Node.
func (c *crowd) writes(do func()) (beats []time.Time, others []write) {
	log := testenv.Value(os.Open(c.dir.Log("audit")))(c)
	defer log.Close()
	testenv.Value(log.Seek(0, io.SeekEnd))(c)
	do()
	for line := range strings.Lines(string(testenv.Value(io.ReadAll(log))(c))) {
		var w write
		switch _ = json.Unmarshal([]byte(line), &w); {
		case !slices.Contains([]string{"create", "update", "patch", "delete"}, w.Verb), w.ObjectRef.Resource == "nodes":
		case w.ObjectRef.Namespace != corev1.NamespaceNodeLease:
			others = append(others, w)
		case w.ObjectRef.Name == c.node:
			beats = append(beats, w.StageTimestamp)
		}
	}
	return beats, others
}

// awaitQuiet waits until the last events have been written.
func (c *crowd) awaitQuiet() {
	for busy := true; busy; {
		_, writes := c.writes(func() { time.Sleep(2 * time.Second) })
		busy = len(writes) > 0
	}
}

// idle returns the daemon's share of a core and its most resident MiB while it is only scraped, and its writes.
func (c *crowd) idle() (percent, memory float64, writes []write) {
	c.awaitQuiet()
	before := testenv.Value(c.process.Stat())(c).CPUTime()
	_, writes = c.writes(func() {
		for range quietTime / scrapeInterval {
			testenv.Value(lab.Get(c.ctx, c.metricsURL))(c)
			memory = max(memory, float64(testenv.Value(c.process.Stat())(c).ResidentMemory())/mib)
			time.Sleep(scrapeInterval)
		}
	})
	return 100 * (testenv.Value(c.process.Stat())(c).CPUTime() - before) / quietTime.Seconds(), memory, writes
}

// wakeAll returns how long that takes, and the longest time without a heartbeat around it.
func (c *crowd) wakeAll() (took float64, gap time.Duration) {
	c.all("hibernated", c.hibernating("true"))
	c.awaitQuiet()
	last := testenv.Value(c.client.CoordinationV1().Leases(corev1.NamespaceNodeLease).Get(c.ctx, c.node, metav1.GetOptions{}))(c).Spec.RenewTime.Time
	beats, _ := c.writes(func() { took = c.all("ready", c.hibernating("")); time.Sleep(heartbeatLasts / 3) })
	for _, beat := range append(beats, time.Now()) {
		gap, last = max(gap, beat.Sub(last)), beat
	}
	return took, gap.Round(100 * time.Millisecond)
}

// wantFewWrites counts those of one pod's hibernations and wakes, with their events.
func (c *crowd) wantFewWrites() {
	g, most := &guest{c.rig, c.pods[0]}, map[bool]int{}
	c.awaitQuiet()
	for n := range 2 * rounds {
		_, writes := c.writes(func() {
			if n%2 == 0 {
				g.quietly()
			} else {
				g.watch(g.wake, g.isReady)
			}
			time.Sleep(time.Second)
		})
		if most[n%2 == 0] = max(most[n%2 == 0], len(writes)); len(writes) > 6 {
			fmt.Println(writes)
		}
	}
	c.target(max(most[true], most[false]) <= 6, "writes: at most %d for a hibernation and %d for a wake, of 6", most[true], most[false])
}

func BenchmarkScaleOf50RealGuests(b *testing.B) {
	r := newRig(b)
	r.reconfigure()
	metricsURL := metricsOf("node-2")
	var c *crowd
	took := timed(func() { c = r.newCrowd("node-2", metricsURL, r.pid(filepath.Dir(r.dir.StateDir("node-2"))), 50) })
	b.Cleanup(func() { r.wait("delete", "pods", "--selector=crowd=node-2") })
	pages := func() (all []string) {
		for _, pod := range c.pods {
			all = append(all, (&guest{r, pod}).page())
		}
		return all
	}
	tokens := pages()
	percent, memory, writes := c.idle()
	r.target(len(writes) == 0, "50 real guests are Ready after %.0f s; idle, the daemon has %.0f MiB and %.2f%% of a core, and makes %d writes, of 0", took, memory, percent, len(writes))
	c.wantFewWrites()
	took, gap := c.wakeAll()
	r.target(gap < heartbeatLasts, "all 50 wake in %.1f s, with at most %s between heartbeats, of %s", took, gap, heartbeatLasts)

	r.run("torpor-lab", "node", "kill", "node-2")
	_, writes = c.writes(func() {
		took = timed(func() {
			r.run("torpor-lab", "node", "start", "node-2")
			r.awaitMetric("node-2", `torpor_vms{state="ready"}`, 50)
		})
		c.awaitQuiet()
	})
	changed := slices.ContainsFunc(writes, func(w write) bool { return w.ObjectRef.Resource == "pods" })
	r.target(slices.Equal(pages(), tokens) && !changed, "a killed daemon has all 50 back in %.2f s, with their memory; a pod was written: %t", took, changed)
}

// simulatedCrowd lasts as long as the benchmark.
func (r *rig) simulatedCrowd(size int) *crowd {
	node := fmt.Sprint("simulated-", size)
	dir := filepath.Join(r.scratch(), node)
	testenv.Must(r, os.Mkdir(dir, 0o700))
	r.Cleanup(func() {
		testenv.Must(r, r.client.CoreV1().Pods(metav1.NamespaceDefault).DeleteCollection(r.ctx, *metav1.NewDeleteOptions(0), metav1.ListOptions{LabelSelector: "crowd=" + node}))
		r.output("delete", "node", node)
	})
	daemon := r.daemon([]string{simulatedVariable + "=" + dir, "KUBECONFIG=" + filepath.Join(string(r.dir), "node.kubeconfig")}, "/proc/"+strconv.Itoa(os.Getpid())+"/exe")
	r.wait("wait", "--for=create", "node/"+node)
	return r.newCrowd(node, "http://"+simulatedAddress+"/metrics", daemon.Process.Pid, size)
}

// order has the simulated node do something, and returns the number that it answers with, if any.
func (c *crowd) order(path string) (number float64) {
	response, err := http.DefaultClient.Do(testenv.Value(http.NewRequestWithContext(c.ctx, http.MethodGet, "http://"+simulatedAddress+path, nil))(c))
	testenv.Must(c, err)
	defer response.Body.Close()
	_, _ = fmt.Fscan(response.Body, &number)
	return number
}

func (c *crowd) restarts() (took samples) {
	for range rounds {
		took = append(took, c.order("/restart"))
		c.awaitQuiet()
	}
	return took
}

// wantPromptAddresses times a guest's first answer until a watcher sees its address.
func (c *crowd) wantPromptAddresses() {
	var ours, bare samples
	g := &guest{c.rig, c.pods[1]}
	for n := range 2*rounds + 1 {
		g.quietly()
		c.order("/mute/true")
		g.watch(g.wake, func() bool { return g.state() == "creating" })
		time.Sleep(200 * time.Millisecond)
		g.watch(func() { c.order("/mute/false") }, func() bool { return g.pod.Status.PodIP != "" })
		ours = append(ours, (float64(time.Now().UnixNano())-c.order("/answered"))/1e6)

		c.awaitQuiet()
		began := time.Now()
		testenv.Value(c.client.CoreV1().Pods(g.pod.Namespace).Patch(c.ctx, g.pod.Name, types.StrategicMergePatchType,
			fmt.Appendf(nil, `{"status": {"conditions": [{"type": "example.com/bare", "status": "True", "message": "%d"}]}}`, n), metav1.PatchOptions{}, "status"))(c)
		bare = append(bare, time.Since(began).Seconds()*1e3)
	}
	c.target(ours.median() <= 10*bare.median(), "a confirmed address shows after %v ms, and a bare patch takes %v ms: %.1f times, of 10", ours, bare, ours.median()/bare.median())
}

func BenchmarkScaleOfSimulatedGuests(b *testing.B) {
	var smallMemory float64
	var smallRestart samples
	b.Run("256", func(b *testing.B) {
		c := newRig(b).simulatedCrowd(256)
		percent, memory, writes := c.idle()
		c.target(memory < 150 && percent < 2, "256 idle pods: %.0f MiB, of 150, and %.2f%% of a core, of 2", memory, percent)
		c.target(len(writes) == 0, "writes while nothing changes: %d, of 0", len(writes))
		c.wantFewWrites()
		c.wantPromptAddresses()
		took, gap := c.wakeAll()
		c.target(gap < heartbeatLasts, "all 256 wake in %.1f s, with at most %s between heartbeats, of %s", took, gap, heartbeatLasts)
		smallMemory, smallRestart = memory, c.restarts()
	})
	b.Run("2560", func(b *testing.B) {
		if smallRestart == nil {
			testenv.Require(b, errors.New("missing: the figures of 256"))
		}
		c := newRig(b).simulatedCrowd(2560)
		percent, memory, writes := c.idle()
		c.target(memory <= 10*smallMemory && len(writes) == 0, "2,560 idle pods: %.0f MiB, or %.1f times as much, of 10; %.1f%% of a core; %d writes", memory, memory/smallMemory, percent, len(writes))
		restart := c.restarts()
		c.target(restart.median() <= 10*smallRestart.median(), "all are back after %v s, and 256 after %v s: %.1f times as long, of 10", restart, smallRestart, restart.median()/smallRestart.median())
	})
}
