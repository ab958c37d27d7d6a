package idle

import (
	"net"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/internal/network/taptest"
	"github.com/torpor/torpor/test/testenv"
)

var record = state.Record{ID: "desk", Machine: state.Machine{Address: netip.MustParseAddr("10.0.0.7")}}

func newTaps() *taptest.Fake {
	return &taptest.Fake{Lookup: func(net.HardwareAddr) (netip.Addr, bool) { return record.Machine.Address, true }}
}

func TestAGuestIsIdleOnlyAfterAWholePeriodOfNothing(t *testing.T) {
	const after = time.Minute
	type world struct {
		Guest
		taps        *taptest.Fake
		cpu, waited time.Duration
	}
	for busyWith, act := range map[string]func(*world){
		"":           func(w *world) { w.cpu, w.waited = w.cpu+500*time.Millisecond, w.waited+3*time.Second },
		"its use":    func(w *world) { w.cpu, w.MilliCPULimit = w.cpu+500*time.Millisecond, 70 },
		"of the CPU": func(w *world) { w.cpu, w.waited = w.cpu+500*time.Millisecond, w.waited+7*time.Second },
		"UDP":        func(w *world) { w.taps.Send(record.ID) },
		"CPU":        func(w *world) { w.cpu += 5 * time.Second },
		"exec":       func(w *world) { w.HadSession = true },
		"ready":      func(w *world) { w.Healthy = false },
		"probe":      func(w *world) { w.ProbePending = true },
		"connection": func(w *world) { w.taps.Connect(record.ID) },
	} {
		synctest.Test(t, func(t *testing.T) {
			began, w := time.Now(), &world{taps: newTaps()}
			w.Guest = Guest{Run: began, Healthy: true, CPU: func() (_, _ time.Duration, _ error) { return w.cpu, w.waited, nil }}
			d := Detector{Taps: w.taps, MilliCPU: 100}
			testenv.Must(t, d.Follow(record, record.Machine.Address))
			defer d.Stop()
			for !d.Status().Idle && time.Since(began) < 3*after {
				act(w)
				if rest := d.Check(record, after, w.Guest); !d.Status().Idle {
					time.Sleep(rest)
				}
			}
			status := d.Status()
			if status.Idle != (busyWith == "") || status.Idle && time.Since(began) != after || !strings.Contains(status.BusyWith, busyWith) {
				t.Errorf("busy with %q: %+v after %s", busyWith, status, time.Since(began))
			}
		})
	}
}

func TestAGuestWakesInTimeToRenewAnotherServersLease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		taps := newTaps()
		d := Detector{Taps: taps}
		taps.ExpireLeasesAt(time.Now().Add(time.Hour))
		first := d.AtSleep(record, state.Sleep{})
		time.Sleep(time.Minute)
		if left := time.Until(first.WakeBy); left <= 0 || left >= time.Hour/2 || !d.AtSleep(record, state.Sleep{}).WakeBy.Equal(first.WakeBy) {
			t.Errorf("it is to wake in %s, and a later sleep on the same lease says %s", left, d.AtSleep(record, state.Sleep{}).WakeBy)
		}
	})
}

func TestAPacketWakesAGuestOnlyWhileItsTapIsHeld(t *testing.T) {
	taps, wakes := newTaps(), 0
	tap := Tap{Taps: taps, Wake: func(string) { wakes++ }}
	testenv.Must(t, tap.Share(record, nil))
	taps.Send(record.ID)
	tap.Release()
	taps.Send(record.ID)
	if wakes != 1 || tap.State() != Released || taps.Listeners() > 0 {
		t.Errorf("%d wakes, state %d, %d listeners", wakes, tap.State(), taps.Listeners())
	}
}
