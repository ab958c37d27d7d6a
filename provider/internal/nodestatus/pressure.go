package nodestatus

import (
	"context"
	"fmt"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/torpor/torpor/internal/host/hoststat"
)

// The thresholds and the transition period are a kubelet's defaults.
const (
	minFreeMemory        = 100 << 20
	minFreeDiskPercent   = 10
	minFreeInodesPercent = 5
	// pressureHolds is how long a condition stays true after its threshold was last crossed.
	pressureHolds    = 5 * time.Minute
	pressureInterval = 2 * time.Second
)

// pressure derives the Node's MemoryPressure and DiskPressure. The cluster turns
// them into NoSchedule taints, which keep new pods away and evict none.
type pressure struct {
	// changed is signalled when the conditions may differ from those on the Node.
	changed chan struct{}

	mu           sync.Mutex
	memory, disk shortage
}

// shortage is the state of one condition.
type shortage struct {
	// cause is empty while the condition is false.
	cause string
	// since is when the condition last changed, and seen when its threshold was last crossed.
	since, seen time.Time
}

func newPressure() *pressure {
	now := time.Now()
	return &pressure{changed: make(chan struct{}, 1), memory: shortage{since: now}, disk: shortage{since: now}}
}

// watch measures the host periodically until ctx ends.
func (p *pressure) watch(ctx context.Context, measure func() (hoststat.Room, error)) {
	wait.UntilWithContext(ctx, func(context.Context) { p.update(measure) }, pressureInterval)
}

// update leaves the conditions as they are if the host cannot be measured.
func (p *pressure) update(measure func() (hoststat.Room, error)) {
	room, err := measure()
	if err != nil {
		return
	}
	var memory, disk string
	if room.FreeMemory < minFreeMemory {
		memory = fmt.Sprintf("less than %d MiB of memory is available", minFreeMemory>>20)
	}
	if room.FreeBytes < room.Bytes/100*minFreeDiskPercent {
		disk = fmt.Sprintf("less than %d%% of the state directory's file system is free", minFreeDiskPercent)
	} else if room.FreeInodes < room.Inodes/100*minFreeInodesPercent {
		disk = fmt.Sprintf("less than %d%% of the inodes of the state directory's file system are free", minFreeInodesPercent)
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	memoryChanged := p.memory.observe(memory)
	diskChanged := p.disk.observe(disk)
	if memoryChanged || diskChanged {
		select {
		case p.changed <- struct{}{}:
		default:
		}
	}
}

// observe records one measurement, in which an empty cause means that there is enough room. It reports whether the
// condition has changed.
func (s *shortage) observe(cause string) (changed bool) {
	now := time.Now()
	if cause != "" {
		s.seen = now
	} else if now.Sub(s.seen) < pressureHolds {
		return false
	}
	if (cause == "") != (s.cause == "") {
		s.since = now
	}
	changed = cause != s.cause
	s.cause = cause
	return changed
}

func (p *pressure) conditions() (memory, disk corev1.NodeCondition) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.memory.condition(corev1.NodeMemoryPressure, "KubeletHasInsufficientMemory", "KubeletHasSufficientMemory", "the host has enough memory"),
		p.disk.condition(corev1.NodeDiskPressure, "KubeletHasDiskPressure", "KubeletHasNoDiskPressure", "the state directory has enough room")
}

func (s *shortage) condition(kind corev1.NodeConditionType, trueReason, falseReason, falseMessage string) corev1.NodeCondition {
	c := corev1.NodeCondition{Type: kind, Status: corev1.ConditionFalse, Reason: falseReason, Message: falseMessage, LastTransitionTime: metav1.NewTime(s.since)}
	if s.cause != "" {
		c.Status, c.Reason = corev1.ConditionTrue, trueReason
		c.Message = fmt.Sprintf("%s, or was within the last %.0f minutes; the node evicts no pods", s.cause, pressureHolds.Minutes())
	}
	return c
}
