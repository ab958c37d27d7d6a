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
	// awayAfter is less than the cluster takes to give up on a node.
	awayAfter = 30 * time.Second
	// catchingUp is how long the news of an absence may take to arrive after it.
	catchingUp = 10 * time.Second
)

// absence tells a pod that was removed by force from a node that seemed dead, where the
// watch has outlasted that, as when the daemon was frozen. The zero value has not been away.
type absence struct {
	mu sync.Mutex
	// heard is when the API server last answered, and ended when it first did after a gap.
	heard, ended time.Time
	// unheard has the verdict on each pod that is being deleted, which must not change.
	unheard map[types.UID]bool
}

func (a *absence) away() bool { return !a.heard.IsZero() && time.Since(a.heard) > awayAfter }

func (a *absence) answered() {
	a.mu.Lock()
	defer a.mu.Unlock()
	// The wall clock also runs while the host is suspended.
	now := time.Now().Round(0)
	if a.away() {
		a.ended = now
	}
	a.heard = now
}

func (a *absence) want(pod *corev1.Pod) lifecycle.Want {
	if pod.DeletionTimestamp == nil {
		return podspec.Want(pod, false)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.unheard == nil {
		a.unheard = map[types.UID]bool{}
	}
	if _, judged := a.unheard[pod.UID]; !judged {
		forced := pod.DeletionGracePeriodSeconds != nil && *pod.DeletionGracePeriodSeconds == 0
		a.unheard[pod.UID] = forced && (a.away() || time.Since(a.ended) < catchingUp)
	}
	if a.unheard[pod.UID] {
		return lifecycle.Keep
	}
	return podspec.Want(pod, true)
}

func (a *absence) forget(uid types.UID) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.unheard, uid)
}
