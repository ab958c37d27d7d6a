package machine_test

import (
	"os"
	"testing"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/testenv"
)

func TestUnclaimedStateIsKeptForItsTimeAcrossRestarts(t *testing.T) {
	onFakeClock(t, func(n *node) {
		memory := n.run("a")
		n.leave("a", lifecycle.Keep)
		time.Sleep(23 * time.Hour)
		n.resume("b", memory)

		// A successor starts the time anew, and a restart does not.
		n.leave("b", lifecycle.Keep)
		time.Sleep(23 * time.Hour)
		n.restart()
		n.Sweep(nil)
		time.Sleep(30 * time.Minute)
		n.wantMetric("torpor_vms", "unclaimed", 1)
		if time.Sleep(time.Hour); len(testenv.Value(os.ReadDir(n.config.Dir))(n)) != 0 {
			n.Error("it is kept after its time")
		}
		n.awaitEmpty()
	}, func(c *machine.Config) { c.KeepUnclaimed, c.ReviewEvery = 24*time.Hour, time.Minute })
}
