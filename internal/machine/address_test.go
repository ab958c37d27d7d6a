package machine_test

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/test/testenv"
)

// stays checks the state at every step of the fake clock.
func (n *node) stays(uid string, state lifecycle.State, span time.Duration) {
	n.Helper()
	for end := time.Now().Add(span); time.Now().Before(end); time.Sleep(time.Second) {
		synctest.Wait()
		if status, _ := n.Status(uid); status.State != state {
			n.Fatalf("%s before the end: %+v, want %s", time.Until(end), status, state)
		}
	}
}

func TestALeaseThatIsHoursLate(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.mute = true
		n.Set(pod("a", lifecycle.Run))
		n.stays("a", lifecycle.Creating, 44*time.Second)
		n.wantEvents()
		n.wantMetric("torpor_vms_address_overdue", "", 0)
		n.stays("a", lifecycle.Creating, 2*time.Second)
		n.wantEvents("AddressOverdue")
		n.stays("a", lifecycle.Creating, 3*time.Hour)

		n.hibernate("a")
		n.restart()
		n.Set(pod("a", lifecycle.Run))
		n.await("a", lifecycle.Creating, "DHCP lease")
		n.stays("a", lifecycle.Creating, 3*time.Hour)
		n.wantMetric("torpor_vms_address_overdue", "", 1)

		n.change(func() { n.mute = false })
		time.Sleep(3 * time.Second) // The longest pause between checks.
		synctest.Wait()
		if status, _ := n.Status("a"); status.State != lifecycle.Ready || status.Message != "" || !status.Address.IsValid() || status.Restarts() != 0 {
			n.Errorf("after the lease: %+v", status)
		}
		n.wantEvents("AddressOverdue", "Saved", "Woken", "AddressConfirmed")
		n.wantMetric("torpor_vms_address_overdue", "", 0)
		n.wantMetric("torpor_address_wait_duration_seconds", "", 1)
	})
}

func TestADeadlineIsOnlyAReport(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.mute = true
		exempt := func(in *spec.Intent) { in.Spec.Name, in.Spec.NoDeadline = "toolbox", true }
		n.Set(pod("main", lifecycle.Run))
		n.Set(pod("toolbox", lifecycle.Run, exempt))
		n.stays("main", lifecycle.Creating, 2*time.Minute)
		n.stays("main", lifecycle.Failed, time.Hour)
		n.stays("toolbox", lifecycle.Creating, time.Second)
		n.wantMetric("torpor_failures_total", "AddressDeadlineExceeded", 1)

		n.hibernate("main")
		n.Set(pod("main", lifecycle.Run))
		n.await("main", lifecycle.Failed, "deadline")
		n.change(func() { n.mute = false })
		n.await("main", lifecycle.Ready, "")
		n.wantMetric("torpor_vms", "failed", 0)
	}, func(c *machine.Config) { c.AddressDeadline = 2 * time.Minute })
}

func TestAGuestThatStopsAnsweringLosesReadyAndRegainsIt(t *testing.T) {
	onFakeClock(t, func(n *node) {
		id := n.run("a")
		n.change(func() { n.mute = true })
		n.stays("a", lifecycle.Ready, 15*time.Second)
		if n.await("a", lifecycle.Creating, "confirm its address").Address.IsValid() {
			n.Error("an address is shown that no one answers for")
		}
		n.change(func() { n.mute = false })
		n.resume("a", id)
	})
}

func TestAFullSubnetIsAWait(t *testing.T) {
	onFakeClock(t, func(n *node) {
		named := func(name string) func(*spec.Intent) { return func(in *spec.Intent) { in.Spec.Name = name } }
		for i := range 5 {
			n.run(fmt.Sprint(i), named(fmt.Sprint("vm", i)))
		}
		n.Set(pod("sixth", lifecycle.Run))
		n.await("sixth", lifecycle.Creating, "no free address")
		n.stays("sixth", lifecycle.Creating, 10*time.Minute)
		n.leave("0", lifecycle.Delete)
		n.run("sixth")
	})
}

func TestAGuestThatConfirmedWhileTheDaemonWasDownIsNotLate(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.mute = true
		n.Set(pod("a", lifecycle.Run))
		status := n.await("a", lifecycle.Creating, "DHCP lease")
		n.stop()
		n.mute = false
		testenv.Must(n, n.Release(status.ID)) // The lease table was lost, too.
		time.Sleep(time.Hour)
		n.restart()
		n.run("a")
		synctest.Wait()
		n.wantEvents("AddressConfirmed")
	}, func(c *machine.Config) { c.AddressDeadline = time.Minute })
}
