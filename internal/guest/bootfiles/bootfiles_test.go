package bootfiles_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/torpor/torpor/internal/guest/bootfiles"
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
