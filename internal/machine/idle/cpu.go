package idle

import "time"

const (
	// maxBurst is the CPU time that an idle guest may use at once, beyond its share.
	maxBurst = 250 * time.Millisecond
	// idleMilliWait is the share of its time for which an idle guest may wait for a CPU. On a crowded
	// host, a guest that works may get less CPU time than an idle one may use, and waits for the rest.
	idleMilliWait = 500
)

// cpuMeter tells from its CPU time whether a guest works.
type cpuMeter struct {
	// run is that of Guest at the last check.
	run, checked time.Time
	used, waited bucket
}

// works reports whether the guest has wanted more than an idle guest's share since the last call, or cannot be measured.
func (m *cpuMeter) works(g Guest, milliCPU int64, after time.Duration) bool {
	used, waited, err := g.CPU()
	if err != nil {
		return true
	}
	if !m.run.Equal(g.Run) {
		*m = cpuMeter{run: g.Run, checked: time.Now(), used: bucket{total: used}, waited: bucket{total: waited}}
	}
	// A guest that works at a low limit is not idle either.
	if g.MilliCPULimit > 0 {
		milliCPU = min(milliCPU, g.MilliCPULimit/2)
	}
	elapsed := time.Since(m.checked)
	m.checked = time.Now()
	uses, waits := m.used.overflows(used, milliCPU, elapsed, after), m.waited.overflows(waited, idleMilliWait, elapsed, after)
	return uses || waits
}

// bucket is a leaky bucket for a time that adds up.
type bucket struct {
	// total is the time at the last check, and excess is what has come beyond the share that leaks.
	total, excess time.Duration
}

func (b *bucket) overflows(total time.Duration, milliShare int64, elapsed, after time.Duration) bool {
	share := func(of time.Duration) time.Duration { return time.Duration(float64(of) * float64(milliShare) / 1000) }
	burst := min(share(min(after, time.Hour)/2), maxBurst)
	excess := b.excess + total - b.total - share(elapsed)
	b.total, b.excess = total, min(max(excess, 0), burst)
	return excess > burst
}
