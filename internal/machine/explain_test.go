package machine_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/test/testenv"
)

func TestAnAccountHasTheLastErrorAndABoundedTimeline(t *testing.T) {
	onFakeClock(t, func(n *node) {
		memory := n.run("a")
		for range 20 {
			n.hibernate("a")
			n.resume("a", memory)
		}
		n.hibernate("a")
		n.host.Fail("Restore", fmt.Errorf("no\x1b[2Jroom"))
		n.Set(pod("a", lifecycle.Run))
		time.Sleep(time.Hour)
		a := testenv.Value(n.Explain("team/desk"))(n)
		if evidence := fmt.Sprint(a.Evidence); !strings.Contains(evidence, "HypervisorError while waking the VM: no [2Jroom") || !strings.Contains(evidence, "on the node, and not in a registry") ||
			len(a.Timeline) != 48 || a.Timeline[47].What != "creating" || time.Since(a.Since) != time.Hour {
			n.Errorf("%+v", a)
		}
		n.wantMetric("torpor_vm_pending_seconds", "team", 3600)
	})
}

func TestANameThatFitsSeveralVMsPicksNone(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.run("a")
		n.run("b", func(in *spec.Intent) { in.Pod.Namespace = "other" })
		_, err := n.Remove(n.Context(), "desk", true)
		testenv.Refused(n, err, "fits several", "a (desk, ready), b (desk, ready)")
		_, err = n.Explain("")
		testenv.Refused(n, err, "no such VM")
		testenv.Value(n.Remove(n.Context(), "other/desk", true))(n)
		n.await("b", lifecycle.Failed, "torpor vm rm")
		n.restart()
		n.Set(pod("b", lifecycle.Run))
		n.await("b", lifecycle.Failed, "torpor vm rm")
		if len(n.host.Dirs()) != 1 {
			n.Errorf("the VMs are %q", n.host.Dirs())
		}
	})
}

func TestAPodsNameRemovesNeitherItsVMNorThatOfAnEarlierPod(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.run("gone", func(in *spec.Intent) { in.Spec.Name = "leftover" })
		n.leave("gone", lifecycle.Keep)
		memory := n.run("here")
		_, err := n.Remove(n.Context(), "team/desk", true)
		testenv.Refused(n, err, "gone (leftover, unclaimed), here (desk, ready)")
		if a := testenv.Value(n.Explain("team/desk"))(n); a.UID != "here" {
			n.Errorf("%+v", a)
		}

		// A request that its caller gives up is not carried out later.
		n.host.Fail("Adopt", errors.New("not now"))
		n.restart()
		ctx, cancel := context.WithTimeout(n.Context(), time.Minute)
		defer cancel()
		_, err = n.Remove(ctx, "desk", true)
		testenv.Refused(n, err, "deadline")
		n.host.Fail("Adopt", nil)
		n.resume("here", memory)
	})
}

func TestOnlyForceRemovesWhatMayBeTheOnlyCopy(t *testing.T) {
	registry, one, _ := twoNodes(t)
	remove := func(force bool) error { _, err := one.Remove(t.Context(), "desk", force); return err }
	one.run("a")
	registry.Break(testenv.Status(http.StatusBadGateway))
	one.Set(pod("a", lifecycle.Keep))
	one.await("a", lifecycle.Hibernating, "502")
	testenv.Refused(t, remove(false), "only copy", "--force")
	registry.Break(nil)
	one.leave("a", lifecycle.Keep)
	testenv.Must(t, one.config.Remote.Remove(t.Context(), "desk"))
	testenv.Refused(t, remove(false), "may be the only copy", "--force")
	testenv.Must(t, remove(true))
	one.awaitEmpty()
}
