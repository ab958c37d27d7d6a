package machine_test

import (
	"os"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/metrics"
	"github.com/torpor/torpor/test/testenv"
)

// shutDown stops the daemon, and saves its guests with no more than `torpor save-guests` has.
func (n *node) shutDown() (saved int, err error) {
	n.stop()
	manager := testenv.Value(machine.Open(machine.Config{
		Dir: n.config.Dir, Driver: n.config.Driver, Network: network.Untouched{}, Reserve: n.config.Reserve,
		Metrics: metrics.New(prometheus.NewRegistry(), "", lifecycle.Reasons()), Log: n.config.Log,
	}))(n)
	return manager.SaveAll(n.Context())
}

func TestAShutdownSavesEveryGuestAndEachContinues(t *testing.T) {
	onFakeClock(t, func(n *node) {
		boots := map[string]string{}
		for _, name := range []string{"a", "b", "hibernated"} {
			boots[name] = n.run(name, named(name))
		}
		n.Set(pod("hibernated", lifecycle.Hibernate, named("hibernated")))
		n.await("hibernated", lifecycle.Hibernated, "")

		if saved, err := n.shutDown(); saved != 2 || err != nil || len(n.host.Dirs()) > 0 {
			n.Fatalf("%d are saved, and %q still run: %v", saved, n.host.Dirs(), err)
		}
		if saved, err := n.shutDown(); saved != 0 || err != nil {
			n.Fatalf("a second time, %d are saved: %v", saved, err)
		}
		testenv.Must(n, n.start())
		for name, boot := range boots {
			if n.run(name, named(name)) != boot || n.await(name, lifecycle.Ready, "").Restarts() > 0 {
				n.Errorf("%s has lost its memory", name)
			}
		}
	})
}

func TestAGuestThatCannotBeSavedAtShutdownHoldsUpNoOther(t *testing.T) {
	onFakeClock(t, func(n *node) {
		boot := n.run("good", named("good"))
		n.run("bad", named("bad"))
		bad := n.await("bad", lifecycle.Ready, "")
		testenv.Must(n, os.Remove(n.data(bad, "disk")))

		saved, err := n.shutDown()
		testenv.Refused(n, err, "team/bad")
		if _, running := n.host.Guest(n.macs[bad.ID]); saved != 1 || !running {
			n.Errorf("%d are saved, and the other runs on: %t", saved, running)
		}
		testenv.Must(n, n.start())
		if n.run("good", named("good")) != boot {
			n.Error("the guest has lost its memory")
		}
	})
}
