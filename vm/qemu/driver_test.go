package qemu_test

import (
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/qemu"
	"github.com/torpor/torpor/vm/vmtest"
)

func TestMain(m *testing.M) { os.Exit(testenv.Main(m.Run, "torpor-guest")) }

func open(t *testing.T) vm.Driver {
	testenv.Tools(t)
	driver, err := qemu.New(t.Context(), qemu.Program, qemu.TCG)
	testenv.Must(t, err)
	return driver
}

func TestConformance(t *testing.T) {
	files := testenv.BootFiles(t)
	open := open
	if os.Getenv(testenv.KVMVariable) != "" {
		open = func(t *testing.T) vm.Driver {
			return testenv.Value(qemu.New(t.Context(), qemu.Program, qemu.KVM))(t)
		}
	}
	vmtest.Conformance(t, vmtest.Subject{Open: open, Kernel: files.Kernel, Initramfs: files.Initramfs})
}

func TestRefusalNamesTheDifference(t *testing.T) {
	driver := open(t)
	for difference, change := range map[string]func(*vm.Platform){
		"hypervisor":   func(p *vm.Platform) { p.Hypervisor = "cloud-hypervisor" },
		"accelerator":  func(p *vm.Platform) { p.Accelerator = qemu.KVM },
		"processor":    func(p *vm.Platform) { p.CPU = "host-AuthenticAMD-25-1" },
		"features":     func(p *vm.Platform) { p.Features = "avx512f" },
		"machine type": func(p *vm.Platform) { p.Machine += ",dumpdtb=/tmp/x" },
	} {
		saved := driver.Platform()
		change(&saved)
		if err := driver.CanRestore(saved); !errors.Is(err, vm.ErrIncompatible) || !strings.Contains(err.Error(), difference) {
			t.Errorf("another %s: %v", difference, err)
		}
	}
	older := driver.Platform()
	older.Version, older.Machine = "6.0.0", "pc-q35-6.0"
	if err := driver.CanRestore(older); err != nil {
		t.Errorf("a snapshot from an older QEMU is refused: %v", err)
	}
}
