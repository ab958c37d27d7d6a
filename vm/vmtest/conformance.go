// Package vmtest has the conformance suite for drivers of package vm. It also has a fake driver, for
// tests of faults and scale, that passes the same suite.
package vmtest

import (
	"bytes"
	"context"
	"errors"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/vm"
)

// Subject is a driver under test.
type Subject struct {
	// Open returns the driver as a newly started daemon would get it.
	Open func(*testing.T) vm.Driver
	// Kernel and Initramfs are boot files whose init is torpor-guest.
	Kernel, Initramfs string
}

// Conformance runs the suite. A guest proves that it kept its memory by reporting the same random boot
// id, which its agent holds only in memory.
func Conformance(t *testing.T, subject Subject) {
	for _, c := range []struct {
		name string
		run  func(*rig)
	}{
		{"nothing runs in an empty directory", adoptNothing},
		{"states follow requests, which may be repeated", followStates},
		{"a reopened driver adopts the guest and boots no second one", adopt},
		{"a saved guest continues in another directory", saveAndMove},
		{"saving again, also after running on, gives the later state", saveRepeatedly},
		{"guests share a memory file without changing it, and are saved into their own", copyOnWrite},
		{"a guest that never ran can be saved", saveUnstarted},
		{"a disk grows, and the guest is saved with it", growDisk},
		{"every page that has changed is among the tracked changes", trackChanges},
		{"a guest that reboots ends its process", endOnReboot},
		{"a refused restore leaves no process and harms nothing", refuseRestore},
	} {
		t.Run(c.name, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(context.Background(), 3*time.Minute)
			t.Cleanup(cancel)
			r := &rig{T: t, ctx: ctx, subject: subject, driver: subject.Open(t)}
			r.spec = r.newSpec()
			c.run(r)
		})
	}
}

type rig struct {
	*testing.T
	ctx     context.Context
	subject Subject
	driver  vm.Driver
	spec    vm.Spec
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) newSpec() vm.Spec {
	// The path is too long for a socket address, and has characters that must be escaped in a
	// hypervisor's options.
	dir := filepath.Join(r.TempDir(), `a directory, with "quotes" and file=other, whose name alone is nearly as long as a socket address`)
	r.must(os.Mkdir(dir, 0o700))
	disk := filepath.Join(dir, "disk")
	r.must(sparse.Create(disk, 1<<20, func(*os.File) error { return nil }))
	return vm.Spec{
		Dir: dir, CPUs: 1, MemoryBytes: 160 << 20, MemoryFile: filepath.Join(dir, "memory"),
		Kernel: r.subject.Kernel, Initramfs: r.subject.Initramfs, Cmdline: guest.DisklessCmdline,
		Disks: []vm.Disk{{Path: disk}}, ConsoleLog: filepath.Join(dir, "console"),
	}
}

func (r *rig) keep(instance vm.Instance, err error) vm.Instance {
	r.Helper()
	r.must(err)
	dir := r.spec.Dir
	r.Cleanup(func() {
		instance.Release()
		if left, err := r.driver.Adopt(r.ctx, dir); err == nil {
			r.must(left.Stop(r.ctx))
			left.Release()
		}
	})
	return instance
}

func (r *rig) boot() vm.Instance { return r.keep(r.driver.Boot(r.ctx, r.spec)) }

func (r *rig) restore() vm.Instance {
	r.Helper()
	instance := r.keep(r.driver.Restore(r.ctx, r.spec, vm.Saved{Dir: r.spec.Dir, Platform: r.driver.Platform()}))
	r.wantState(instance, vm.Paused)
	return instance
}

func (r *rig) save(instance vm.Instance) []string {
	r.Helper()
	files, err := instance.Save(r.ctx, r.spec.Dir)
	r.must(err)
	r.wantState(instance, vm.Paused)
	return files
}

func (r *rig) wantState(instance vm.Instance, want vm.State) {
	r.Helper()
	if got, err := instance.State(r.ctx); got != want {
		r.Fatalf("state %d (%v), want %d", got, err, want)
	}
}

func (r *rig) wantAbsent() {
	r.Helper()
	if _, err := r.driver.Adopt(r.ctx, r.spec.Dir); !errors.Is(err, vm.ErrAbsent) {
		r.Fatalf("Adopt: %v, want ErrAbsent", err)
	}
}

