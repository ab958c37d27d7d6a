package accel_test

import (
	"errors"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/torpor/torpor/internal/hypervisor/accel"
	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm/vmtest"
)

func TestKVMIsUsedOnlyWhenAGuestAnswers(t *testing.T) {
	for says, fails := range map[string]string{"ran under KVM": "", "failed under KVM: no": "Boot", "did not answer under KVM": "DialAgent"} {
		synctest.Test(t, func(t *testing.T) {
			kvm, emulated := vmtest.NewFake(), vmtest.NewFake()
			kvm.Fail(fails, errors.New("no"))
			emulated.Fail("DialAgent", errors.New("still booting"))
			defer time.AfterFunc(5*time.Second, func() { emulated.Fail("DialAgent", nil) }).Stop()
			probe := accel.Probe{KVM: kvm, Emulated: emulated, Dir: t.TempDir(), Log: slog.New(slog.DiscardHandler)}

			verdict := testenv.Value(probe.Run(t.Context()))(t)
			if verdict.KVM != (fails == "") || !strings.Contains(verdict.Reason, says) || len(kvm.Dirs())+len(emulated.Dirs()) != 0 {
				t.Errorf("%+v, leaving %v and %v", verdict, kvm.Dirs(), emulated.Dirs())
			}
			// Every verdict is cached, except a failure to start.
			kvm.Fail(fails, nil)
			if fails == "" {
				kvm.Fail("Boot", errors.New("a hiccup"))
				probe.Files.Kernel = "upgraded"
			}
			if again := testenv.Value(probe.Run(t.Context()))(t); again.KVM != (fails != "DialAgent") {
				t.Errorf("after %+v, a restart finds %+v", verdict, again)
			}
		})
	}
}

func TestAHostThatRunsNoGuestIsAnError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hung := vmtest.NewFake()
		hung.Fail("DialAgent", errors.New("no"))
		_, err := accel.Probe{KVM: hung, Emulated: hung, Dir: t.TempDir(), Log: slog.New(slog.DiscardHandler)}.Run(t.Context())
		testenv.Refused(t, err, "no test guest runs here")
	})
}
