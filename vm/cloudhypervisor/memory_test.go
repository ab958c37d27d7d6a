package cloudhypervisor

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/host/cgroup"
	"github.com/torpor/torpor/test/testenv"
)

// The guest fills 40% of its memory and idles.
const workload = `dd if=/dev/zero of=/dev/shm/fill bs=1M count=%d 2>/dev/null; echo filled; sleep 99999`

// arrangement is one place for a guest's RAM.
type arrangement struct {
	name string
	// With either inTmpfs or anonymous, the RAM is not on the disk while the guest runs.
	inTmpfs, anonymous bool
	modes              []string
}

// BenchmarkMemory compares the arrangements that stock Cloud Hypervisor offers.
func BenchmarkMemory(b *testing.B) {
	for _, mebibytes := range []int64{256, 1024} {
		for _, a := range []arrangement{
			{name: "disk-file", modes: []string{"Copy"}},
			{name: "tmpfs-file", inTmpfs: true, modes: []string{"Copy"}},
			{name: "memfd", anonymous: true, modes: []string{"Copy", "OnDemand"}},
		} {
			b.Run(fmt.Sprintf("%dMiB/%s", mebibytes, a.name), func(b *testing.B) {
				m := startMeasured(b, a, mebibytes)
				for _, mode := range a.modes {
					b.Run(mode, func(b *testing.B) { m.cycles(b, mode) })
				}
			})
		}
	}
}

type measured struct {
	*rig
	arrangement
	// onDisk is where the memory of a hibernated guest is.
	onDisk string
}

func (m *measured) config(in inJail) vmConfig {
	c := configure(in.Spec)
	if m.anonymous {
		c.Memory = memoryConfig{Size: m.spec.MemoryBytes, Shared: true, THP: true}
	}
	return c
}

func startMeasured(b *testing.B, a arrangement, mebibytes int64) *measured {
	r := realRig(b)
	m := &measured{r, a, r.spec.MemoryFile}
	r.spec.MemoryBytes, r.driver.privateRAM = mebibytes<<20, false
	r.runs(fmt.Sprintf(workload, mebibytes*4/10))
	if a.anonymous {
		r.driver.devices = append(r.driver.devices, "/dev/userfaultfd")
	}
	if a.inTmpfs {
		dir := testenv.Value(os.MkdirTemp("/dev/shm", "torpor-"))(b) //nolint:usetesting // It must be a tmpfs.
		b.Cleanup(func() { _ = os.RemoveAll(dir) })
		r.spec.MemoryFile = filepath.Join(dir, "memory")
	}

	r.must(sparse.Reserve(r.spec.MemoryFile, r.spec.MemoryBytes))
	r.keep(r.driver.launch(b.Context(), r.spec, "", func(i *instance, in inJail) error { return i.boot(b.Context(), in, m.config(in)) }))
	r.run()
	r.awaitConsole("filled")
	return m
}

func (m *measured) process() procfs.Proc { return testenv.Value(procfs.NewProc(m.pid()))(m) }

func (m *measured) restore(mode string) {
	if m.inTmpfs {
		m.must(sparse.Copy(m.Context(), m.spec.MemoryFile, m.onDisk))
	}
	m.keep(m.driver.launch(m.Context(), m.spec, m.spec.Dir, func(i *instance, in inJail) error { return i.restore(m.Context(), in, m.config(in), mode) }))
	m.run()
}

// save returns how long the hypervisor took, and how long until all was on the disk.
func (m *measured) save() (pause, safe time.Duration) {
	var began time.Time
	// A restore on demand refuses snapshots until it has copied everything.
	testenv.Eventually(m, func() error {
		began = time.Now()
		_, err := m.vm.Save(m.Context(), m.spec.Dir)
		return err
	})
	if m.inTmpfs {
		m.must(sparse.Copy(m.Context(), m.onDisk, m.spec.MemoryFile))
	}
	pause = time.Since(began)
	m.must(durable.Sync(m.onDisk))
	safe = time.Since(began)
	m.must(m.vm.Stop(m.Context()))
	return pause, safe
}

