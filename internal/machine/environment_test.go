package machine_test

import (
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/test/testenv"
)

// execTrue runs that in a session, and returns what the guest was asked to run.
func (n *node) execTrue(uid string) []string {
	n.Helper()
	synctest.Wait()
	g, leave, err := n.Enter(n.Context(), uid)
	testenv.Must(n, err)
	defer leave()
	testenv.Value(g.Exec(n.Context(), guest.Main, guest.Exec{Args: []string{"true"}}, guest.Session{}))(n)
	programs := n.host.Programs()
	return programs[len(programs)-1]
}

func TestAnOlderAgentsProgramsGetTheirOwnPodsEnvironment(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.host.Fail("Version", errors.ErrUnsupported)
		memory := n.run("a")
		n.hibernate("a")
		n.resume("a", memory)
		if got := n.execTrue("a"); len(got) != 1 {
			n.Errorf("in the pod that started the command, a session runs %q", got)
		}

		n.leave("a", lifecycle.Keep)
		before := len(n.host.Programs())
		n.run("b", readyIf("true"))
		n.restart()
		n.run("b", readyIf("true"))
		time.Sleep(time.Minute)
		session := n.execTrue("b")
		for _, args := range append(n.host.Programs()[before:], session) {
			if slices.Contains(args, "true") && (args[0] != "env" || args[1] != "-i" || !slices.Contains(args, "POD=b")) {
				n.Errorf("in a replacement pod, a probe or a session runs %q", args)
			}
		}
	})
}

func TestNoProbeRunsUntilAReplacementPodsEnvironmentHasArrived(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.run("a")
		n.leave("a", lifecycle.Keep)
		n.change(func() { n.supplyErr = errors.New("the Secret does not exist") })
		n.Set(pod("b", lifecycle.Run, readyIf("true")))
		time.Sleep(time.Minute)
		n.await("b", lifecycle.Creating, "the Secret does not exist")
		if len(n.host.Programs()) > 0 {
			n.Errorf("the guest has run %q", n.host.Programs())
		}
		n.change(func() { n.supplyErr = nil })
		n.await("b", lifecycle.Ready, "")
		if got := n.execTrue("b"); len(got) != 1 {
			n.Errorf("an agent that knows its pod is asked to run %q", got)
		}
	})
}
