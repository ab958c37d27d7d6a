package bootfiles_test

import (
	"archive/zip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/torpor/torpor/internal/guest/bootfiles"
	"github.com/torpor/torpor/internal/guest/modules"
	"github.com/torpor/torpor/test/testenv"
)

func TestMain(m *testing.M) { os.Exit(testenv.Main(m.Run)) }

func TestBuildNamesTheWrongInput(t *testing.T) {
	tools := testenv.Tools(t)
	kernel := testenv.Value(tools.Kernel())(t)
	for says, from := range map[string]bootfiles.Sources{
		"not an x86 bzImage":    {Kernel: tools.Busybox(), Init: tools.Busybox()},
		"modules.builtin":       {Kernel: kernel, Modules: t.TempDir(), Init: tools.Busybox()},
		"linked dynamically":    {Kernel: kernel, Init: "/bin/sh"},
		"not an x86-64 program": {Kernel: kernel, Init: kernel},
	} {
		_, err := bootfiles.Build(from, t.TempDir())
		testenv.Refused(t, err, says)
	}
}

func TestTheModuleDiskFindsAModuleByItsAliasAfterWhatItNeeds(t *testing.T) {
	tools := testenv.Tools(t)
	files := testenv.Value(bootfiles.Build(bootfiles.Sources{Kernel: testenv.Value(tools.Kernel())(t), Init: tools.Busybox(), WithModuleDisk: true}, t.TempDir()))(t)
	disk := testenv.Value(zip.OpenReader(files.Modules))(t)
	defer disk.Close()
	for request, want := range map[string]string{"rtnl-link-bridge": "llc stp bridge", "fs-overlay": "overlay", "block-major-7-3": "loop", "nf-defrag-ipv4": "nf_defrag_ipv4"} {
		var names []string
		for _, module := range testenv.Value(modules.Resolve(&disk.Reader, request))(t) {
			names = append(names, module.Name)
		}
		if got := strings.Join(names, " "); got != want {
			t.Errorf("%s loads %q, want %q", request, got, want)
		}
	}
	_, err := modules.Resolve(&disk.Reader, "e1000")
	testenv.Refused(t, err, "has no module e1000")
	if size := testenv.Value(os.Stat(files.Modules))(t).Size(); size%512 != 0 {
		t.Errorf("a disk cannot have %d bytes", size)
	}
}

func TestOnlyTheCurrentPairIsKept(t *testing.T) {
	tools, dir := testenv.Tools(t), t.TempDir()
	from := bootfiles.Sources{Kernel: testenv.Value(tools.Kernel())(t), Init: tools.Busybox()}
	first := testenv.Value(bootfiles.Build(from, dir))(t)
	testenv.Must(t, os.WriteFile(filepath.Join(dir, "kernel-outdated"), nil, 0o600))
	again := testenv.Value(bootfiles.Build(from, dir))(t)
	if left := testenv.Value(os.ReadDir(dir))(t); again != first || len(left) != 2 {
		t.Errorf("%v, then %v, leaving %v", first, again, left)
	}
}