// run resumes the guest and returns its boot id.
func (r *rig) run(instance vm.Instance) (id string) {
	r.Helper()
	r.must(instance.Resume(r.ctx))
	ctx, answered := context.WithCancel(r.ctx)
	defer answered()
	new(guest.Link).Follow(ctx, instance.DialAgent, guest.Setup{}, func(status guest.Status) {
		id = status.BootID
		answered()
	})
	if id == "" {
		console, _ := os.ReadFile(r.spec.ConsoleLog)
		r.Fatalf("the agent did not answer; console:\n%s", console)
	}
	return id
}

func (r *rig) wantGuest(instance vm.Instance, want string) {
	r.Helper()
	if got := r.run(instance); got != want {
		r.Fatalf("boot id %s, want %s: the guest lost its memory", got, want)
	}
}

func adoptNothing(r *rig) { r.wantAbsent() }

func followStates(r *rig) {
	instance := r.boot()
	r.wantState(instance, vm.Paused)
	for _, step := range []struct {
		do   func(context.Context) error
		want vm.State
	}{{instance.Pause, vm.Paused}, {instance.Resume, vm.Running}, {instance.Pause, vm.Paused}, {instance.Stop, vm.Unknown}} {
		for range 2 {
			r.must(step.do(r.ctx))
			r.wantState(instance, step.want)
		}
	}
	select {
	case <-instance.Done():
	default:
		r.Error("Done is open after Stop")
	}
	r.wantAbsent()
}

func adopt(r *rig) {
	first := r.boot()
	id := r.run(first)
	first.Release()

	r.driver = r.subject.Open(r.T)
	if _, err := r.driver.Boot(r.ctx, r.spec); err == nil {
		r.Fatal("a second VM booted in the same directory")
	}
	second := r.keep(r.driver.Adopt(r.ctx, r.spec.Dir))
	r.wantState(second, vm.Running)
	r.wantGuest(second, id)

	r.must(r.keep(r.driver.Adopt(r.ctx, r.spec.Dir)).Stop(r.ctx))
	select {
	case <-second.Done():
	case <-r.ctx.Done():
		r.Error("one handle did not see the exit that another caused")
	}
}

func saveAndMove(r *rig) {
	instance := r.boot()
	id := r.run(instance)
	files := r.save(instance)
	r.must(instance.Stop(r.ctx))

	from := r.spec.Dir
	r.spec = r.newSpec()
	for _, name := range append(files, "memory", "disk") {
		r.must(sparse.Copy(r.ctx, filepath.Join(r.spec.Dir, name), filepath.Join(from, name)))
	}
	r.must(os.RemoveAll(from))
	// A restore that is never resumed must leave the saved state valid.
	r.must(r.restore().Stop(r.ctx))
	r.wantGuest(r.restore(), id)
}

func saveRepeatedly(r *rig) {
	instance := r.boot()
	id := r.run(instance)
	r.save(instance)
	r.wantGuest(instance, id)
	r.save(instance)
	r.save(instance)
	r.must(instance.Stop(r.ctx))

	instance = r.restore()
	r.save(instance)
	r.must(instance.Stop(r.ctx))
	r.wantGuest(r.restore(), id)
}

func (r *rig) checksum(path string) uint32 {
	r.Helper()
	f, err := os.Open(path)
	r.must(err)
	defer f.Close()
	sum := crc32.NewIEEE()
	_, err = io.Copy(sum, f)
	r.must(err)
	return sum.Sum32()
}

// branch restores a copy of the saved VM that shares its memory file copy-on-write.
func (r *rig) branch(from vm.Spec, files []string) vm.Instance {
	r.spec = r.newSpec()
	r.spec.CopyOnWrite = true
	for _, name := range append(files, "disk") {
		r.must(sparse.Copy(r.ctx, filepath.Join(r.spec.Dir, name), filepath.Join(from.Dir, name)))
	}
	r.must(os.Link(from.MemoryFile, r.spec.MemoryFile))
	return r.restore()
}

func copyOnWrite(r *rig) {
	instance, parent := r.boot(), r.spec
	id := r.run(instance)
	files := r.save(instance)
	r.must(instance.Stop(r.ctx))
	before := r.checksum(parent.MemoryFile)

	sibling := r.branch(parent, files)
	r.wantGuest(r.branch(parent, files), id)
	instance, child := r.keep(r.driver.Adopt(r.ctx, r.spec.Dir)), r.spec
	r.save(instance)
	r.wantGuest(instance, id)
	files = r.save(instance)
	r.must(instance.Stop(r.ctx))
	if r.checksum(parent.MemoryFile) != before || r.checksum(child.MemoryFile) == before {
		r.Fatal("the shared file has changed, or the saved one has not")
	}
	r.wantGuest(sibling, id)

	grandchild := r.branch(child, files)
	r.wantGuest(grandchild, id)
	r.must(grandchild.Stop(r.ctx))
	r.spec = child
	r.spec.CopyOnWrite = false
	r.wantGuest(r.restore(), id)
}

