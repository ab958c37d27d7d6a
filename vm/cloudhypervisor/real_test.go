package cloudhypervisor

import (
	"context"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/lab/nested"
	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmproc"
	"github.com/torpor/torpor/vm/vmproc/jail"
	"github.com/torpor/torpor/vm/vmtest"
)

func TestConformance(t *testing.T) {
	binary, files := testenv.CloudHypervisor(t), testenv.BootFiles(t)
	open := func(t *testing.T) vm.Driver { return testenv.Value(New(t.Context(), binary))(t) }
	vmtest.Conformance(t, vmtest.Subject{Open: open, Kernel: files.Kernel, Initramfs: files.Initramfs})
}

// Above 3 GiB, a guest's memory has two parts in its file.
func TestALargeGuestIsSavedWhileItWrites(t *testing.T) {
	r := realRig(t)
	r.spec.CPUs, r.spec.MemoryBytes = 2, 3584<<20
	r.runs(`while :; do
		dd if=/dev/urandom of=/dev/shm/want bs=64k count=4 2>/dev/null
		dd if=/dev/shm/want of=/file bs=4k oflag=direct conv=notrunc 2>/dev/null
		dd if=/file bs=4k iflag=direct 2>/dev/null | cmp -s - /dev/shm/want && echo "round $((n += 1))" || echo corrupt
	done`)
	r.boot()
	id := r.run()
	for range 3 {
		r.awaitConsole(fmt.Sprint("round ", strings.Count(r.console(), "round")+2))
		r.cycle()
		if r.run() != id {
			t.Fatal("the guest lost its memory")
		}
	}
	r.awaitConsole(fmt.Sprint("round ", strings.Count(r.console(), "round")+2))
	if strings.Contains(r.console(), "corrupt") {
		t.Error("the disk does not hold what the guest wrote")
	}
}

func TestABusyHypervisorIsNotADeadOne(t *testing.T) {
	r := realRig(t)
	r.boot()
	r.must(syscall.Kill(r.pid(), syscall.SIGSTOP))
	testenv.Eventually(t, func() error {
		if stat := testenv.Value(testenv.Value(procfs.NewProc(r.pid()))(t).Stat())(t); stat.State != "T" {
			return errors.New("it has not stopped yet")
		}
		return nil
	})
	// Abandon more requests than the hypervisor has connections.
	for range 15 {
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		state, err := r.vm.State(ctx)
		cancel()
		if state != vm.Unknown || err == nil {
			t.Fatalf("state %d, %v", state, err)
		}
	}
	r.keep(Adopt(t.Context(), r.spec.Dir))
	r.must(syscall.Kill(r.pid(), syscall.SIGCONT))
	testenv.Eventually(t, func() error { return r.vm.Resume(t.Context()) })
	if state, err := r.vm.State(t.Context()); state != vm.Running {
		t.Fatalf("state %d, %v", state, err)
	}
}

func TestTheHypervisorCanWriteOnlyItsOwnFiles(t *testing.T) {
	r := realRig(t)
	if err := errors.Join(jail.CheckLandlock(), jail.CheckUsers(vmproc.KVMDevice)); err != nil {
		testenv.Without(t, testenv.EmulatedHost, "missing: "+err.Error())
	}
	r.boot()
	for range 2 {
		status := testenv.Value(testenv.Value(procfs.NewProc(r.pid()))(t).NewStatus())(t)
		if !jail.IsUser(status.UIDs[1]) || status.CapEff != 0 {
			t.Errorf("it runs as %d, with the capabilities %x", status.UIDs[1], status.CapEff)
		}
		// Every user may write there.
		err := put(t.Context(), r.vm.api, "vm.snapshot", snapshotConfig{DestinationURL: "file:///dev/shm"})
		testenv.Refused(t, err, "Permission denied")
		r.cycle()
	}
}

// cpuidLeaf1 finds the first feature word in the saved state, which is JSON within JSON.
var cpuidLeaf1 = regexp.MustCompile(`(function\\":1,[^}]*?ecx\\":)\d+`)

