package hypervisor

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"testing"

	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmtest"
)

const cloud = "cloud-hypervisor"

func TestMain(m *testing.M) { os.Exit(testenv.Main(m.Run)) }

func TestAPodGetsWhatItAsksForOrAReason(t *testing.T) {
	both := Set{Default: cloud, StandIn: true, Drivers: map[string]vm.Driver{cloud: vmtest.NewFake(), "qemu": vmtest.NewFake()}}
	noKVM := Set{Default: "qemu", Drivers: map[string]vm.Driver{cloud: cannotRun(cloud, errors.New("no KVM")), "qemu": vmtest.NewFake()}}
	standIn := noKVM
	standIn.StandIn = true
	for _, c := range []struct {
		set         Set
		asked, want string
	}{
		{both, "", "[cloud-hypervisor qemu] <nil>"},
		{both, "qemu", "[qemu] <nil>"},
		{both, cloud, "[cloud-hypervisor] <nil>"},
		{both, "firecracker", "no driver for firecracker"},
		{both, "QEMU", `"QEMU" is neither`},
		{noKVM, "", "[qemu cloud-hypervisor] <nil>"},
		{noKVM, cloud, "no KVM; run the pod on another node, or start this one with --qemu-stands-in"},
		{standIn, cloud, "[qemu] <nil>"},
		{standIn, "firecracker", "no driver for firecracker"},
	} {
		if got := fmt.Sprint(c.set.For(c.asked)); !strings.Contains(got, c.want) {
			t.Errorf("%q: %s, want %s", c.asked, got, c.want)
		}
	}
	testenv.Refused(t, standIn.Driver(cloud).CanRestore(vm.Platform{Hypervisor: cloud}), vm.ErrIncompatible.Error(), "no KVM")
	if _, err := standIn.Driver(cloud).Adopt(t.Context(), t.TempDir()); !errors.Is(err, vm.ErrAbsent) {
		t.Errorf("an unusable back end cannot look for its VMs: %v", err)
	}
}

func TestDetectStopsOnlyForWhatWasAskedFor(t *testing.T) {
	testenv.Tools(t)
	for says, o := range map[string]Options{
		"default qemu":       {Default: Auto},
		"default qemu, and":  {Default: cloud, StandIn: true},
		"--backend":          {Default: cloud},
		"--cloud-hypervisor": {Default: Auto, CloudHypervisor: "/bin/true"},
		"--qemu":             {Default: Auto, QEMU: "absent"},
		"node: it is turned": {Default: Auto, QEMU: Off},
	} {
		o.Accelerator = "tcg"
		set, err := Detect(t.Context(), o, Host{Log: slog.New(slog.DiscardHandler)})
		if got := fmt.Sprintf("default %s, and %v", set.Default, err); !strings.Contains(got, says) {
			t.Errorf("%+v: %s", o, got)
		}
	}
}
