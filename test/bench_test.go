package test

import (
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/torpor/torpor/internal/base/sparse"
	protocol "github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/qemu"
)

const (
	rounds = 5
	// idling is as long as in the measurements that the targets come from.
	idling  = 20 * time.Second
	maxHeap = 128
)

// filled starts a guest, and fills so much of its memory with files.
func (r *rig) filled(name, memory string, files *corpus, size int) (g *guest, data string) {
	g = r.create(name, "node-1", withShell(memory))
	g.fill("files", files, size)
	return g, filepath.Join(g.files(), "data")
}

// forget makes the running guest's next push a first one.
func forget(t testing.TB, data string) { testenv.Must(t, os.RemoveAll(filepath.Join(data, ".pieces"))) }

func BenchmarkSnapshot(b *testing.B) {
	r := newRig(b)
	files := r.corpus()
	g, data := r.filled("bench", "2Gi", files, 1150*mib)
	token := g.page()

	var push, basePush, pull, basePull samples
	var base *baseline
	for n := range rounds {
		forget(b, data)
		syscall.Sync()
		ours := r.rise(g.quietly, pushSeconds, logicalBytes, changedBytes, pushedBytes)
		base = r.baseline(fmt.Sprint("baseline-", n))
		before := r.registryBytes()
		push, basePush = append(push, ours[0]), append(basePush, timed(func() { base.push(data) }))
		if n == 0 {
			fmt.Printf("The snapshot has %.0f MiB of pages, of which %.0f MiB differ from each other, in %.0f MiB of blobs; the baseline's take %.0f MiB.\n",
				ours[1]/mib, ours[2]/mib, ours[3]/mib, (r.registryBytes()-before)/mib)
		}

		testenv.Must(b, os.RemoveAll(data))
		pulled := r.scratch()
		basePull = append(basePull, timed(func() { base.pull(pulled) }))
		testenv.Must(b, os.RemoveAll(pulled))
		pull = append(pull, r.rise(func() { g.timeWake() }, pullSeconds)...)
	}
	r.target(push.median() <= basePush.median(), "first push: %v s, baseline %v s", push, basePush)
	r.target(pull.median() <= basePull.median(), "cold pull: %v s, baseline %v s", pull, basePull)

	var changed changes
	g.quietly()
	changed.since(r, data)
	base.push(data)
	again := func(what string, faster float64, work func()) {
		var took, saving, baseTook, raw, sent, allowed, share samples
		for range rounds {
			g.timeWake()
			work()
			before := r.registryBytes()
			ours := r.rise(g.quietly, hibernateSeconds, saveSeconds)
			bytes := r.registryBytes() - before
			took, saving, baseTook = append(took, ours[0]), append(saving, ours[1]), append(baseTook, timed(func() { base.push(data) }))
			pages, compressed := changed.since(r, data)
			raw, sent, allowed = append(raw, pages/mib), append(sent, bytes/mib), append(allowed, 1.5*compressed/mib+1)
			share = append(share, bytes/(1.5*compressed+mib))
		}
		r.target(took.median()*faster <= baseTook.median(), "hibernate %s: %v s with %v s to save, baseline %v s: %.1f times faster, of %.0f",
			what, took, saving, baseTook, baseTook.median()/took.median(), faster)
		r.target(share.median() <= 1, "sent %s: %v MiB for %v MiB of changed pages, of %v MiB allowed; at worst %.0f%% of it", what, sent, raw, allowed, 100*slices.Max(share))
	}
	again("after idling", 6, func() { time.Sleep(idling) })
	again("after work", 4, func() { g.fill("work", files, 100*mib) })

	g.timeWake()
	forget(b, data)
	pushHeap, pushAnonymous := r.peaks(g.hibernate)
	testenv.Must(b, os.RemoveAll(data))
	pullHeap, pullAnonymous := r.peaks(func() { g.timeWake() })
	r.target(max(pushHeap, pullHeap) <= maxHeap, "extra heap: %.0f MiB to push and %.0f MiB to pull, of %d; anonymous memory: %.0f and %.0f MiB",
		pushHeap, pullHeap, maxHeap, pushAnonymous, pullAnonymous)
	g.wantPage(token)
}

// cost is what cycles of a first push, another hibernation and a cold pull took.
type cost struct {
	first, again, pull, heap, anonymous samples
	gibibytes                           float64
}

// cycle writes the data into a guest's disk from outside, where its file system
// keeps nothing, because an emulated guest would take an hour over it.
func (r *rig) cycle(size int64, times int) (c cost) {
	g := r.create("large", "node-1", annotated("cocoonset.cocoonstack.io/storage", "64Gi"))
	token, data := g.page(), filepath.Join(g.files(), "data")
	r.corpus().scribble(filepath.Join(data, "disk"), 40*gib, size)
	transfer := func(took *samples, series string, do func()) {
		syscall.Sync()
		heap, anonymous := r.peaks(func() {
			rose := r.rise(do, series, logicalBytes)
			*took, c.gibibytes = append(*took, rose[0]), max(c.gibibytes, rose[1]/gib)
		})
		c.heap, c.anonymous = append(c.heap, heap), append(c.anonymous, anonymous)
	}
	for range times {
		forget(r, data)
		transfer(&c.first, pushSeconds, g.quietly)
		g.timeWake()
		transfer(&c.again, hibernateSeconds, g.quietly)
		r.collectGarbage()
		testenv.Must(r, os.RemoveAll(data))
		transfer(&c.pull, pullSeconds, func() { g.timeWake() })
	}
	g.wantPage(token)
	g.remove()
	r.collectGarbage()
	return c
}

