package e2e

import (
	"strconv"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/provider/keys"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

func TestSleepKeepsToWhatTheGuestAndItsPodAskFor(t *testing.T) {
	r := rig.New(t)
	g := r.Create("worker", "node-2", rig.Sleepy, rig.Script("exec sleep 999999"), r.WithContainer("securityContext: {runAsUser: 1000, readOnlyRootFilesystem: true}"))
	g.AwaitColumns("1/1 Asleep")
	restart := func() {
		r.Run("torpor-lab", "node", "kill", "node-2")
		r.Run("torpor-lab", "node", "start", "node-2")
	}

	// Only the open file keeps the guest awake for these quiet seconds, under two daemons.
	g.Sh("(sleep 20; touch /dev/shm/finished) 3>/dev/torpor/awake >/dev/null 2>&1 &")
	restart()
	r.AwaitMetric("node-2", rig.Sleeps, 1)
	g.WakeBy(func() { g.WantSh("ls /dev/shm", "finished") })

	var asked string
	g.WakeBy(func() { asked = g.Sh("echo $(($(date +%s) + 30)) | tee /dev/torpor/wake-at/job") })
	restart()
	r.AwaitMetric("node-2", rig.WakesFromSleep, 1)
	if early := time.Until(time.Unix(testenv.Value(strconv.ParseInt(asked, 10, 64))(t), 0)); early > 15*time.Second {
		t.Errorf("it has woken %s early", early)
	}
	r.AwaitMetric("node-2", rig.Sleeps, 1)
	g.WakeBy(func() { g.WantSh("ls /dev/torpor/wake-at", "") })

	g.Sh("echo soon >/dev/torpor/wake-at/job")
	g.AwaitEvent(corev1.EventTypeWarning, "InvalidWakeTime")
	g.AwaitColumns("1/1 Running")
	g.WakeBy(func() { g.Sh("rm /dev/torpor/wake-at/job") })

	g.Annotate(keys.WakeScheduleAnnotation, "* * * * *")
	restart()
	r.AwaitMetric("node-2", rig.WakesFromSleep, 1)

	g.Annotate(lab.HibernateAnnotation, "true")
	g.AwaitColumns("0/1 Hibernated")
}
