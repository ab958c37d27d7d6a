package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

const (
	rounds = 5
	// idling is how long a guest is left idle. The measurements behind the targets used the same time.
	idling  = 20 * time.Second
	maxHeap = 128
)

// createFilled starts a guest, and fills size bytes of its memory with files. It also returns the VM's data directory.
func createFilled(r *rig.Rig, name, memory string, files *corpus, size int) (g *rig.Guest, data string) {
	g = r.Create(name, "node-1", rig.WithShell(memory))
	fillMemory(g, "files", files, size)
	return g, filepath.Join(g.VMDir(), "data")
}

// forgetPushes deletes the VM's page index, so that its next push sends everything.
func forgetPushes(t testing.TB, data string) {
	testenv.Must(t, os.RemoveAll(filepath.Join(data, ".pieces")))
}

func BenchmarkSnapshot(b *testing.B) {
	r := rig.New(b)
	files := newCorpus(r)
	g, data := createFilled(r, "bench", "2Gi", files, 1150*rig.MiB)
	token := g.Page()

	var push, basePush, pull, basePull samples
	var base *baseline
	for n := range rounds {
		forgetPushes(b, data)
		syscall.Sync()
		ours := r.Increase(func() { hibernateWatching(g) }, rig.PushSeconds, rig.LogicalBytes, rig.ChangedBytes, rig.PushedBytes)
		base = newBaseline(r, fmt.Sprint("baseline-", n))
		before := r.RegistryBytes()
		push = append(push, ours[0])
		basePush = append(basePush, timed(func() { base.push(data) }))
		if n == 0 {
			fmt.Printf("The snapshot has %.0f MiB of pages, of which %.0f MiB differ from each other, in %.0f MiB of blobs; the baseline's take %.0f MiB.\n",
				ours[1]/rig.MiB, ours[2]/rig.MiB, ours[3]/rig.MiB, (r.RegistryBytes()-before)/rig.MiB)
		}

		testenv.Must(b, os.RemoveAll(data))
		pulled := r.ScratchDir()
		basePull = append(basePull, timed(func() { base.pull(pulled) }))
		testenv.Must(b, os.RemoveAll(pulled))
		pull = append(pull, r.Increase(func() { timeWake(g) }, rig.PullSeconds)...)
	}
	reportTarget(r, push.median() <= basePush.median(), "first push: %v s, baseline %v s", push, basePush)
	reportTarget(r, pull.median() <= basePull.median(), "cold pull: %v s, baseline %v s", pull, basePull)

	var changed changes
	hibernateWatching(g)
	changed.since(r, data)
	base.push(data)
	again := func(what string, faster float64, work func()) {
		var took, saving, baseTook, raw, sent, allowed, share samples
		for range rounds {
			timeWake(g)
			work()
			before := r.RegistryBytes()
			ours := r.Increase(func() { hibernateWatching(g) }, rig.HibernateSeconds, rig.SaveSeconds)
			bytes := r.RegistryBytes() - before
			took = append(took, ours[0])
			saving = append(saving, ours[1])
			baseTook = append(baseTook, timed(func() { base.push(data) }))
			pages, compressed := changed.since(r, data)
			raw = append(raw, pages/rig.MiB)
			sent = append(sent, bytes/rig.MiB)
			allowed = append(allowed, 1.5*compressed/rig.MiB+1)
			share = append(share, bytes/(1.5*compressed+rig.MiB))
		}
		reportTarget(r, took.median()*faster <= baseTook.median(), "hibernate %s: %v s with %v s to save, baseline %v s: %.1f times faster, of %.0f",
			what, took, saving, baseTook, baseTook.median()/took.median(), faster)
		reportTarget(r, share.median() <= 1, "sent %s: %v MiB for %v MiB of changed pages, of %v MiB allowed; at worst %.0f%% of it", what, sent, raw, allowed, 100*slices.Max(share))
	}
	again("after idling", 6, func() { time.Sleep(idling) })
	again("after work", 4, func() { fillMemory(g, "work", files, 100*rig.MiB) })

	timeWake(g)
	forgetPushes(b, data)
	pushHeap, pushAnonymous := peakMemory(r, g.Hibernate)
	testenv.Must(b, os.RemoveAll(data))
	pullHeap, pullAnonymous := peakMemory(r, func() { timeWake(g) })
	reportTarget(r, max(pushHeap, pullHeap) <= maxHeap, "extra heap: %.0f MiB to push and %.0f MiB to pull, of %d; anonymous memory: %.0f and %.0f MiB",
		pushHeap, pullHeap, maxHeap, pushAnonymous, pullAnonymous)
	g.WantPage(token)
}

