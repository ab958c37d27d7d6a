package bench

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
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

const (
	// quietTime is long enough to include one resync of the pods and one check of the saved VMs.
	quietTime      = 75 * time.Second
	scrapeInterval = 15 * time.Second
	// heartbeatLasts is the duration of a Node's Lease, within which the next heartbeat must come.
	heartbeatLasts = 40 * time.Second
)

// fleet is a large number of pods on one node, and that node's daemon.
type fleet struct {
	*rig.Rig
	node, metricsURL string
	pods             []*corev1.Pod
	process          procfs.Proc
}

func newFleet(r *rig.Rig, node, metricsURL string, pid, size int) *fleet {
	c := &fleet{Rig: r, node: node, metricsURL: metricsURL, pods: make([]*corev1.Pod, size), process: testenv.Value(procfs.NewProc(pid))(r)}
	c.all("ready", func(n int) (err error) {
		pod := testenv.Value(lab.Pod(fmt.Sprint(node, "-", n)))(r)
		r.WithContainer("resources: {requests: {cpu: 1m}, limits: {memory: 128Mi}}")(pod)
		pod.Labels["crowd"] = node
		pod.Spec.NodeName = node
		pod.Spec.TerminationGracePeriodSeconds = new(int64(1))
		c.pods[n], err = r.Client.CoreV1().Pods(pod.Namespace).Create(r.Ctx, pod, metav1.CreateOptions{})
		return err
	})
	return c
}

