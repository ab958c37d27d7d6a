package test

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
	"github.com/torpor/torpor/test/testenv"
)

func BenchmarkSleepFirstReply(b *testing.B) {
	r := newRig(b)
	g, data := r.filled("dozy", "256Mi", r.corpus(), 140*mib)
	token := g.page()
	g.annotate(lab.SleepAnnotation, "1s")
	g.awaitSleep()
	restore := r.bare(data)
	var bare, ping, page samples
	for range 4*rounds + 1 {
		bare = append(bare, restore())
		g.wakes(func() { ping = append(ping, timed(func() { testenv.Must(b, g.ping(1, 0)) })) })
		g.wakes(func() { page = append(page, timed(func() { g.wantFirstTry(token) })) })
	}
	r.target(ping.median() <= 1.5*bare.median(), "first reply from sleep: %v s, bare hypervisor %v s: %.2f times as long, of 1.5; a whole page takes %v s",
		ping, bare, ping.median()/bare.median(), page)
}

// unreclaimable returns what node-1's daemon keeps after a collection, and what the host's kernel does.
func (r *rig) unreclaimable() (daemon, kernel float64) {
	for range 2 {
		testenv.Value(lab.Get(r.ctx, "http://10.200.0.11:6060/debug/pprof/heap?gc=1"))(r)
	}
	host := testenv.Value(testenv.Value(procfs.NewDefaultFS())(r).Meminfo())(r)
	return r.metric("go_memstats_heap_inuse_bytes") + r.metric("go_memstats_stack_inuse_bytes"),
		float64(*host.SUnreclaimBytes + *host.KernelStackBytes + *host.PageTablesBytes + *host.PercpuBytes + *host.VmallocUsedBytes + *host.UnevictableBytes + *host.ShmemBytes)
}

func BenchmarkSleepMemory(b *testing.B) {
	const count = 32
	r := newRig(b)
	r.restartWith("node-1", "--pprof-addr=:6060")
	// The first pays for what all share.
	r.managed("dozy", "node-1", sleepy).awaitSleep()
	daemon, kernel := r.unreclaimable()
	for n := range count {
		g := r.managed(fmt.Sprint("dozy-", n), "node-1", sleepy, r.withContainer("resources: {requests: {cpu: 1m, memory: 1Mi}}"))
		g.awaitSleep()
		g.wakes(func() { g.wantFirstTry(inTemplate) })
	}
	r.awaitMetric("node-1", "torpor_vms_asleep", count+1)
	daemonNow, kernelNow := r.unreclaimable()
	daemon, kernel = (daemonNow-daemon)/count, (kernelNow-kernel)/count
	r.target(daemon+max(kernel, 0) < mib && r.hypervisors() == 0, "each of %d sleeping VMs holds %.0f KiB in the daemon and %.0f KiB in the kernel, of 1024; %d hypervisors run",
		count, daemon/1024, kernel/1024, r.hypervisors())
}

// BenchmarkSleepThroughput has one guest take turns with and without the annotation, since two differ more than that.
func BenchmarkSleepThroughput(b *testing.B) {
	const size = 96 * mib
	r := newRig(b)
	g := r.create("busy", "node-1", withShell("256Mi"))
	g.shell(fmt.Sprint("truncate -s ", size, " /dev/shm/www/large"), nil)
	data := make([]byte, mib)
	for what, transfer := range map[string]func(){
		"to": func() {
			g.shell("cat >/dev/null", func(w io.Writer) {
				for range size / mib {
					testenv.Value(w.Write(data))(b)
				}
			})
		},
		"from": func() {
			request := testenv.Value(http.NewRequestWithContext(r.ctx, http.MethodGet, "http://"+g.pod.Status.PodIP+"/large", nil))(b)
			response, err := http.DefaultClient.Do(request)
			testenv.Must(b, err)
			defer response.Body.Close()
			testenv.Value(io.CopyN(io.Discard, response.Body, size))(b)
		},
	} {
		speeds := map[string]samples{}
		for n := range 8*rounds + 2 {
			after := []string{"", "5m", "5m", ""}[n%4]
			g.annotate(lab.SleepAnnotation, after)
			g.until("as annotated", func() bool { return lab.Asleep(g.pod) == corev1.ConditionFalse == (after != "") })
			speeds[after] = append(speeds[after], size/mib/timed(transfer))
		}
		ratio := speeds["5m"].median() / speeds[""].median()
		r.target(ratio >= 0.95, "throughput %s a guest that may sleep: %v MiB/s, and otherwise %v MiB/s: %.1f%%, of 95", what, speeds["5m"], speeds[""], 100*ratio)
	}
}

func BenchmarkSleepRace(b *testing.B) {
	const guests, requests = 4, 1000
	r := newRig(b)
	var all []*guest
	for n := range guests {
		all = append(all, r.managed(fmt.Sprint("racer-", n), "node-1", sleepy))
		all[n].awaitSleep()
	}
	var took samples
	var resent uint32
	var failures []error
	rose := r.rise(func() {
		var racing sync.WaitGroup
		var mu sync.Mutex
		for n, g := range all {
			racing.Go(func() {
				times, again, failed := g.race(inTemplate, requests/guests, rand.New(rand.NewPCG(1, uint64(n))))
				mu.Lock()
				defer mu.Unlock()
				took, resent, failures = append(took, times...), resent+again, append(failures, failed...)
			})
		}
		racing.Wait()
	}, sleeps, interruptedSleeps)
	r.target(len(failures) == 0 && rose[0] > requests/10 && rose[1] > requests/100,
		"%d of %d requests succeed, in %v s and with %d segments sent twice; %.0f found the guest saved, and %.0f ended a save",
		len(took)-len(failures), len(took), took, resent, rose[0], rose[1])
	if len(failures) > 0 {
		b.Log(errors.Join(failures...))
	}
}
