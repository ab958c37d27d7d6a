package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/torpor/torpor/snapshot"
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

// forgetPushes makes the VM's next push send everything.
func forgetPushes(t testing.TB, data string) { testenv.Must(t, snapshot.Forget(data)) }

func BenchmarkSnapshot(b *testing.B) {
	r, prefix := rig.New(b), os.Getenv("OCI_REGISTRY")
	var (
		g            *rig.Guest
		files        *corpus
		all          rivals
		data, token  string
		first, moved contest
	)
	// Each first hibernation is that of a new guest, which has yet to write its memory.
	for n := range 3 {
		if g != nil {
			g.Remove()
			r.CollectGarbage()
		}
		files, all = newCorpus(r), newRivals(r, prefix, fmt.Sprint(n))
		g, data = createFilled(r, fmt.Sprint("bench-", n), "2Gi", files, 1150*rig.MiB)
		token = g.Page()
		syscall.Sync()
		ours := r.Increase(func() { first.ours = append(first.ours, hibernateWatching(g)) }, rig.SaveSeconds, rig.LogicalBytes, rig.PushedBytes)
		for name, one := range all {
			before := r.RegistryBytes()
			first.push(rivals{name: one}, data)
			if theirs := r.RegistryBytes() - before; n == 0 {
				reportTarget(r, ours[2] <= theirs, "first hibernation of %.0f MiB of pages, with %.2f s to save: %.0f MiB sent, %s %.0f MiB", ours[1]/rig.MiB, ours[0], ours[2]/rig.MiB, name, theirs/rig.MiB)
			}
		}
		moved.pull(r, all)
		moved.ours = append(moved.ours, timeColdWake(g, data).ready)
	}
	first.report(r, "first hibernation", 1.3)
	moved.report(r, "Ready after a guest's first cold wake, against a pull", 4)

	var changed changes
	hibernateWatching(g)
	changed.since(r, data)
	again := func(what string, faster float64, work func()) {
		var took contest
		var saving, raw, sent, allowed, share samples
		for range rounds {
			timeWake(g)
			work()
			before := r.RegistryBytes()
			saving = append(saving, r.Increase(func() { took.ours = append(took.ours, hibernateWatching(g)) }, rig.SaveSeconds)...)
			bytes := r.RegistryBytes() - before
			took.push(all, data)
			pages, compressed := changed.since(r, data)
			raw = append(raw, pages/rig.MiB)
			sent = append(sent, bytes/rig.MiB)
			allowed = append(allowed, 1.5*compressed/rig.MiB+1)
			share = append(share, bytes/(1.5*compressed+rig.MiB))
		}
		took.report(r, fmt.Sprintf("hibernate %s, with %v s to save", what, saving), faster)
		reportTarget(r, share.median() <= 1, "sent %s: %v MiB for %v MiB of changed pages, of %v MiB allowed; at worst %.0f%% of it", what, sent, raw, allowed, 100*slices.Max(share))
	}
	again("after idling", 20, func() { time.Sleep(idling) })
	again("after work", 8, func() { fillMemory(g, "work", files, 100*rig.MiB) })

	var cold contest
	for range rounds {
		cold.pull(r, all)
		cold.ours = append(cold.ours, timeColdWake(g, data).ready)
		hibernateWatching(g)
	}
	cold.report(r, "Ready after a later cold wake, against a pull", 4)
	timeWake(g)
	wantLittleMemory(r, g, data)
	g.WantPage(token)
}

// wantLittleMemory measures a first push and a cold wake of a running guest.
func wantLittleMemory(r *rig.Rig, g *rig.Guest, data string) {
	forgetPushes(r, data)
	pushHeap, pushAnonymous := peakMemory(r, func() { hibernateWatching(g) })
	pullHeap, pullAnonymous := peakMemory(r, func() { timeColdWake(g, data) })
	reportTarget(r, max(pushHeap, pullHeap) <= maxHeap, "extra heap: %.0f MiB to push and %.0f MiB to pull, with the pagers, of %d; anonymous memory: %.0f and %.0f MiB",
		pushHeap, pullHeap, maxHeap, pushAnonymous, pullAnonymous)
}