func TestAForeignProcessorIsRefused(t *testing.T) {
	r := realRig(t)
	r.boot()
	testenv.Value(r.vm.Save(t.Context(), r.spec.Dir))(t)
	r.must(r.vm.Stop(t.Context()))
	// Make the snapshot claim every feature of CPUID leaf 1, which no host has.
	path := filepath.Join(r.spec.Dir, stateFile)
	state := string(testenv.Value(os.ReadFile(path))(t))
	r.must(os.WriteFile(path, []byte(cpuidLeaf1.ReplaceAllString(state, `${1}4294967295`)), 0o600))
	if _, err := r.driver.Restore(t.Context(), r.spec, vm.Saved{Dir: r.spec.Dir, Platform: r.driver.Platform()}); !errors.Is(err, vm.ErrIncompatible) {
		t.Fatal(err)
	}
}

func TestAGuestFromAHostWithNarrowerAddressesKeepsItsDevices(t *testing.T) {
	r := realRig(t)
	r.plug(nic(1))
	r.spec.NICs = []vm.NIC{nic(1)}
	saved := r.driver.Platform()
	saved.AddressBits--
	if saved.TSCKHz == 0 {
		t.Error("the TSC frequency is not recorded")
	}
	r.must(vmproc.FreshMemory(r.spec))
	r.keep(r.driver.launch(t.Context(), r.spec, "", func(i *instance, in inJail) error {
		config := configure(in.Spec)
		config.CPUs.AddressBits = saved.AddressBits
		return i.boot(t.Context(), in, config)
	}))
	id := r.run()
	testenv.Value(r.vm.Save(t.Context(), r.spec.Dir))(t)
	r.must(r.vm.Stop(t.Context()))

	r.keep(r.driver.Restore(t.Context(), r.spec, vm.Saved{Dir: r.spec.Dir, Platform: saved}))
	if r.run() != id {
		t.Fatal("the guest lost its memory")
	}
	// Ejecting a NIC needs the ACPI devices, so it proves that they are where the guest expects.
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	r.must(r.vm.RemoveNIC(ctx, nic(1).MAC))
}

// The test runs no daemon, and fills the disk with a single call.
func TestAGuestWaitsForAFullDiskAndGetsNoError(t *testing.T) {
	r := realRig(t)
	small := testenv.SmallDisk(t, 32<<20)
	r.spec.Disks[0].Path = filepath.Join(small, "disk")
	r.must(sparse.Create(r.spec.Disks[0].Path, 64<<20, func(*os.File) error { return nil }))
	r.runs(`while :; do
		dd if=/dev/urandom of=/dev/shm/want bs=64k count=1 2>/dev/null
		dd if=/dev/shm/want of=/file$((n += 1)) bs=64k oflag=direct conv=fsync 2>/dev/null &&
			dd if=/file$n bs=64k iflag=direct 2>/dev/null | cmp -s - /dev/shm/want && echo "round $n" || echo corrupt
		sleep 1
	done`)
	r.boot()
	r.run()
	r.awaitConsole("round 1")

	ballast := filepath.Join(small, "ballast")
	testenv.Eventually(t, func() error {
		_, free, err := sparse.Space(small)
		return errors.Join(err, sparse.Reserve(ballast, free))
	})
	testenv.Eventually(t, func() error {
		if strings.Contains(r.console(), "corrupt") {
			t.Fatal("the full disk has reached the guest")
		} else if !r.vm.WaitsForDisk(t.Context()) {
			return errors.New("the guest does not wait")
		}
		return nil
	})
	if state, _ := r.vm.State(t.Context()); state != vm.Paused || !errors.Is(r.vm.Resume(t.Context()), vm.ErrDiskFull) {
		t.Errorf("a guest that waits has the state %d, or is said to resume", state)
	}

	// A pause must stay pending until the write completes, which happens when space is freed.
	brief, cancel := context.WithTimeout(t.Context(), 2*time.Second)
	defer cancel()
	testenv.Refused(t, r.vm.Pause(brief), "no answer")
	r.must(os.Remove(ballast))
	r.cycle()
	r.must(r.vm.Resume(t.Context()))
	r.awaitConsole(fmt.Sprint("round ", strings.Count(r.console(), "round")+2))
	if said := r.console(); strings.Contains(said, "corrupt") || strings.Contains(said, "I/O error") {
		t.Error("the full disk has reached the guest")
	}
}

