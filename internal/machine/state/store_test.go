package state

import (
	"log/slog"
	"os"
	"strings"
	"testing"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/test/testenv"
)

func newStore(t *testing.T) *Store {
	in := spec.Intent{Pod: spec.Pod{UID: "a", Namespace: "team"}, Spec: spec.VM{Name: "desk", Size: spec.Size{CPUs: 1, MemoryBytes: spec.MinMemory}}}
	r := NewRecord(in)
	r.Pod = in.Pod
	s := &Store{Root: Root(t.TempDir()), Log: slog.New(slog.DiscardHandler)}
	testenv.Must(t, os.Mkdir(string(s.Root.Dir(r.ID)), 0o700))
	testenv.Must(t, s.Create(r))
	return s
}

func wantStages(t *testing.T, s *Store, current, stored lifecycle.Stage) {
	t.Helper()
	if onDisk := testenv.Value(s.Dir().ReadRecord())(t); s.Record().Stage != current || onDisk.Stage != stored {
		t.Errorf("the stage is %q, and %q on disk; want %q and %q", s.Record().Stage, onDisk.Stage, current, stored)
	}
}

func TestOnlyAnAllowedTransitionChangesTheStage(t *testing.T) {
	s := newStore(t)
	r := s.Record()
	r.Stage = lifecycle.Live
	testenv.Must(t, s.Save(r))
	s.Note(r)
	s.Remember(r)
	wantStages(t, s, lifecycle.Blank, lifecycle.Blank)
	if s.Advance(r, lifecycle.Parting) == nil || s.AdvanceAnyway(r, lifecycle.Parting) == nil || s.Create(r) == nil {
		t.Error("a transition that is not allowed has succeeded")
	}
	testenv.Must(t, s.Advance(r, lifecycle.Cold))
	wantStages(t, s, lifecycle.Cold, lifecycle.Cold)
}

func TestAStageThatCannotBeStoredCountsOnlyIfItMust(t *testing.T) {
	s := newStore(t)
	s.Hooks.BeforeWrite = func(Record) { testenv.Must(t, os.Mkdir(s.Dir().Record()+".tmp", 0o700)) }
	if err := s.Advance(s.Record(), lifecycle.Cold); err == nil {
		t.Error("the write has not failed")
	}
	wantStages(t, s, lifecycle.Blank, lifecycle.Blank)
	testenv.Must(t, s.AdvanceAnyway(s.Record(), lifecycle.Discarded))
	wantStages(t, s, lifecycle.Discarded, lifecycle.Blank)
}

func TestARecordOfAnotherVersionIsRefusedAndKept(t *testing.T) {
	for version, says := range map[string]string{"1": "format version 1", "3": "newer release"} {
		s := newStore(t)
		text := string(testenv.Value(os.ReadFile(s.Dir().Record()))(t))
		testenv.Must(t, os.WriteFile(s.Dir().Record(), []byte(strings.Replace(text, `"version": 2`, `"version": `+version, 1)), 0o600))
		records, unreadable, err := s.Root.Load()
		id := s.Record().ID
		if why := unreadable[id]; err != nil || len(records) > 0 || why == nil || !strings.Contains(why.Error(), says) || !s.Root.Has(id) {
			t.Errorf("version %s: %d records, %v, %v", version, len(records), why, err)
		}
	}
}