// cost holds the measurements of repeated cycles. A cycle is a first push, another hibernation and a cold pull.
type cost struct {
	first, again, pull, heap, anonymous samples
	gibibytes                           float64
}

// measureCycles measures a guest with size bytes of data. It writes them from outside into a part of the disk that the file
// system does not use, because an emulated guest would take an hour to write them.
func measureCycles(r *rig.Rig, size int64, times int) (c cost) {
	g := r.Create("large", "node-1", rig.Annotated("cocoonset.cocoonstack.io/storage", "64Gi"))
	token, data := g.Page(), filepath.Join(g.VMDir(), "data")
	newCorpus(r).writeUnique(filepath.Join(data, "disk"), 40*rig.GiB, size)
	transfer := func(took *samples, series string, do func()) {
		syscall.Sync()
		heap, anonymous := peakMemory(r, func() {
			rose := r.Increase(do, series, rig.LogicalBytes)
			*took = append(*took, rose[0])
			c.gibibytes = max(c.gibibytes, rose[1]/rig.GiB)
		})
		c.heap = append(c.heap, heap)
		c.anonymous = append(c.anonymous, anonymous)
	}
	for range times {
		forgetPushes(r, data)
		transfer(&c.first, rig.PushSeconds, func() { hibernateWatching(g) })
		timeWake(g)
		transfer(&c.again, rig.HibernateSeconds, func() { hibernateWatching(g) })
		r.CollectGarbage()
		testenv.Must(r, os.RemoveAll(data))
		transfer(&c.pull, rig.PullSeconds, func() { timeWake(g) })
	}
	g.WantPage(token)
	g.Remove()
	r.CollectGarbage()
	return c
}

// Both sizes must fit in the host's page cache. Otherwise the benchmark compares memory with a disk.
func BenchmarkTenTimesTheData(b *testing.B) {
	r := rig.New(b)
	small := measureCycles(r, 400*rig.MiB, rounds)
	large := measureCycles(r, 5*rig.GiB, rounds)
	grown := large.gibibytes / small.gibibytes
	compare := func(what string, small, large samples) {
		slower := large.median() / small.median()
		reportTarget(r, slower <= grown, "%s: %v s and %v s: %.1f times as long for %.1f times the data", what, small, large, slower, grown)
	}
	fmt.Printf("The snapshots have %.2f and %.2f GiB of pages.\n", small.gibibytes, large.gibibytes)
	compare("first push", small.first, large.first)
	compare("hibernate again", small.again, large.again)
	compare("cold pull", small.pull, large.pull)
}

func BenchmarkHeapAt16GiB(b *testing.B) {
	r := rig.New(b)
	c := measureCycles(r, 16*rig.GiB, 2)
	fmt.Printf("%.1f GiB: first push %v s, hibernate again %v s, cold pull %v s.\n", c.gibibytes, c.first, c.again, c.pull)
	reportTarget(r, slices.Max(c.heap) <= maxHeap, "extra heap: at most %.0f MiB in %d transfers, of %d; anonymous memory: %.0f MiB",
		slices.Max(c.heap), len(c.heap), maxHeap, slices.Max(c.anonymous))
}
