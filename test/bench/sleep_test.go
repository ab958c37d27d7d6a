package bench

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"sync"
	"testing"

	"github.com/prometheus/procfs"
	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

func BenchmarkSleepFirstReply(b *testing.B) {
	r := rig.New(b)
	g, data := createFilled(r, "sleeper", "256Mi", newCorpus(r), 140*rig.MiB)
	token := g.Page()
	g.Annotate(lab.SleepAnnotation, "1s")
	g.AwaitSleep()
	restore := bareRestore(r, data)
	var bare, ping, page samples
	for range 4*rounds + 1 {
		bare = append(bare, restore())
		g.WakeBy(func() { ping = append(ping, timed(func() { testenv.Must(b, g.Ping(1, 0)) })) })
		g.WakeBy(func() { page = append(page, timed(func() { g.WantFirstTry(token) })) })
	}
	reportTarget(r, ping.median() <= 1.5*bare.median(), "first reply from sleep: %v s, bare hypervisor %v s: %.2f times as long, of 1.5; a whole page takes %v s",
		ping, bare, ping.median()/bare.median(), page)
}

// unreclaimable returns the bytes that node-1's daemon holds after a garbage collection, and the bytes that the host's kernel
// cannot reclaim.
func unreclaimable(r *rig.Rig) (daemon, kernel float64) {
	for range 2 {
		testenv.Value(lab.Get(r.Ctx, "http://10.200.0.11:6060/debug/pprof/heap?gc=1"))(r)
	}
	host := testenv.Value(testenv.Value(procfs.NewDefaultFS())(r).Meminfo())(r)
	return r.Metric("go_memstats_heap_inuse_bytes") + r.Metric("go_memstats_stack_inuse_bytes"),
		float64(*host.SUnreclaimBytes + *host.KernelStackBytes + *host.PageTablesBytes + *host.PercpuBytes + *host.VmallocUsedBytes + *host.UnevictableBytes + *host.ShmemBytes)
}

func BenchmarkSleepMemory(b *testing.B) {
	const count = 32
	r := rig.New(b)
	r.RestartNode("node-1", "--pprof-addr=:6060")
	// The first guest is not counted, because it also allocates what all guests share.
	r.CreateManaged("sleeper", "node-1", rig.Sleepy).AwaitSleep()
	daemon, kernel := unreclaimable(r)
	for n := range count {
		g := r.CreateManaged(fmt.Sprint("sleeper-", n), "node-1", rig.Sleepy, r.WithContainer("resources: {requests: {cpu: 1m, memory: 1Mi}}"))
		g.AwaitSleep()
		g.WakeBy(func() { g.WantFirstTry(rig.TemplatePage) })
	}
	r.AwaitMetric("node-1", "torpor_vms_asleep", count+1)
	reportSleepersMemory(r, count, "sleeping VMs", daemon, kernel)
}

// reportSleepersMemory takes what unreclaimable returned before there were any.
func reportSleepersMemory(r *rig.Rig, count float64, what string, daemon, kernel float64) {
	daemonNow, kernelNow := unreclaimable(r)
	daemon, kernel = (daemonNow-daemon)/count, (kernelNow-kernel)/count
	reportTarget(r, daemon+max(kernel, 0) < rig.MiB && r.Hypervisors() == 0, "each of %v %s holds %.0f KiB in the daemon and %.0f KiB in the kernel, of 1024; %d hypervisors run",
		count, what, daemon/1024, kernel/1024, r.Hypervisors())
}

// BenchmarkSleepThroughput measures one guest alternately with and without the sleep annotation, because two guests differ by
// more than the annotation does.
func BenchmarkSleepThroughput(b *testing.B) {
	const size = 96 * rig.MiB
	r := rig.New(b)
	g := r.Create("busy", "node-1", rig.WithShell("256Mi"))
	g.Shell(fmt.Sprint("truncate -s ", size, " /dev/shm/www/large"), nil)
	data := make([]byte, rig.MiB)
	for what, transfer := range map[string]func(){
		"to": func() {
			g.Shell("cat >/dev/null", func(w io.Writer) {
				for range size / rig.MiB {
					testenv.Value(w.Write(data))(b)
				}
			})
		},
		"from": func() {
			request := testenv.Value(http.NewRequestWithContext(r.Ctx, http.MethodGet, "http://"+g.Pod.Status.PodIP+"/large", nil))(b)
			response, err := http.DefaultClient.Do(request)
			testenv.Must(b, err)
			defer response.Body.Close()
			testenv.Value(io.CopyN(io.Discard, response.Body, size))(b)
		},
	} {
		speeds := map[string]samples{}
		for n := range 8*rounds + 2 {
			after := []string{"", "5m", "5m", ""}[n%4]
			g.Annotate(lab.SleepAnnotation, after)
			g.Until("as annotated", func() bool { return lab.Asleep(g.Pod) == corev1.ConditionFalse == (after != "") })
			speeds[after] = append(speeds[after], size/rig.MiB/timed(transfer))
		}
		ratio := speeds["5m"].median() / speeds[""].median()
		reportTarget(r, ratio >= 0.95, "throughput %s a guest that may sleep: %v MiB/s, and otherwise %v MiB/s: %.1f%%, of 95", what, speeds["5m"], speeds[""], 100*ratio)
	}
}

func BenchmarkSleepRace(b *testing.B) {
	const guests, requests = 4, 1000
	r := rig.New(b)
	var all []*rig.Guest
	for n := range guests {
		all = append(all, r.CreateManaged(fmt.Sprint("racer-", n), "node-1", rig.Sleepy))
		all[n].AwaitSleep()
	}
	var took samples
	var resent uint32
	var failures []error
	rose := r.Increase(func() {
		var racing sync.WaitGroup
		var mu sync.Mutex
		for n, g := range all {
			racing.Go(func() {
				times, again, failed := g.RaceWithSleep(rig.TemplatePage, requests/guests, rand.New(rand.NewPCG(1, uint64(n))))
				mu.Lock()
				defer mu.Unlock()
				took = append(took, times...)
				resent += again
				failures = append(failures, failed...)
			})
		}
		racing.Wait()
	}, rig.Sleeps, rig.InterruptedSleeps)
	reportTarget(r, len(failures) == 0 && rose[0] > requests/10 && rose[1] > requests/100,
		"%d of %d requests succeed, in %v s and with %d segments sent twice; %.0f found the guest saved, and %.0f ended a save",
		len(took)-len(failures), len(took), took, resent, rose[0], rose[1])
	if len(failures) > 0 {
		b.Log(errors.Join(failures...))
	}
}
