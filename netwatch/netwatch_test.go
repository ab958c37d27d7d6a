package netwatch

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

var leased, other = netip.MustParseAddr("10.0.0.2"), netip.MustParseAddr("10.0.0.3")

// world is one guest and its lease.
type world struct {
	mu            sync.Mutex
	lease, claims netip.Addr
	broken        error
	asked         int
	changed       func()
	evidence      Evidence
	answers       chan netip.Addr
}

func (w *world) with(do func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	do()
}

func (w *world) Lookup(net.HardwareAddr) (a netip.Addr, ok bool) {
	w.with(func() { a = w.lease })
	return a, a.IsValid()
}

func (w *world) Subscribe(_ net.HardwareAddr, changed func()) func() {
	w.with(func() { w.changed = changed })
	return func() {}
}

func (w *world) Ask(netip.Addr) (err error) {
	w.with(func() {
		w.asked, err = w.asked+1, w.broken
		if w.claims.IsValid() && len(w.answers) == 0 {
			w.answers <- w.claims
		}
	})
	return err
}

func (w *world) Answers() <-chan netip.Addr { return w.answers }

func TestWatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{lease: leased, answers: make(chan netip.Addr, 1)}
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		go Watch(ctx, nil, w, w, func(e Evidence) { w.with(func() { w.evidence = e }) })
		for _, step := range []struct {
			name   string
			change func()
			after  time.Duration
			want   Evidence
		}{
			{"a lease alone proves nothing", func() {}, 10 * time.Hour, Evidence{Address: leased}},
			{"nor does another address", func() { w.claims = other }, time.Minute, Evidence{Address: leased}},
			{"a lease event is followed at once", func() { w.claims = leased; w.changed() }, 0, Evidence{Address: leased, Confirmed: true}},
			{"a short silence is forgiven", func() { w.claims = netip.Addr{} }, 15 * time.Second, Evidence{Address: leased, Confirmed: true}},
			{"a long one is not", func() {}, 15 * time.Second, Evidence{Address: leased}},
			{"an error is shown", func() { w.broken = errors.New("down") }, search.Max, Evidence{Address: leased, Problem: "down"}},
			{"no event is needed", func() { w.broken, w.claims = nil, leased }, search.Max, Evidence{Address: leased, Confirmed: true}},
			{"a new lease needs new proof", func() { w.lease = other; w.changed() }, 0, Evidence{Address: other}},
		} {
			w.with(step.change)
			time.Sleep(step.after)
			synctest.Wait()
			w.with(func() {
				if w.evidence != step.want {
					t.Errorf("%s: %+v", step.name, w.evidence)
				}
			})
		}
		w.with(func() {
			if hours := 10; w.asked < hours*1200 || w.asked > hours*1700 {
				t.Errorf("%d checks in %d hours, want one every two or three seconds", w.asked, hours)
			}
		})
	})
}
