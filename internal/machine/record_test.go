package machine_test

import (
	"errors"
	"os"
	"testing"
	"testing/synctest"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/test/testenv"
)

func TestVersion2RecordsOfContainerGuestsOpen(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.resume("uid-of-desk", "BOOT")
		if status, _ := n.Status("uid-of-desk"); status.Address.String() != "10.9.0.4" || status.Restarts() != 3 || status.Container(guest.Main).Root.Digest != "sha256:0123" {
			n.Errorf("%+v", status)
		}
		// This one's host lost power under it.
		n.Set(pod("uid-of-runner", lifecycle.Run))
		if status := n.await("uid-of-runner", lifecycle.Ready, ""); status.ID != "runner" || status.Restarts() != 1 {
			n.Errorf("%+v", status)
		}
	}, func(c *machine.Config) { testenv.Must(t, os.CopyFS(c.Dir, os.DirFS("testdata/v2-containers"))) })
}

func TestVersion2RecordsOpen(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.host.Fail("Agent", errors.New("there is none"))
		n.resume("uid-of-desk", "TQROCRJ5OJKL4K56XNIBFELTTK")
		if status, _ := n.Status("uid-of-desk"); status.Restarts() != 1 || status.Container(guest.Main).LastCode != lifecycle.Killed || status.Container(guest.Main).Last.Ended.IsZero() || status.Unsynced == "" {
			n.Errorf("%+v", status)
		}
	}, func(c *machine.Config) { testenv.Must(t, os.CopyFS(c.Dir, os.DirFS("testdata/v2"))) })
}

func TestTheRecordOfASleepingVMOpens(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.Set(pod("uid-of-desk", lifecycle.Run, sleepy))
		status := n.until("uid-of-desk", "asleep", func(s machine.Status, _ bool) bool { return s.Sleep.Asleep })
		if status.State != lifecycle.Ready || status.Address.String() != "10.9.0.2" || status.Container(guest.Main).Launched.Year() != 2000 {
			n.Errorf("%+v", status)
		}
		n.Set(pod("uid-of-desk", lifecycle.Run))
		synctest.Wait()
		n.resume("uid-of-desk", "IBOAPWH67PBLCZPQJUZGODASKT")
	}, func(c *machine.Config) { testenv.Must(t, os.CopyFS(c.Dir, os.DirFS("testdata/v2-asleep"))) })
}
