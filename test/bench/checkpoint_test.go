package bench

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// longestGap returns the longest time in seconds for which the guest of a pod name gave no answer while do ran.
// It calls a closed port, which only the guest's kernel answers, at whatever address a pod of that name has.
func longestGap(g *rig.Guest, do func()) (gap float64) {
	const every = 5 * time.Millisecond
	watcher := g.Watch(rig.Named(g.Pod.Name))
	var address atomic.Value
	address.Store(g.Pod.Status.PodIP)
	var tasks sync.WaitGroup
	tasks.Go(func() {
		for event := range watcher.ResultChan() {
			if pod, is := event.Object.(*corev1.Pod); is && pod.Status.PodIP != "" {
				address.Store(pod.Status.PodIP)
			}
		}
	})
	var done atomic.Bool
	tasks.Go(func() {
		defer watcher.Stop()
		last := time.Now()
		for ticks := time.Tick(every); time.Since(last) < testenv.Patience; <-ticks {
			ending := done.Load()
			_, err := (&net.Dialer{Timeout: 4 * every}).DialContext(g.Ctx, "tcp", address.Load().(string)+":9")
			if errors.Is(err, syscall.ECONNREFUSED) {
				if gap, last = max(gap, time.Since(last).Seconds()), time.Now(); ending {
					return
				}
			}
		}
		g.Error("the guest does not answer any more")
	})
	func() {
		defer tasks.Wait()
		defer done.Store(true)
		do()
	}()
	return gap
}

func BenchmarkCheckpoint(b *testing.B) {
	r := rig.New(b)
	r.RemoveCheckpointsAtEnd()
	files, plugin, taken := newCorpus(r), r.Administrator(), 0
	g, _ := createFilled(r, "checkpointed", "2Gi", files, 1150*rig.MiB)
	token := g.Page()
	take := func() {
		taken++
		plugin.Do("checkpoint", g.Pod.Name, fmt.Sprint("n", taken))
	}
	before := r.RegistryBytes()
	var took float64
	gap := longestGap(g, func() { took = timed(take) })
	first := r.RegistryBytes() - before
	fmt.Printf("The first checkpoint takes %.2f s and %.0f MiB, and the guest is silent for at most %.3f s.\n", took, first/rig.MiB, gap)

	var idle samples
	for range 50 {
		time.Sleep(time.Second)
		idle = append(idle, timed(take))
	}
	grown := r.RegistryBytes() - before - first
	reportTarget(r, grown <= 0.05*first, "50 checkpoints of an idle guest, of %v s each: %.1f MiB, or %.1f%% of the first, of 5%%", idle, grown/rig.MiB, 100*grown/first)

	var pauses, whole, hibernations samples
	for range rounds {
		fillMemory(g, "work", files, 100*rig.MiB)
		syscall.Sync()
		pauses = append(pauses, longestGap(g, func() { whole = append(whole, timed(take)) }))
		fillMemory(g, "work", files, 100*rig.MiB)
		syscall.Sync()
		hibernations = append(hibernations, hibernateWatching(g))
		timeWake(g)
	}
	reportTarget(r, pauses.median() <= hibernations.median(), "after 100 MiB of changes, a checkpoint takes %v s and silences the guest for %v s; a hibernation takes %v s: %.2f times as long, of 1",
		whole, pauses, hibernations, pauses.median()/hibernations.median())
	fmt.Printf("A rollback to the first takes %.2f s.\n", timed(func() { plugin.Do("rollback", g.Pod.Name, "n1") }))
	g.WantPage(token)
}

// BenchmarkMove moves new guests between both hosts, which then run the oldest release.
func BenchmarkMove(b *testing.B) {
	r := rig.New(b)
	measure := func(name, from string, move func(*rig.Guest) *rig.Guest) (gaps samples) {
		for n := range 3 {
			g := r.Create(fmt.Sprint(name, "-", n), from, rig.WithShell("2Gi"), rig.Hasty)
			fillMemory(g, "files", newCorpus(r), 1150*rig.MiB)
			token := g.Page()
			syscall.Sync()
			gaps = append(gaps, longestGap(g, func() { g = move(r.GuestOf(g.Pod)) }))
			g.WantPage(token)
			g.Remove()
			r.CollectGarbage()
		}
		return gaps
	}
	now := measure("moved", "node-1", func(g *rig.Guest) *rig.Guest {
		r.Administrator().Do("move", g.Pod.Name, "--to=node-2")
		return g.Replacement()
	})

	credentials := r.SharedCredentials()
	for _, host := range rig.Nodes {
		r.Cleanup(func() { r.RestoreHost(host, "released-"+host) })
		r.RunPrograms(host, "released-"+host, testenv.OldestRelease(b), credentials)
	}
	old := measure("released", "released-node-1", func(g *rig.Guest) *rig.Guest {
		hibernateWatching(g)
		g.Remove()
		g = r.Create(g.Pod.Name, "released-node-2", rig.WithShell("2Gi"), rig.Hasty)
		timeChange(g, func() {}, g.IsReady)
		return g
	})
	reportTarget(r, now.median() <= old.median()/5, "a guest that was never pushed is silent for %v s while it moves, and for %v s under the oldest release: %.2f times as long, of 0.2",
		now, old, now.median()/old.median())
}
