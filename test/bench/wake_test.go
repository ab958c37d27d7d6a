package bench

import (
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"path/filepath"
	"testing"
	"time"

	"github.com/torpor/torpor/internal/base/sparse"
	protocol "github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/qemu"
)

func BenchmarkWake(b *testing.B) {
	r := rig.New(b)
	const wakes = 2*rounds + 1
	measure := func(memory string, size int, copies int) samples {
		var ours, bare samples
		g, data := createFilled(r, "waker", memory, newCorpus(r), size)
		for n := 1; n < copies; n++ {
			g.Shell(fmt.Sprint("cp -r /ram/files /ram/copy", n), nil)
		}
		token := g.Page()
		hibernateWatching(g)
		restore := bareRestore(r, data)
		for range wakes {
			bare = append(bare, restore())
			ours = append(ours, timeWake(g))
			g.WantPage(token)
			hibernateWatching(g)
		}
		timeWake(g)
		g.Remove()
		reportTarget(r, ours.median() <= 1.5*bare.median(), "wake of %s: %v s, bare hypervisor %v s: %.2f times as long, of 1.5", memory, ours, bare, ours.median()/bare.median())
		return ours
	}
	small := measure("256Mi", 140*rig.MiB, 1)
	large := measure("4Gi", 800*rig.MiB, 4)
	reportTarget(r, large.median() <= 2*small.median(), "wake of 4Gi against 256Mi: %.2f times as long, of 2", large.median()/small.median())
}

// bareRestore copies a snapshot, and returns a function that times one restore of the copy with nothing but the driver. The
// time runs from the start of the hypervisor until the guest answers ARP.
func bareRestore(r *rig.Rig, data string) (restore func() float64) {
	dir, saved := r.ScratchDir(), testenv.Value(snapshot.Open(data))(r)
	for _, file := range saved.Files {
		testenv.Must(r, sparse.Copy(r.Ctx, filepath.Join(dir, file.Name), filepath.Join(data, file.Name)))
	}
	var machine struct {
		Size     struct{ CPUs, MemoryBytes int64 }
		MAC      string
		Address  netip.Addr
		Platform vm.Platform
		Balloon  bool
	}
	testenv.Must(r, json.Unmarshal(saved.Machine, &machine))
	mac := testenv.Value(net.ParseMAC(machine.MAC))(r)
	driver := testenv.Value(qemu.New(r.Ctx, qemu.Program, machine.Platform.Accelerator))(r)
	network := testenv.Value(bridge.Open("bare0", netip.MustParsePrefix("10.202.0.1/24")))(r)
	testenv.Must(r, network.Plug("bare1"))
	spec := vm.Spec{
		Dir: dir, ConsoleLog: filepath.Join(dir, "console"), CPUs: int(machine.Size.CPUs), MemoryBytes: machine.Size.MemoryBytes, Balloon: machine.Balloon,
		MemoryFile: filepath.Join(dir, "memory"), Kernel: filepath.Join(dir, "kernel"), Initramfs: filepath.Join(dir, "initramfs"), Cmdline: protocol.Cmdline,
		Disks: []vm.Disk{{Path: filepath.Join(dir, "disk")}, {Path: filepath.Join(dir, "modules"), ReadOnly: true}}, NICs: []vm.NIC{{Tap: "bare1", MAC: mac}},
	}
	return func() float64 {
		port := testenv.Value(network.Listen("bare1", mac))(r)
		defer port.Close()
		var instance vm.Instance
		took := timed(func() {
			instance = testenv.Value(driver.Restore(r.Ctx, spec, vm.Saved{Dir: dir, Platform: machine.Platform}))(r)
			testenv.Must(r, instance.Resume(r.Ctx))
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
		testenv.Value(instance.Save(r.Ctx, dir))(r)
		testenv.Must(r, instance.Stop(r.Ctx))
		return took
	}
}