// all calls ask for every pod at once, and returns the seconds until each pod has been seen in the state.
func (c *fleet) all(state string, ask func(n int) error) float64 {
	began := time.Now()
	which := metav1.ListOptions{LabelSelector: "crowd=" + c.node}
	each(c.Rig, len(c.pods), ask)
	for there := map[string]bool{}; len(there) < len(c.pods); {
		changes := c.Watch(which)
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

func (c *fleet) hibernating(value string) func(int) error {
	return func(n int) error { return lab.Annotate(c.Ctx, c.Client, c.pods[n], lab.HibernateAnnotation, value) }
}

// write is an entry of the API server's audit log.
type write struct {
	ObjectRef      struct{ Resource, Namespace, Name string }
	Verb           string
	StageTimestamp time.Time
}

// writes returns what the nodes wrote while do ran: the times of this node's heartbeats, and every write that is not about a
// Node.
func (c *fleet) writes(do func()) (beats []time.Time, others []write) {
	log := testenv.Value(os.Open(c.Lab.Log("audit")))(c)
	defer log.Close()
	testenv.Value(log.Seek(0, io.SeekEnd))(c)
	do()
	for line := range strings.Lines(string(testenv.Value(io.ReadAll(log))(c))) {
		var w write
		_ = json.Unmarshal([]byte(line), &w) // An incomplete line has no verb, and is left out.
		switch {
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
func (c *fleet) awaitQuiet() {
	for busy := true; busy; {
		_, writes := c.writes(func() { time.Sleep(2 * time.Second) })
		busy = len(writes) > 0
	}
}

// idle leaves the daemon idle but for scrapes. It returns its CPU use in percent of a core, its peak resident MiB and its
// writes.
func (c *fleet) idle() (percent, memory float64, writes []write) {
	c.awaitQuiet()
	before := testenv.Value(c.process.Stat())(c).CPUTime()
	_, writes = c.writes(func() {
		for range quietTime / scrapeInterval {
			testenv.Value(lab.Get(c.Ctx, c.metricsURL))(c)
			memory = max(memory, float64(testenv.Value(c.process.Stat())(c).ResidentMemory())/rig.MiB)
			time.Sleep(scrapeInterval)
		}
	})
	return 100 * (testenv.Value(c.process.Stat())(c).CPUTime() - before) / quietTime.Seconds(), memory, writes
}

// wakeAll hibernates all pods and wakes them. It returns the seconds that the wake takes, and the longest gap between
// heartbeats meanwhile.
func (c *fleet) wakeAll() (took float64, gap time.Duration) {
	c.all("hibernated", c.hibernating("true"))
	c.awaitQuiet()
	last := testenv.Value(c.Client.CoordinationV1().Leases(corev1.NamespaceNodeLease).Get(c.Ctx, c.node, metav1.GetOptions{}))(c).Spec.RenewTime.Time
	beats, _ := c.writes(func() {
		took = c.all("ready", c.hibernating(""))
		time.Sleep(heartbeatLasts / 3)
	})
	for _, beat := range append(beats, time.Now()) {
		gap, last = max(gap, beat.Sub(last)), beat
	}
	return took, gap.Round(100 * time.Millisecond)
}

// wantFewWrites checks how many API writes, including events, one hibernation and one wake cause.
func (c *fleet) wantFewWrites() {
	g, most := c.GuestOf(c.pods[0]), map[bool]int{}
	c.awaitQuiet()
	for n := range 2 * rounds {
		_, writes := c.writes(func() {
			if n%2 == 0 {
				hibernateWatching(g)
			} else {
				timeChange(g, g.Wake, g.IsReady)
			}
			time.Sleep(time.Second)
		})
		most[n%2 == 0] = max(most[n%2 == 0], len(writes))
		if len(writes) > 6 {
			fmt.Println(writes)
		}
	}
	reportTarget(c.Rig, max(most[true], most[false]) <= 6, "writes: at most %d for a hibernation and %d for a wake, of 6", most[true], most[false])
}

func BenchmarkScaleOf50RealGuests(b *testing.B) {
	r := rig.New(b)
	r.RestartNode2()
	metricsURL := rig.MetricsURL("node-2")
	var c *fleet
	took := timed(func() { c = newFleet(r, "node-2", metricsURL, r.PID(filepath.Dir(r.Lab.StateDir("node-2"))), 50) })
	b.Cleanup(func() { r.KubectlWait("delete", "pods", "--selector=crowd=node-2") })
	pages := func() (all []string) {
		for _, pod := range c.pods {
			all = append(all, r.GuestOf(pod).Page())
		}
		return all
	}
	tokens := pages()
	percent, memory, writes := c.idle()
	reportTarget(r, len(writes) == 0, "50 real guests are Ready after %.0f s; idle, the daemon has %.0f MiB and %.2f%% of a core, and makes %d writes, of 0", took, memory, percent, len(writes))
	c.wantFewWrites()
	took, gap := c.wakeAll()
	reportTarget(r, gap < heartbeatLasts, "all 50 wake in %.1f s, with at most %s between heartbeats, of %s", took, gap, heartbeatLasts)

	r.Run("torpor-lab", "node", "kill", "node-2")
	_, writes = c.writes(func() {
		took = timed(func() {
			r.Run("torpor-lab", "node", "start", "node-2")
			r.AwaitMetric("node-2", `torpor_vms{state="ready"}`, 50)
		})
		c.awaitQuiet()
	})
	changed := slices.ContainsFunc(writes, func(w write) bool { return w.ObjectRef.Resource == "pods" })
	reportTarget(r, slices.Equal(pages(), tokens) && !changed, "a killed daemon has all 50 back in %.2f s, with their memory; a pod was written: %t", took, changed)
}

// newSimulatedFleet starts a simulated node with size pods, until the benchmark ends.
// newSimulatedFleet also returns the node's state directory. Env has further variables for the node.
func newSimulatedFleet(r *rig.Rig, size int, env ...string) (*fleet, string) {
	node := fmt.Sprint("simulated-", size)
	dir := filepath.Join(r.ScratchDir(), node)
	testenv.Must(r, os.Mkdir(dir, 0o700))
	r.Cleanup(func() {
		testenv.Must(r, r.Client.CoreV1().Pods(metav1.NamespaceDefault).DeleteCollection(r.Ctx, *metav1.NewDeleteOptions(0), metav1.ListOptions{LabelSelector: "crowd=" + node}))
		r.MustKubectl("delete", "node", node)
	})
	daemon := r.StartDaemon(append(env, simulatedVariable+"="+dir, "KUBECONFIG="+r.SharedCredentials()), "/proc/"+strconv.Itoa(os.Getpid())+"/exe")
	r.KubectlWait("wait", "--for=create", "node/"+node)
	return newFleet(r, node, "http://"+simulatedAddress+"/metrics", daemon.Process.Pid, size), dir
}

// control calls a control route of the simulated node, and returns the number in its answer, if any.
func (c *fleet) control(path string) (number float64) {
	response, err := http.DefaultClient.Do(testenv.Value(http.NewRequestWithContext(c.Ctx, http.MethodGet, "http://"+simulatedAddress+path, nil))(c))
	testenv.Must(c, err)
	defer response.Body.Close()
	_, _ = fmt.Fscan(response.Body, &number)
	return number
}

func (c *fleet) restarts() (took samples) {
	for range rounds {
		took = append(took, c.control("/restart"))
		c.awaitQuiet()
	}
	return took
}

// wantPromptAddresses measures the time from a guest's first ARP answer until a watcher sees the pod's address.
func (c *fleet) wantPromptAddresses() {
	var ours, bare samples
	g := c.GuestOf(c.pods[1])
	for n := range 2*rounds + 1 {
		hibernateWatching(g)
		c.control("/mute/true")
		timeChange(g, g.Wake, func() bool { return g.State() == "creating" })
		time.Sleep(200 * time.Millisecond)
		timeChange(g, func() { c.control("/mute/false") }, func() bool { return g.Pod.Status.PodIP != "" })
		ours = append(ours, (float64(time.Now().UnixNano())-c.control("/answered"))/1e6)

		c.awaitQuiet()
		began := time.Now()
		testenv.Value(c.Client.CoreV1().Pods(g.Pod.Namespace).Patch(c.Ctx, g.Pod.Name, types.StrategicMergePatchType,
			fmt.Appendf(nil, `{"status": {"conditions": [{"type": "example.com/bare", "status": "True", "message": "%d"}]}}`, n), metav1.PatchOptions{}, "status"))(c)
		bare = append(bare, time.Since(began).Seconds()*1e3)
	}
	reportTarget(c.Rig, ours.median() <= 10*bare.median(), "a confirmed address shows after %v ms, and a bare patch takes %v ms: %.1f times, of 10", ours, bare, ours.median()/bare.median())
}

func BenchmarkScaleOfSimulatedGuests(b *testing.B) {
	var smallMemory float64
	var smallRestart samples
	b.Run("256", func(b *testing.B) {
		c, _ := newSimulatedFleet(rig.New(b), 256)
		percent, memory, writes := c.idle()
		reportTarget(c.Rig, memory < 150 && percent < 2, "256 idle pods: %.0f MiB, of 150, and %.2f%% of a core, of 2", memory, percent)
		reportTarget(c.Rig, len(writes) == 0, "writes while nothing changes: %d, of 0", len(writes))
		c.wantFewWrites()
		c.wantPromptAddresses()
		took, gap := c.wakeAll()
		reportTarget(c.Rig, gap < heartbeatLasts, "all 256 wake in %.1f s, with at most %s between heartbeats, of %s", took, gap, heartbeatLasts)
		smallMemory, smallRestart = memory, c.restarts()
	})
	b.Run("2560", func(b *testing.B) {
		if smallRestart == nil {
			testenv.Require(b, errors.New("missing: the figures of 256"))
		}
		c, _ := newSimulatedFleet(rig.New(b), 2560)
		percent, memory, writes := c.idle()
		reportTarget(c.Rig, memory <= 10*smallMemory && len(writes) == 0, "2,560 idle pods: %.0f MiB, or %.1f times as much, of 10; %.1f%% of a core; %d writes", memory, memory/smallMemory, percent, len(writes))
		restart := c.restarts()
		reportTarget(c.Rig, restart.median() <= 10*smallRestart.median(), "all are back after %v s, and 256 after %v s: %.1f times as long, of 10", restart, smallRestart, restart.median()/smallRestart.median())
	})
}