func TestAGuestInHugePagesHibernates(t *testing.T) {
	r := realRig(t)
	r.spec.HugePages, r.spec.CPUs = true, 2
	free := func() uint64 {
		return *testenv.Value(testenv.Value(procfs.NewDefaultFS())(t).Meminfo())(t).HugePagesFree
	}
	if os.Getenv(nested.Variable) != "" {
		_, err := r.driver.Boot(t.Context(), r.spec)
		testenv.Refused(t, err, "Cannot allocate memory")
		r.must(os.WriteFile("/proc/sys/vm/nr_hugepages", []byte("80"), 0))
	}
	before := free()
	if before < 80 {
		testenv.Without(t, testenv.EmulatedHost, "missing: 80 free huge pages")
	}
	r.boot()
	id := r.run()
	if free() >= before {
		t.Error("the guest uses no huge pages")
	}
	for range 2 {
		r.cycle()
		if r.run() != id {
			t.Fatal("the guest lost its memory")
		}
	}
}

// greeter is firmware in the form that the hypervisor loads, an ELF file with a
// PVH entry point. It writes "cpuid ", the hypervisor interface that its
// processor names and the width of its addresses to the serial port, and halts.
func greeter() []byte {
	var code []byte
	emit := func(instruction ...byte) { code = append(code, instruction...) }
	say := func() { emit(0x66, 0xba, 0xf8, 0x03, 0xee) } // mov dx, 0x3f8; out dx, al
	for _, c := range []byte("cpuid ") {
		emit(0xb0, c) // mov al, c
		say()
	}
	emit(0xb8, 1, 0, 0, 0x40, 0x0f, 0xa2) // mov eax, 0x40000001; cpuid
	for range 4 {
		say()
		emit(0xc1, 0xe8, 8) // shr eax, 8
	}
	emit(0xb8, 8, 0, 0, 0x80, 0x0f, 0xa2) // mov eax, 0x80000008; cpuid
	say()
	emit(0xf4, 0xeb, 0xfd) // hlt, for ever

	const entry, noteAt, noteSize, codeAt = 1 << 20, 64 + 2*56, 20, 64 + 2*56 + 20
	file, _ := binary.Append(nil, binary.LittleEndian, struct {
		elf.Header64
		Code, Note                elf.Prog64
		NameSize, ValueSize, Kind uint32
		Name                      [4]byte
		Entry                     uint32
	}{
		elf.Header64{
			Ident: [16]byte{0x7f, 'E', 'L', 'F', 2, 1, 1}, Type: uint16(elf.ET_EXEC), Machine: uint16(elf.EM_X86_64), Version: 1,
			Entry: entry, Phoff: 64, Ehsize: 64, Phentsize: 56, Phnum: 2,
		},
		elf.Prog64{Type: uint32(elf.PT_LOAD), Off: codeAt, Vaddr: entry, Paddr: entry, Filesz: uint64(len(code)), Memsz: uint64(len(code))},
		elf.Prog64{Type: uint32(elf.PT_NOTE), Off: noteAt, Filesz: noteSize, Align: 4},
		4, 4, 18, [4]byte{'X', 'e', 'n'}, entry,
	})
	return append(file, code...)
}

func TestFirmwareBootsAndSeesTheProcessorThatWindowsExpects(t *testing.T) {
	r := newRig(t, testenv.CloudHypervisor(t))
	r.spec.Firmware, r.spec.Kernel, r.spec.Initramfs = filepath.Join(r.spec.Dir, "firmware"), "", ""
	r.must(os.WriteFile(r.spec.Firmware, greeter(), 0o600))
	r.spec.Windows = true
	r.boot()
	r.must(r.vm.Resume(t.Context()))
	const said = "cpuid Hv#1" + string(rune(vm.WindowsAddressBits))
	r.awaitConsole(said)
	r.cycle()
	r.must(r.vm.Resume(t.Context()))
	if r.console() != said {
		t.Error("a restore truncated the console, or booted again")
	}
}
