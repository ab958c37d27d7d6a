package provider

import (
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/provider/internal/podspec"
)

const (
	// outageAfter is how long the API server must be silent to count as an outage. It is less than the cluster
	// takes to give up on a node.
	outageAfter = 30 * time.Second
	// catchUpTime is how long after an outage the events that happened during it may still arrive.
	catchUpTime = 10 * time.Second
)

// outage recognises pods that were force-deleted while the node was out of contact but its watch survived, as when
// the daemon was frozen. Whoever did that wanted the pod to run elsewhere, so its VM must be kept. The zero value
// has seen no outage.
type outage struct {
	mu sync.Mutex
	// lastAnswer is when the API server last answered, and lastEnded is when it first answered after an outage.
	lastAnswer, lastEnded time.Time
	// keep records for each terminating pod whether it was force-deleted in an outage. That decision is made once.
	keep map[types.UID]bool
}

func (o *outage) ongoing() bool {
	return !o.lastAnswer.IsZero() && time.Since(o.lastAnswer) > outageAfter
}

// answered records an answer from the API server.
func (o *outage) answered() {
	o.mu.Lock()
	defer o.mu.Unlock()
	// Round(0) selects the wall clock, which unlike the monotonic clock also runs while the host is suspended.
	now := time.Now().Round(0)
	if o.ongoing() {
		o.lastEnded = now
	}
	o.lastAnswer = now
}

// want is podspec.Want, except that a pod which was force-deleted during an outage keeps its VM.
func (o *outage) want(pod *corev1.Pod) lifecycle.Want {
	if pod.DeletionTimestamp == nil {
		return podspec.Want(pod, false)
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.keep == nil {
		o.keep = map[types.UID]bool{}
	}
	if _, decided := o.keep[pod.UID]; !decided {
		forced := pod.DeletionGracePeriodSeconds != nil && *pod.DeletionGracePeriodSeconds == 0
		o.keep[pod.UID] = forced && (o.ongoing() || time.Since(o.lastEnded) < catchUpTime)
	}
	if o.keep[pod.UID] {
		return lifecycle.Keep
	}
	return podspec.Want(pod, true)
}

func (o *outage) forget(uid types.UID) {
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.keep, uid)
}
