package test

import (
	"fmt"
	"hash/maphash"
	"io/fs"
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
	"github.com/torpor/torpor/test/testenv"
)

const (
	hibernateSeconds = "torpor_hibernate_duration_seconds_sum"
	saveSeconds      = `cocoon_vk_snapshot_save_duration_seconds_sum{namespace="default"}`
	pushSeconds      = `cocoon_vk_snapshot_push_duration_seconds_sum{namespace="default"}`
	pullSeconds      = "cocoon_vk_snapshot_pull_duration_seconds_sum"
	pushedBytes      = `torpor_snapshot_bytes_total{direction="push"}`
	logicalBytes     = `torpor_snapshot_logical_bytes_total{direction="push"}`
	changedBytes     = "torpor_snapshot_changed_bytes_total"
)

// rise returns how far each of node-1's series went up during do.
func (r *rig) rise(do func(), series ...string) (by []float64) {
	for _, one := range series {
		by = append(by, r.metric(one))
	}
	do()
	for n, one := range series {
		by[n] = r.metric(one) - by[n]
	}
	return by
}

// timed returns seconds. What was written before is flushed first, so that it slows nothing.
func timed(do func()) float64 {
	syscall.Sync()
	began := time.Now()
	do()
	return time.Since(began).Seconds()
}

// scratch is a directory on the nodes' file system.
func (r *rig) scratch() string {
	dir := testenv.Value(os.MkdirTemp(string(r.dir), "scratch-"))(r)
	r.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

type samples []float64

func (s samples) median() float64 { return slices.Sorted(slices.Values(s))[len(s)/2] }

func (s samples) String() string {
	return fmt.Sprintf("%.3f (%.3f to %.3f)", s.median(), slices.Min(s), slices.Max(s))
}

// target prints a result, and fails the benchmark if it is missed.
func (r *rig) target(met bool, format string, args ...any) {
	verdict := "met   "
	if !met {
		verdict, r.missed = "MISSED", true
		r.Fail()
	}
	fmt.Println(verdict, fmt.Sprintf(format, args...))
}

// registryBytes is what the registry has stored, as its own files say.
func (r *rig) registryBytes() (bytes float64) {
	testenv.Must(r, filepath.WalkDir(filepath.Join(string(r.dir), "registry/data/docker/registry/v2/blobs"), func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			bytes += float64(testenv.Value(entry.Info())(r).Size())
		}
		return err
	}))
	return bytes
}

func (r *rig) collectGarbage() {
	testenv.Must(r, testenv.Tools(r).CollectGarbage(r.ctx, filepath.Join(string(r.dir), "registry")))
}

// changes finds the pages that differ from one snapshot to the next, with none of the node's code for that.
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

// since returns their size, and their size when compressed together.
func (c *changes) since(r *rig, dir string) (raw, compressed float64) {
	before := c.pages
	if c.pages = map[page]uint64{}; before == nil {
		c.seed = maphash.MakeSeed()
	}
	packed := testenv.Value(zstd.NewWriter((*counter)(&compressed), zstd.WithEncoderLevel(zstd.SpeedFastest)))(r)
	for _, file := range testenv.Value(snapshot.Open(dir))(r).Files {
		f := testenv.Value(os.Open(filepath.Join(dir, file.Name)))(r)
		testenv.Must(r, sparse.Walk(r.ctx, f, func(offset int64, run []byte) error {
			for data := range slices.Chunk(run, 4096) {
				at := page{file.Name, offset}
				if c.pages[at] = maphash.Bytes(c.seed, data); before != nil && c.pages[at] != before[at] {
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

// peaks returns how far node-1's heap, and all its memory that no file backs, rose
// during do, in MiB. The daemon is restarted first, so that it has no buffers to reuse.
func (r *rig) peaks(do func()) (heap, anonymous float64) {
	r.run("torpor-lab", "node", "stop", "node-1")
	r.run("torpor-lab", "node", "start", "node-1")
	daemon := testenv.Value(procfs.NewProc(r.pid(filepath.Join(string(r.dir), "node-1"))))(r)
	look := func() (float64, float64) {
		status, _ := daemon.NewStatus()
		return r.metric("go_memstats_heap_inuse_bytes") / mib, float64(status.RssAnon) / mib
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

// watch makes a change, and returns the seconds until a watcher sees its effect.
// Unlike polling, that takes no processor time from the node.
func (g *guest) watch(change func(), holds func() bool) float64 {
	testenv.Must(g, g.refresh())
	watcher := testenv.Value(g.client.CoreV1().Pods(g.pod.Namespace).Watch(g.ctx, metav1.SingleObject(g.pod.ObjectMeta)))(g)
	defer watcher.Stop()
	began := time.Now()
	for change(); !holds(); {
		select {
		case event := <-watcher.ResultChan():
			g.pod = event.Object.(*corev1.Pod)
		case <-time.After(testenv.Patience):
			g.Fatalf("the pod is stuck: %v", g.pod.Annotations)
		}
	}
	return time.Since(began).Seconds()
}

func (g *guest) quietly() {
	g.watch(func() { g.annotate(lab.HibernateAnnotation, "true") }, func() bool { return g.state() == "hibernated" })
}

// timeWake runs from the request that removes the annotation until the pod is Ready.
func (g *guest) timeWake() float64 {
	syscall.Sync()
	return g.watch(g.wake, g.isReady)
}