func growDisk(r *rig) {
	const grown = 3 << 20
	r.spec.Disks[0].Serial = "a-claim"
	instance := r.boot()
	id := r.run(instance)
	r.must(os.Truncate(r.spec.Disks[0].Path, grown))
	for range 2 {
		r.must(instance.(vm.Grower).GrowDisk(r.ctx, 0, grown))
	}
	r.save(instance)
	r.must(instance.Stop(r.ctx))
	r.wantGuest(r.restore(), id)
}

// trackChanges has a balloon, so that the guest also discards memory.
func trackChanges(r *rig) {
	r.spec.Balloon = true
	instance := r.boot()
	id := r.run(instance)
	r.save(instance)
	r.must(instance.Stop(r.ctx))
	before, err := os.ReadFile(r.spec.MemoryFile)
	r.must(err)

	instance = r.restore()
	for range 2 {
		r.wantGuest(instance, id)
		r.must(instance.(vm.Tracker).WriteMemory(r.ctx))
		r.save(instance)
		before = wantTracked(r, before)
		r.must(instance.(vm.Tracker).ForgetChanges())
		if left := instance.(vm.Tracker).Changes().Memory.Extents.Bytes(r.spec.MemoryBytes); left > pageSize {
			r.Errorf("%d bytes still count as changed", left)
		}
	}
	r.must(instance.Stop(r.ctx))
	r.wantGuest(r.restore(), id)
}

const pageSize = 4096

// wantTracked compares the memory file with what it was, and returns what it is.
func wantTracked(r *rig, before []byte) (after []byte) {
	changes := r.keep(r.driver.Adopt(r.ctx, r.spec.Dir)).(vm.Tracker).Changes()
	after, err := os.ReadFile(r.spec.MemoryFile)
	r.must(err)
	if !changes.Memory.Known || !changes.Disk(0).Known || changes.Disk(1).Known {
		r.Fatalf("the wrong files are tracked: %+v", changes)
	}
	tracked := 0
	for at := 0; at < len(after); at += pageSize {
		if changes.Memory.Extents.Has(int64(at)) {
			tracked += pageSize
		} else if end := min(at+pageSize, len(after)); !bytes.Equal(before[at:end], after[at:end]) {
			r.Fatalf("the page at %d has changed unseen", at)
		}
	}
	if int64(tracked) >= r.spec.MemoryBytes {
		r.Error("all of the memory counts as changed")
	}
	return after
}

func saveUnstarted(r *rig) {
	instance := r.boot()
	r.save(instance)
	r.must(instance.Stop(r.ctx))
	r.run(r.restore())
}

func refuseRestore(r *rig) {
	instance := r.boot()
	id := r.run(instance)
	files := r.save(instance)
	r.must(instance.Stop(r.ctx))

	foreign := r.driver.Platform()
	foreign.Hypervisor = "another"
	if _, err := r.driver.Restore(r.ctx, r.spec, vm.Saved{Dir: r.spec.Dir, Platform: foreign}); !errors.Is(err, vm.ErrIncompatible) {
		r.Fatalf("restore from another hypervisor: %v, want ErrIncompatible", err)
	}
	damaged := r.TempDir()
	for _, name := range files {
		r.must(os.WriteFile(filepath.Join(damaged, name), []byte("damaged"), 0o600))
	}
	if _, err := r.driver.Restore(r.ctx, r.spec, vm.Saved{Dir: damaged, Platform: r.driver.Platform()}); err == nil {
		r.Fatal("damaged device state was restored")
	}
	r.wantAbsent()
	r.wantGuest(r.restore(), id)
}

// withoutInit makes the kernel panic, and so reboot.
const withoutInit = " rdinit=/absent"

func endOnReboot(r *rig) {
	r.spec.Cmdline += withoutInit
	instance := r.boot()
	r.must(instance.Resume(r.ctx))
	select {
	case <-instance.Done():
	case <-r.ctx.Done():
		r.Fatal("the process lives on")
	}
	r.wantAbsent()
}
