package rig

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

// AwaitSleep waits until the pod shows that its guest is asleep.
func (g *Guest) AwaitSleep() {
	g.Helper()
	g.Until("asleep", func() bool { return lab.Asleep(g.Pod) == corev1.ConditionTrue })
}

// WakeBy runs do, which must wake the sleeping guest, and waits until the guest has fallen asleep again.
func (g *Guest) WakeBy(do func()) {
	g.Helper()
	before := g.MetricOf(g.Pod.Spec.NodeName, Sleeps)
	do()
	g.awaitFreshSleep(before)
}

// awaitFreshSleep waits until the node has counted more sleeps than before, and the guest is asleep. It reads metrics,
// because the pod may still show the previous sleep.
func (g *Guest) awaitFreshSleep(before float64) {
	g.Helper()
	node := g.Pod.Spec.NodeName
	testenv.Eventually(g, func() error {
		if g.MetricOf(node, Sleeps) == before {
			return errors.New("it has not fallen asleep again")
		}
		return Same("asleep", g.MetricOf(node, fmt.Sprintf("torpor_vm_asleep{namespace=%q,pod=%q,vm=%q}", g.Pod.Namespace, g.Pod.Name, g.VMName())), 1)
	})
}

// RaceWithSleep sends requests at about the moment when a Sleepy guest falls asleep, and returns the seconds that each took.
// Every second request is a single ping, which nothing would send again if it were lost.
func (g *Guest) RaceWithSleep(token string, requests int, random *rand.Rand) (took []float64, resent uint32, failures []error) {
	for n := range requests {
		time.Sleep(950*time.Millisecond + time.Duration(random.Int64N(int64(400*time.Millisecond))))
		began := time.Now()
		var err error
		if n%2 == 0 {
			err = g.Ping(1, 0)
		} else {
			page, again, fetchErr := g.fetch(g.Pod.Status.PodIP + ":80")
			resent += again
			err = errors.Join(fetchErr, Same("the page", page, token))
		}
		took = append(took, time.Since(began).Seconds())
		if err != nil {
			failures = append(failures, err)
		}
	}
	return took, resent, failures
}
