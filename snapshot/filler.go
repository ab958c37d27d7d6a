package snapshot

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/snapshot/internal/partial"
)

const (
	// restFrames is the most that one request for the rest of a snapshot reads.
	restFrames = 128
	// While a guest waits, each of those requests is held back for up to giveWay before every frame.
	giveWay     = 200 * time.Millisecond
	statusEvery = 250 * time.Millisecond
)

var fillRetry = backoff.Policy{First: 50 * time.Millisecond, Max: 5 * time.Second}

var (
	// ErrSwitched means that another artifact of the same snapshot has replaced a damaged one. The Filler must be opened again.
	ErrSwitched = errors.New("the snapshot has been pushed again")
	// ErrWhole means that a snapshot's files lack nothing.
	ErrWhole = partial.ErrWhole
)

// Filler fetches the pages that a lazily pulled directory lacks, and first those that a guest waits for.
// Only one may be open for a directory. Any goroutine may use it.
type Filler struct {
	*download
	blobs *lastingSession

	mu     sync.Mutex
	status partial.Status
	faults
}

// OpenFiller returns ErrWhole if the directory lacks nothing. Connect is called for each login.
func OpenFiller(ctx context.Context, dir string, connect func() (*Remote, error)) (*Filler, error) {
	source, err := partial.ReadSource(dir)
	if err != nil {
		return nil, err
	}
	remote, err := connect()
	if err != nil {
		return nil, err
	}
	ring, err := remote.readingKeys(ctx)
	if err != nil {
		return nil, err
	}
	key, err := ring.Find(source.Key)
	if err != nil {
		return nil, fmt.Errorf("the rest of the snapshot: %w", err)
	}
	f := &Filler{blobs: &lastingSession{name: source.Name, connect: connect}, status: partial.ReadStatus(dir), faults: newFaults()}
	f.download, err = openDownload(dir, key, &meter{now: Progress{Moved: f.status.Moved}})
	return f, err
}

// Close frees the filler.
func (f *Filler) Close() { f.copy.Close() }

// Run keeps the status up to date, and once begin is closed it fetches all the rest, however long that takes. It returns
// nil when the directory is whole.
func (f *Filler) Run(ctx context.Context, begin <-chan struct{}) error {
	// This also logs in, and so spares the guest's first faults two round trips.
	for n := range f.copy.Packs {
		go func() { _, _ = f.table(ctx, f.blobs, n) }() // Whatever needs a table tries again.
	}
	stop := f.keepStatus()
	select {
	case <-begin:
	case <-ctx.Done():
	}
	stop()
	for n := 0; ; n++ {
		err := f.attempt(ctx)
		if _, lasts := errors.AsType[syncError](err); err == nil || lasts || errors.Is(err, ErrSwitched) {
			return err
		}
		stop := f.keepStatus()
		err = fillRetry.Sleep(ctx, n)
		stop()
		if err != nil {
			return err
		}
	}
}

// syncError is a failed write that the kernel reports only once, so that another attempt would wrongly succeed.
type syncError struct{ error }

func (e syncError) Unwrap() error { return e.error }

// attempt fetches as much as it can. After a failure, the status says why.
func (f *Filler) attempt(ctx context.Context) error {
	stop := f.keepStatus()
	err := f.fetchRest(ctx)
	if errors.Is(err, ErrDamaged) && f.switchSource(ctx) == nil {
		err = ErrSwitched
	}
	f.mu.Lock()
	f.status.Damaged = errors.Is(err, ErrDamaged)
	f.mu.Unlock()
	f.noteOutcome(err)
	stop()
	if err != nil {
		return err
	}
	if err := f.finish(); err != nil {
		// Pages that were lost on their way to the disk are fetched again when the copy is next opened.
		return syncError{errors.Join(err, partial.Distrust(f.dir))}
	}
	return nil
}

func (f *Filler) fetchRest(ctx context.Context) error {
	remote, err := f.blobs.connect()
	if err != nil {
		return err
	}
	var needed []partial.Frame
	var bytes int64
	for n, pack := range f.copy.Packs {
		for k := range partial.Frames(pack) {
			if frame := (partial.Frame{Pack: n, N: k}); f.copy.Needs(frame) {
				needed, bytes = append(needed, frame), bytes+pack.Size/int64(partial.Frames(pack))
			}
		}
	}
	f.meter.begin(Receiving, bytes)
	fetching, failed := errgroup.WithContext(ctx)
	fetching.SetLimit(remote.requests)
	spans := spansOf(needed, restFrames)
	damage := make([]error, len(spans))
	for n, s := range spans {
		fetching.Go(func() error {
			if err := failed.Err(); err != nil {
				return err
			}
			// A fault may come to wait for the table, so that is not left to the background.
			_, err := f.table(ctx, f.blobs, s.pack())
			if err == nil {
				err = f.fetch(registry.InBackground(ctx), f.blobs, s, hooks{beforeRead: func() { f.yield(ctx) }})
			}
			// Damage to one part of the registry's copy is no reason to do without the others.
			if errors.Is(err, ErrDamaged) {
				damage[n], err = err, nil
			}
			return err
		})
	}
	if err := fetching.Wait(); err != nil {
		return err
	}
	if n := slices.IndexFunc(damage, func(err error) bool { return err != nil }); n >= 0 {
		return damage[n]
	}
	return nil
}

// yield lets the requests that a guest waits for have the network and the processors.
func (f *Filler) yield(ctx context.Context) {
	for until := time.Now().Add(giveWay); f.guestWaits() && time.Now().Before(until) && ctx.Err() == nil; {
		wait.For(ctx, 2*time.Millisecond)
	}
}

// switchSource goes over to the artifact that the pin names now, if that is another of the same snapshot.
func (f *Filler) switchSource(ctx context.Context) error {
	remote, err := f.blobs.connect()
	if err != nil {
		return err
	}
	source := f.copy.Source
	stored, err := remote.At(source.Tag).Lookup(ctx, source.Name, "")
	if err != nil {
		return err
	}
	p := &pull{blobs: f.blobs, name: source.Name, pin: source.Tag, stored: stored, meter: f.meter}
	if other := p.source(); other.Config == source.Config || other.Snapshot != source.Snapshot || other.Pages != source.Pages || !slices.Equal(other.Files, source.Files) {
		return ErrDamaged
	}
	return p.plan(ctx, f.dir, f.index, partial.Switch)
}

func (f *Filler) noteOutcome(err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.status.Problem = ""
	if err != nil && !errors.Is(err, ErrSwitched) && !errors.Is(err, context.Canceled) {
		f.status.Problem = err.Error()
	}
}

// keepStatus rewrites the status now and then, and once more when stop is called.
func (f *Filler) keepStatus() (stop func()) {
	done := make(chan struct{})
	var writing sync.WaitGroup
	writing.Go(func() {
		for ticks, last := time.Tick(statusEvery), false; !last; {
			select {
			case <-ticks:
			case <-done:
				last = true
			}
			f.mu.Lock()
			status := f.status
			status.WaitingSince = f.longestWait()
			f.mu.Unlock()
			status.Pages, status.Absent, status.Moved = f.copy.Pages, f.copy.Absent(), f.meter.moved()
			_ = status.Write(f.dir) // It is only shown.
		}
	})
	return func() {
		close(done)
		writing.Wait()
	}
}
