package snapshot

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/torpor/torpor/snapshot/internal/partial"
)

const (
	// maxReadAhead is how many frames a fault fetches for a guest that reads them in order.
	maxReadAhead = 16
	longWait     = time.Second
)

// faults are the requests that a guest waits for. The Filler's lock guards them.
type faults struct {
	flights map[partial.Frame]*flight
	// waits has the start of each wait that is under way.
	waits []time.Time
	// next is the frame after the last that a fault has asked for, and ahead is how many that fault asked for.
	next  partial.Frame
	ahead int
}

// flight is a frame on its way.
type flight struct {
	done chan struct{}
	err  error
}

func newFaults() faults { return faults{flights: map[partial.Frame]*flight{}} }

func (f *faults) longestWait() time.Time {
	if len(f.waits) == 0 {
		return time.Time{}
	}
	return f.waits[0]
}

func (f *Filler) guestWaits() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return len(f.waits) > 0
}

// File returns the position of the named file for Need and Replace, or -1.
func (f *Filler) File(name string) int {
	return slices.IndexFunc(f.copy.Files, func(file partial.File) bool { return file.Name == name })
}

// Need returns once a range of a file can be read. It fails only if ctx ends.
func (f *Filler) Need(ctx context.Context, file int, offset, length int64) error {
	return f.await(ctx, func() []partial.Frame { return f.copy.Missing(file, offset, length) })
}

// Replace calls write, which overwrites a range of a file. No download writes there afterwards.
func (f *Filler) Replace(ctx context.Context, file int, offset, length int64, write func() error) error {
	if err := f.await(ctx, func() []partial.Frame { return f.copy.Edges(file, offset, length) }); err != nil {
		return err
	}
	return f.copy.Overwrite(file, offset, length, write)
}

// Sync makes all that the files have now outlast a restart of the host.
func (f *Filler) Sync() error { return partial.Sync(f.dir) }

// await fetches frames until none is missing.
func (f *Filler) await(ctx context.Context, missing func() []partial.Frame) error {
	frames := missing()
	if len(frames) == 0 {
		return nil
	}
	defer f.noteWait()()
	for failures := 0; len(frames) > 0; frames = missing() {
		var flights []*flight
		for _, frame := range frames {
			flights = append(flights, f.launch(ctx, frame))
		}
		var err error
		for _, one := range flights {
			<-one.done
			err = cmp.Or(err, one.err)
		}
		if err == nil {
			continue
		}
		f.noteOutcome(err)
		if err := fillRetry.Sleep(ctx, min(failures, 4)); err != nil {
			return err
		}
		failures++
	}
	return nil
}

func (f *Filler) noteWait() (ended func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	began := time.Now()
	f.waits = append(f.waits, began)
	return func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		n := slices.Index(f.waits, began)
		f.waits = slices.Delete(f.waits, n, n+1)
		if time.Since(began) >= longWait {
			f.status.Waited = time.Now()
		}
	}
}

// launch asks for a frame unless it is on its way, and for more of its pack if the guest is reading that in order.
func (f *Filler) launch(ctx context.Context, first partial.Frame) *flight {
	f.mu.Lock()
	defer f.mu.Unlock()
	if under := f.flights[first]; under != nil {
		return under
	}
	if first != f.next {
		f.ahead = 0
	}
	f.ahead = min(max(2*f.ahead, 1), maxReadAhead)
	own, frames := map[partial.Frame]*flight{}, partial.Frames(f.copy.Packs[first.Pack])
	for f.next = first; len(own) < f.ahead && f.next.N < frames && f.flights[f.next] == nil; f.next.N++ {
		own[f.next] = &flight{done: make(chan struct{})}
		f.flights[f.next] = own[f.next]
	}
	land := func(frame partial.Frame, err error) {
		f.mu.Lock()
		defer f.mu.Unlock()
		if one := own[frame]; f.flights[frame] == one {
			one.err = err
			close(one.done)
			delete(f.flights, frame)
		}
	}
	go func() {
		err := f.fetch(ctx, f.blobs, span{first.Pack, first.N, first.N + len(own)}, hooks{installed: func(frame partial.Frame) { land(frame, nil) }})
		for frame := range own {
			land(frame, err)
		}
	}()
	return own[first]
}
