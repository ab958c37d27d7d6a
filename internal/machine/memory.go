package machine

import (
	"context"
	"maps"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/base/units"
	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/lifecycle"
)

// What a guest has written to its RAM is in no file, so a host that runs out of memory would kill a hypervisor. Before that,
// the kernel slows guests that take more, and the node saves some. Each is restored as soon as admission finds room for it.

const (
	// The less memory is spare, the sooner the node looks again. It allows for guests that take fillRate bytes a second.
	soonestMemoryCheck, latestMemoryCheck = 50 * time.Millisecond, 2 * time.Second
	fillRate                              = 4 << 30
	// leastRelief is how much memory a guest must hold for its save to be of use, and how much it may take during a shortage.
	leastRelief = 64 << 20
	// reliefTime is how long one guest's save is awaited before the next guest is chosen.
	reliefTime = 30 * time.Second
)

// shortage is what the node remembers while the host is almost out of memory.
type shortage struct {
	// held is how much each guest had when it was first seen in this shortage.
	held map[*worker]int64
	// saving has the guests that have been chosen, and not saved yet.
	saving map[*worker]relief
}

// relief is the request to save the guest that was launched at one time.
type relief struct{ launched, asked time.Time }

func (n *node) watchMemory(ctx context.Context) {
	s := shortage{map[*worker]int64{}, map[*worker]relief{}}
	for n.SpareMemory != nil && ctx.Err() == nil {
		spare, unknown := n.SpareMemory()
		s.forgetSaved()
		switch {
		case unknown != nil:
			spare = 2 * fillRate
		case spare >= 0:
			clear(s.held)
			// This stays in force through a shortage, and while no daemon runs. Without it, the saves alone protect the host.
			_ = n.Cgroups.LimitGrowth(spare)
		default:
			s.relieve(n.workers.all())
		}
		pause := max(time.Duration(float64(spare)/fillRate*float64(time.Second)), soonestMemoryCheck)
		wait.For(ctx, min(pause, backoff.UntilNext(latestMemoryCheck)))
	}
}

func (s shortage) forgetSaved() {
	maps.DeleteFunc(s.saving, func(w *worker, r relief) bool {
		v := w.mailbox.view()
		over := v.run.instance == nil || !v.record.Launched.Equal(r.launched) || time.Since(r.asked) > reliefTime
		if over {
			w.mailbox.endRun(time.Time{})
			delete(s.held, w)
		}
		return over
	})
}

// relieve has every guest saved that goes on growing, and the largest one unless a save is under way.
func (s shortage) relieve(workers []*worker) {
	var largest *worker
	most := int64(leastRelief)
	for _, w := range workers {
		v := w.mailbox.view()
		if _, chosen := s.saving[w]; chosen || v.run.monitor == nil || v.record.Stage != lifecycle.Live {
			continue
		}
		usage, err := v.run.monitor.Guest().Usage()
		if _, seen := s.held[w]; !seen && err == nil {
			s.held[w] = usage.OwnBytes
		}
		switch {
		case usage.OwnBytes-s.held[w] > leastRelief:
			s.save(w, usage.OwnBytes)
		// A guest that has just been admitted is otherwise left alone, so that none is saved over and over.
		case usage.OwnBytes > most && time.Since(v.record.Launched) >= reservationTime:
			largest, most = w, usage.OwnBytes
		}
	}
	if largest != nil && len(s.saving) == 0 {
		s.save(largest, most)
	}
}

func (s shortage) save(w *worker, holds int64) {
	r := w.mailbox.view().record
	w.events.Warning(r.Pod, string(lifecycle.HostMemory),
		"the host is almost out of memory, so the node saves this VM, which holds %s, and continues it when there is room", units.Bytes(holds))
	s.saving[w] = relief{r.Launched, time.Now()}
	w.mailbox.endRun(r.Launched)
}
