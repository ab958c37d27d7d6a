package machine

import (
	"context"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/base/units"
	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/lifecycle"
)

// What a guest has written to its RAM is in no file, so a host that runs out of memory would kill a hypervisor. Before that,
// the node saves the guest that holds the most. It is restored as soon as admission finds room for it.

const (
	memoryCheckInterval = 2 * time.Second
	// leastRelief is how much memory a guest must hold for its save to be of use.
	leastRelief = 64 << 20
	// reliefTime is how long one guest's save is awaited before the next guest is chosen.
	reliefTime = 30 * time.Second
)

func (n *node) watchMemory(ctx context.Context) {
	for n.ShortOfMemory != nil && ctx.Err() == nil {
		if n.ShortOfMemory() {
			n.saveLargestGuest(ctx)
		}
		wait.For(ctx, backoff.UntilNext(memoryCheckInterval))
	}
}

func (n *node) saveLargestGuest(ctx context.Context) {
	var largest *worker
	var chosen *view
	most := int64(leastRelief)
	for _, w := range n.workers.all() {
		v := w.mailbox.view()
		// A guest that has just been admitted is left alone, so that none is saved over and over.
		if v.run.monitor == nil || v.record.Stage != lifecycle.Live || time.Since(v.record.Launched) < reservationTime {
			continue
		}
		if usage, _ := v.run.monitor.Guest().Usage(); usage.OwnBytes > most {
			largest, chosen, most = w, v, usage.OwnBytes
		}
	}
	if largest == nil {
		return
	}
	largest.events.Warning(chosen.record.Pod, string(lifecycle.HostMemory),
		"the host is almost out of memory, so the node saves this VM, which holds %s, and continues it when there is room", units.Bytes(most))
	largest.mailbox.endRun(chosen.record.Launched)
	defer largest.mailbox.endRun(time.Time{})
	ctx, cancel := context.WithTimeout(ctx, reliefTime)
	defer cancel()
	for v := chosen; ctx.Err() == nil && v.run.instance != nil && v.record.Launched.Equal(chosen.record.Launched); v = largest.mailbox.view() {
		wait.For(ctx, memoryCheckInterval/10)
	}
}