// createLarge starts a guest with size bytes of data. It writes them from outside into a part of the disk that the file
// system does not use, because an emulated guest would take an hour to write them.
func createLarge(r *rig.Rig, size int64) (g *rig.Guest, data string) {
	g = r.Create("large", "node-1", rig.Annotated("cocoonset.cocoonstack.io/storage", "64Gi"))
	g.Page()
	data = filepath.Join(g.VMDir(), "data")
	newCorpus(r).writeUnique(filepath.Join(data, "disk"), 40*rig.GiB, size)
	return g, data
}

// cost holds the measurements of one guest, in seconds.
type cost struct {
	again, ready, whole, eager samples
	first, gibibytes           float64
}

func measureCycles(r *rig.Rig, size int64) (c cost) {
	g, data := createLarge(r, size)
	token := g.Page()
	c.gibibytes = r.Increase(func() { c.first = hibernateWatching(g) }, rig.LogicalBytes)[0] / rig.GiB
	for range rounds {
		took := timeColdWake(g, data)
		c.ready, c.whole = append(c.ready, took.ready), append(c.whole, took.whole)
		hibernateWatching(g)
	}
	for range 2*rounds + 1 {
		timeWake(g)
		time.Sleep(time.Second)
		c.again = append(c.again, hibernateWatching(g))
	}
	r.RestartNode("node-1", "--lazy-pull=false")
	for range 3 {
		c.eager = append(c.eager, timeColdWake(g, data).whole)
		hibernateWatching(g)
	}
	r.RestartNode("node-1")
	timeWake(g)
	g.WantPage(token)
	g.Remove()
	r.CollectGarbage()
	return c
}

// Both sizes must fit in the host's page cache. Otherwise the benchmark compares memory with a disk.
func BenchmarkTenTimesTheData(b *testing.B) {
	r := rig.New(b)
	small, large := measureCycles(r, 380*rig.MiB), measureCycles(r, 5*rig.GiB)
	grown := large.gibibytes / small.gibibytes
	fmt.Printf("The snapshots have %.2f and %.2f GiB of pages, and their first hibernations take %.1f and %.1f s.\n", small.gibibytes, large.gibibytes, small.first, large.first)
	compare := func(what string, small, large samples) {
		slower := large.median() / small.median()
		reportTarget(r, slower <= 1.5, "%s: %v s and %v s: %.2f times as long for %.1f times the data, of 1.5", what, small, large, slower, grown)
	}
	compare("hibernate again", small.again, large.again)
	compare("Ready after a cold wake", small.ready, large.ready)
	for _, c := range []cost{small, large} {
		wantWholeSoon(r, fmt.Sprintf("%.2f GiB", c.gibibytes), c.whole, c.eager)
	}
}

func wantWholeSoon(r *rig.Rig, what string, lazy, eager samples) {
	slower := lazy.median() / eager.median()
	reportTarget(r, slower <= 1.5, "whole copy of %s: %v s lazily, %v s eagerly: %.2f times as long, of 1.5", what, lazy, eager, slower)
}

// BenchmarkDistantRegistry repeats the cold wake where bytes and round trips count.
func BenchmarkDistantRegistry(b *testing.B) {
	r := rig.New(b)
	link := r.NewLink("node-1")
	g, data := createFilled(r, "distant", "2Gi", newCorpus(r), 1150*rig.MiB)
	token, all := g.Page(), newRivals(r, link.Prefix, "distant")
	hibernateWatching(g)
	new(contest).push(all, data)
	shaped := func(do func()) {
		defer link.Shape(200e6, 20*time.Millisecond)()
		do()
	}
	var cold contest
	var whole samples
	shaped(func() { cold.pull(r, all) })
	for n := range 4 {
		shaped(func() {
			took := timeColdWake(g, data)
			if n == 0 {
				fmt.Printf("The guest's first cold wake is Ready after %.2f s.\n", took.ready)
			} else {
				cold.ours, whole = append(cold.ours, took.ready), append(whole, took.whole)
			}
		})
		hibernateWatching(g)
	}
	cold.report(r, "Ready after a later cold wake, against a pull", 4)
	r.RestartNode("node-1", link.Flags("--lazy-pull=false")...)
	shaped(func() { wantWholeSoon(r, "the guest", whole, samples{timeColdWake(g, data).whole}) })
	g.WantPage(token)
}

func BenchmarkHeapAt16GiB(b *testing.B) {
	r := rig.New(b)
	g, data := createLarge(r, 16*rig.GiB)
	token := g.Page()
	wantLittleMemory(r, g, data)
	g.WantPage(token)
}
