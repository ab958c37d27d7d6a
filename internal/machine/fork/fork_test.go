package fork

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/fork/templates"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/test/testenv"
)

var parentName = spec.Name{Namespace: "team", VM: "desk"}

// family is a running parent, with a goroutine that plays its worker.
type family struct {
	*Sources
	store *state.Store
	wake  wait.Signal
	// pauseErr fails each pause, of which pauses has the times.
	pauseErr error
	pauses   []time.Time
}

func newFamily(t *testing.T, pauseErr error) *family {
	dir := t.TempDir()
	f := &family{store: &state.Store{Root: state.Root(dir), Log: slog.New(slog.DiscardHandler)}, wake: wait.NewSignal(), pauseErr: pauseErr}
	f.store.Replace(state.Record{ID: "parent", Stage: lifecycle.Live}, state.Files{})
	testenv.Must(t, os.MkdirAll(f.store.Dir().Data(), 0o700))
	for _, name := range f.store.Record().Machine.Files() {
		testenv.Must(t, os.WriteFile(f.store.Dir().File(name), []byte(name), 0o600))
	}
	f.Sources = NewSources(Config{VMs: f, Templates: testenv.Value(templates.Open(filepath.Join(dir, "templates")))(t)})
	go f.Run(t.Context())
	go f.serve(t.Context())
	return f
}

func (f *family) Parent(name spec.Name) (state.Machine, bool, bool) {
	return f.store.Record().Machine, name == parentName, true
}
func (f *family) PendingForks(spec.Name) []time.Time { return nil }
func (f *family) Wake(spec.Name)                     { f.wake.Notify() }

func (f *family) serve(ctx context.Context) {
	parent := Parent{Sources: f.Sources, Name: parentName}
	for {
		select {
		case <-f.wake:
		case <-ctx.Done():
			return
		}
		if left, wanted := parent.DueIn(); wanted {
			wait.For(ctx, left)
			_ = parent.Capture(ctx, f.store, func(_ string, copyFiles func([]string) error) error {
				f.pauses = append(f.pauses, time.Now())
				return errors.Join(f.pauseErr, copyFiles(nil))
			})
		}
	}
}

// fork returns the directory of the capture that it has been served from.
func (f *family) fork(ctx context.Context, parent spec.Name) (dir string, err error) {
	err = f.FromParent(ctx, parent, Request{
		NotBefore: time.Now(), Waiting: errors.New, Accept: func(state.Machine) error { return nil },
		Use: func(s Source) error {
			dir = s.Dir
			_, err := os.Stat(filepath.Join(dir, state.DiskFile))
			return err
		},
	})
	return dir, err
}

func TestForksThatComeTogetherShareOnePauseAndALaterOneDoesNot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFamily(t, nil)
		var burst sync.WaitGroup
		for range 8 {
			burst.Go(func() { testenv.Value(f.fork(t.Context(), parentName))(t) })
		}
		burst.Wait()
		time.Sleep(time.Millisecond)
		dir := testenv.Value(f.fork(t.Context(), parentName))(t)
		time.Sleep(2 * parentPoll)
		if _, err := os.Stat(dir); len(f.pauses) != 2 || !errors.Is(err, os.ErrNotExist) {
			t.Errorf("the parent was paused %d times, and its last capture is left: %t", len(f.pauses), err == nil)
		}
	})
}

func TestAFailedCaptureIsTheForksErrorAndIsRetriedEverLessOften(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		broken := errors.New("the hypervisor is broken")
		f := newFamily(t, broken)
		for range 6 {
			if _, err := f.fork(t.Context(), parentName); !errors.Is(err, broken) {
				t.Fatal(err)
			}
		}
		if last := f.pauses[5].Sub(f.pauses[4]); last < 4*time.Second {
			t.Errorf("the sixth pause comes %s after the fifth", last)
		}
		if _, err := f.fork(t.Context(), spec.Name{Namespace: "other", VM: "desk"}); err == nil || len(f.pauses) != 6 {
			t.Errorf("a fork in another namespace: %v", err)
		}
	})
}

func TestACopyKeepsNothingThatIdentifiesItsSource(t *testing.T) {
	source := Source{Machine: state.Machine{Namespace: "team", NamespaceUID: "1", MAC: "02:00:00:00:00:01", MachineID: "old", Controller: "Job/a", Template: true}}
	blank := state.Machine{Namespace: "other", NamespaceUID: "2", MAC: "02:00:00:00:00:02"}
	m := source.MachineFor(blank)
	own := m.Namespace == "other" && m.NamespaceUID == "2" && m.MAC == blank.MAC && len(m.MachineID) == 32 && m.Controller == "" && !m.Template
	if !own || !m.Memory.NeedsIdentity || m.Memory.FirstMAC != source.Machine.MAC {
		t.Errorf("%+v", m)
	}
}