// Both sizes must fit the host's page cache, or it is memory that is compared with a disk.
func BenchmarkTenTimesTheData(b *testing.B) {
	r := newRig(b)
	small, large := r.cycle(400*mib, rounds), r.cycle(5*gib, rounds)
	grown := large.gibibytes / small.gibibytes
	compare := func(what string, small, large samples) {
		slower := large.median() / small.median()
		r.target(slower <= grown, "%s: %v s and %v s: %.1f times as long for %.1f times the data", what, small, large, slower, grown)
	}
	fmt.Printf("The snapshots have %.2f and %.2f GiB of pages.\n", small.gibibytes, large.gibibytes)
	compare("first push", small.first, large.first)
	compare("hibernate again", small.again, large.again)
	compare("cold pull", small.pull, large.pull)
}

func BenchmarkHeapAt16GiB(b *testing.B) {
	r := newRig(b)
	c := r.cycle(16*gib, 2)
	fmt.Printf("%.1f GiB: first push %v s, hibernate again %v s, cold pull %v s.\n", c.gibibytes, c.first, c.again, c.pull)
	r.target(slices.Max(c.heap) <= maxHeap, "extra heap: at most %.0f MiB in %d transfers, of %d; anonymous memory: %.0f MiB",
		slices.Max(c.heap), len(c.heap), maxHeap, slices.Max(c.anonymous))
}

func BenchmarkWake(b *testing.B) {
	r := newRig(b)
	const wakes = 2*rounds + 1
	measure := func(memory string, size int, copies int) samples {
		var ours, bare samples
		g, data := r.filled("waker", memory, r.corpus(), size)
		for n := 1; n < copies; n++ {
			g.shell(fmt.Sprint("cp -r /ram/files /ram/copy", n), nil)
		}
		token := g.page()
		g.quietly()
		restore := r.bare(data)
		for range wakes {
			bare = append(bare, restore())
			ours = append(ours, g.timeWake())
			g.wantPage(token)
			g.quietly()
		}
		g.timeWake()
		g.remove()
		r.target(ours.median() <= 2.5*bare.median(), "wake of %s: %v s, bare hypervisor %v s: %.2f times as long, of 2.5", memory, ours, bare, ours.median()/bare.median())
		return ours
	}
	small := measure("256Mi", 140*mib, 1)
	large := measure("4Gi", 800*mib, 4)
	r.target(large.median() <= 2*small.median(), "wake of 4Gi against 256Mi: %.2f times as long, of 2", large.median()/small.median())
}

// bare copies a snapshot, and returns what times one restore of the copy with nothing
// but the driver: from starting the hypervisor until the guest answers ARP.
func (r *rig) bare(data string) (restore func() float64) {
	dir, saved := r.scratch(), testenv.Value(snapshot.Open(data))(r)
	for _, file := range saved.Files {
		testenv.Must(r, sparse.Copy(r.ctx, filepath.Join(dir, file.Name), filepath.Join(data, file.Name)))
	}
	var machine struct {
		Size     struct{ CPUs, MemoryBytes int64 }
		MAC      string
		Address  netip.Addr
		Platform vm.Platform
	}
	testenv.Must(r, json.Unmarshal(saved.Machine, &machine))
	mac := testenv.Value(net.ParseMAC(machine.MAC))(r)
	driver := testenv.Value(qemu.New(r.ctx, qemu.Program, machine.Platform.Accelerator))(r)
	network := testenv.Value(bridge.Open("bare0", netip.MustParsePrefix("10.202.0.1/24")))(r)
	testenv.Must(r, network.Plug("bare1"))
	spec := vm.Spec{
		Dir: dir, ConsoleLog: filepath.Join(dir, "console"), CPUs: int(machine.Size.CPUs), MemoryBytes: machine.Size.MemoryBytes,
		MemoryFile: filepath.Join(dir, "memory"), Kernel: filepath.Join(dir, "kernel"), Initramfs: filepath.Join(dir, "initramfs"), Cmdline: protocol.Cmdline,
		Disks: []vm.Disk{{Path: filepath.Join(dir, "disk")}}, NICs: []vm.NIC{{Tap: "bare1", MAC: mac}},
	}
	return func() float64 {
		port := testenv.Value(network.Listen("bare1", mac))(r)
		defer port.Close()
		var instance vm.Instance
		took := timed(func() {
			instance = testenv.Value(driver.Restore(r.ctx, spec, vm.Saved{Dir: dir, Platform: machine.Platform}))(r)
			testenv.Must(r, instance.Resume(r.ctx))
			for began := time.Now(); time.Since(began) < testenv.Patience; {
				testenv.Must(r, port.Ask(machine.Address))
				select {
				case <-port.Answers():
					return
				case <-time.After(5 * time.Millisecond):
				}
			}
			r.Fatal("the guest does not answer")
		})
		defer instance.Release()
		testenv.Value(instance.Save(r.ctx, dir))(r)
		testenv.Must(r, instance.Stop(r.ctx))
		return took
	}
}