// cycles wakes the guest from a cold page cache.
func (m *measured) cycles(b *testing.B, mode string) {
	totals := map[string]float64{}
	// The first save also writes the pages that the boot dirtied.
	m.save()
	m.restore(mode)
	for b.Loop() {
		pause, safe := m.save()
		f := testenv.Value(os.Open(m.onDisk))(b)
		m.must(errors.Join(unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED), f.Close()))

		own := func() uint64 { return testenv.Value(testenv.Value(procfs.Self())(b).IO())(b).ReadBytes }
		began, before := time.Now(), own()
		m.restore(mode)
		totals["wake-ms"] += float64(time.Since(began).Milliseconds())
		totals["wake-read-MiB"] += float64(testenv.Value(m.process().IO())(b).ReadBytes+own()-before) / (1 << 20)
		totals["pause-ms"] += float64(pause.Milliseconds())
		totals["safe-ms"] += float64(safe.Milliseconds())
	}
	for unit, total := range totals {
		b.ReportMetric(total/float64(b.N), unit)
	}
	b.ReportMetric(0, "ns/op")

	// A fork maps a file privately. Without a file it has its own copy.
	m.save()
	disk := m.spec.Disks[0].Path
	m.must(sparse.Copy(b.Context(), disk+".parent", disk))
	m.spec.CopyOnWrite = !m.anonymous
	m.restore(mode)
	m.spec.CopyOnWrite = false
	time.Sleep(15 * time.Second)
	status := testenv.Value(m.process().NewStatus())(b)
	private := status.RssAnon
	if m.anonymous {
		private += status.RssShmem
	}
	b.ReportMetric(float64(private)/(1<<20), "fork-private-MiB")
	m.must(errors.Join(m.vm.Stop(b.Context()), os.Rename(disk+".parent", disk)))
	m.restore("Copy")
}

// The guest rewrites a buffer as fast as it can, four times in each round.
const rewriting = `while :; do dd if=/dev/zero of=/dev/null bs=%dM count=4 2>/dev/null; echo round; done`

// BenchmarkRewriting measures a guest that rewrites half of its RAM, in the cgroup that a node gives it, against the same on anonymous memory.
func BenchmarkRewriting(b *testing.B) {
	const mebibytes, rounds, least = 512, 4, 0.8
	tree, err := cgroup.Open("/sys/fs/cgroup/torpor-bench")
	if err != nil {
		testenv.Without(b, testenv.EmulatedHost, fmt.Sprint("missing: ", err))
	}
	speeds := map[string]float64{}
	for _, name := range []string{"anonymous", "booted", "woken", "shared-file"} {
		b.Run(name, func(b *testing.B) {
			r := realRig(b)
			r.spec.MemoryBytes, r.driver.privateRAM = mebibytes<<20, name == "booted" || name == "woken"
			r.spec.Cgroup = testenv.Value(tree.Ensure(name, cgroup.Limits{MemoryBytes: (mebibytes + mebibytes/64 + 128) << 20}))(b)
			r.runs(fmt.Sprintf(rewriting, mebibytes/2))
			r.must(sparse.Reserve(r.spec.MemoryFile, r.spec.MemoryBytes))
			r.keep(r.driver.launch(b.Context(), r.spec, "", func(i *instance, in inJail) error {
				c := configure(in.Spec)
				if name == "anonymous" {
					c.Memory = memoryConfig{Size: r.spec.MemoryBytes}
				}
				return i.boot(b.Context(), in, c)
			}))
			r.run()
			r.awaitRounds(1)
			if name == "woken" {
				r.cycle()
				r.run()
			}
			r.awaitRounds(2)
			began := time.Now()
			r.awaitRounds(rounds)
			speeds[name] = rounds * 4 * mebibytes / 2 / time.Since(began).Seconds()
			b.ReportMetric(speeds[name], "MiB/s")
			b.ReportMetric(speeds[name]/speeds["anonymous"], "of-anonymous")
			b.ReportMetric(0, "ns/op")
		})
	}
	for _, name := range []string{"booted", "woken"} {
		if share := speeds[name] / speeds["anonymous"]; share < least {
			b.Errorf("a guest that has %s runs at %.0f%% of its speed on anonymous memory, of %.0f%%", name, 100*share, 100*least)
		}
	}
}

func (r *rig) awaitRounds(more int) {
	first := strings.Count(r.console(), "round")
	for done := first; done < first+more; done++ {
		testenv.Eventually(r, func() error {
			if strings.Count(r.console(), "round") <= done {
				return errors.New("the guest ends no round")
			}
			return nil
		})
	}
}
