package bench

import (
	"fmt"
	"hash/maphash"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/klauspost/compress/zstd"
	"github.com/prometheus/procfs"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// timed returns the seconds that do takes. It flushes earlier writes first, so that they do not slow it.
func timed(do func()) float64 {
	syscall.Sync()
	began := time.Now()
	do()
	return time.Since(began).Seconds()
}

type samples []float64

func (s samples) median() float64 { return slices.Sorted(slices.Values(s))[len(s)/2] }

func (s samples) String() string {
	return fmt.Sprintf("%.3f (%.3f to %.3f)", s.median(), slices.Min(s), slices.Max(s))
}

// reportTarget prints a result, and fails the benchmark if its target was missed.
func reportTarget(r *rig.Rig, met bool, format string, args ...any) {
	verdict := "met   "
	if !met {
		verdict, r.MissedTarget = "MISSED", true
		r.Fail()
	}
	fmt.Println(verdict, fmt.Sprintf(format, args...))
}

// changes finds the pages that differ from one snapshot to the next, without using the node's own code for that.
type changes struct {
	seed  maphash.Seed
	pages map[page]uint64
}

type page struct {
	file   string
	offset int64
}

type counter float64

func (c *counter) Write(p []byte) (int, error) {
	*c += counter(len(p))
	return len(p), nil
}

// since returns the size of the pages that have changed since the last call, and their size when compressed together.
func (c *changes) since(r *rig.Rig, dir string) (raw, compressed float64) {
	before := c.pages
	c.pages = map[page]uint64{}
	if before == nil {
		c.seed = maphash.MakeSeed()
	}
	packed := testenv.Value(zstd.NewWriter((*counter)(&compressed), zstd.WithEncoderLevel(zstd.SpeedFastest)))(r)
	for _, file := range testenv.Value(snapshot.Open(dir))(r).Files {
		f := testenv.Value(os.Open(filepath.Join(dir, file.Name)))(r)
		testenv.Must(r, sparse.Walk(r.Ctx, f, func(offset int64, run []byte) error {
			for data := range slices.Chunk(run, 4096) {
				at := page{file.Name, offset}
				c.pages[at] = maphash.Bytes(c.seed, data)
				if before != nil && c.pages[at] != before[at] {
					raw += float64(testenv.Value(packed.Write(data))(r))
				}
				offset += 4096
			}
			return nil
		}))
		_ = f.Close()
	}
	testenv.Must(r, packed.Close())
	return raw, compressed
}

// peakMemory returns by how many MiB the heap and the anonymous memory of node-1's daemon rose while do ran, together
// with the memory of all pagers. It restarts the daemon first, so that there are no buffers to reuse.
func peakMemory(r *rig.Rig, do func()) (heap, anonymous float64) {
	r.Run("torpor-lab", "node", "stop", "node-1")
	r.Run("torpor-lab", "node", "start", "node-1")
	daemon := testenv.Value(procfs.NewProc(r.PID(filepath.Join(string(r.Lab), "node-1"))))(r)
	look := func() (float64, float64) {
		status, _ := daemon.NewStatus()
		pagers := pagersMemory()
		return (r.Metric("go_memstats_heap_inuse_bytes") + pagers) / rig.MiB, (float64(status.RssAnon) + pagers) / rig.MiB
	}
	idleHeap, idleAnonymous := look()
	var looking sync.WaitGroup
	done := make(chan struct{})
	looking.Go(func() {
		for ticks := time.Tick(100 * time.Millisecond); ; {
			h, a := look()
			heap, anonymous = max(heap, h-idleHeap), max(anonymous, a-idleAnonymous)
			select {
			case <-done:
				return
			case <-ticks:
			}
		}
	})
	func() {
		defer looking.Wait()
		defer close(done)
		do()
	}()
	return heap, anonymous
}

// pagersMemory returns the bytes that the pagers and their standbys have for themselves.
func pagersMemory() (bytes float64) {
	all, _ := procfs.AllProcs()
	for _, process := range all {
		if line, _ := process.CmdLine(); slices.Equal(line, []string{"vm-pager"}) {
			status, _ := process.NewStatus()
			bytes += float64(status.RssAnon + status.RssShmem)
		}
	}
	return bytes
}

// timeChange makes a change, and returns the seconds until a watcher sees its effect.
// Unlike polling, that takes no processor time from the node.
func timeChange(g *rig.Guest, change func(), holds func() bool) float64 {
	testenv.Must(g, g.Refresh())
	watcher := testenv.Value(g.Client.CoreV1().Pods(g.Pod.Namespace).Watch(g.Ctx, metav1.SingleObject(g.Pod.ObjectMeta)))(g)
	defer watcher.Stop()
	began := time.Now()
	change()
	for !holds() {
		select {
		case event := <-watcher.ResultChan():
			g.Pod = event.Object.(*corev1.Pod)
		case <-time.After(testenv.Patience):
			g.Fatalf("the pod is stuck: %v", g.Pod.Annotations)
		}
	}
	return time.Since(began).Seconds()
}

// hibernateWatching hibernates the guest, and returns the seconds until its pod says so.
func hibernateWatching(g *rig.Guest) float64 {
	return timeChange(g, func() { g.Annotate(lab.HibernateAnnotation, "true") }, func() bool { return g.State() == "hibernated" })
}

// timeWake wakes the guest, and returns the seconds until the pod is Ready.
func timeWake(g *rig.Guest) float64 {
	syscall.Sync()
	return timeChange(g, g.Wake, g.IsReady)
}

// coldWake is what one wake on a node without a copy took, in seconds.
type coldWake struct{ ready, whole float64 }

// timeColdWake removes the node's copy of a hibernated guest, wakes that, and waits until the copy is whole again.
func timeColdWake(g *rig.Guest, data string) (took coldWake) {
	testenv.Must(g, os.RemoveAll(data))
	before := g.Metric(rig.PullSeconds)
	took.ready = timeWake(g)
	for began := time.Now(); took.whole == 0 && time.Since(began) < testenv.Patience; time.Sleep(250 * time.Millisecond) {
		took.whole = g.Metric(rig.PullSeconds) - before
	}
	if took.whole == 0 {
		g.Fatal("the copy does not become whole")
	}
	return took
}
