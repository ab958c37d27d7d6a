package state

import (
	"errors"
	"log/slog"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
)

// Hooks are the points at which a test may hold up or crash the daemon. Either may be nil.
type Hooks struct {
	BeforeWrite, AfterWrite func(Record)
}

// Files is what the last look at a Saved VM's data directory found.
type Files struct {
	// Err is nil if the files are the snapshot that the record names.
	Err  error
	Seal snapshot.Seal
	// Damaged is true if there are files, and they are not the snapshot as it was saved.
	Damaged bool
	// Partial is true if the files lack pages. It is looked for in every stage.
	Partial bool
	// Disowned and Discarded are true if a command has left the marker of that name.
	Disowned, Discarded bool
}

// Store holds the record of the VM that one worker serves. Only that worker's goroutine uses it.
type Store struct {
	Root Root
	// Remote is nil if the node has no registry.
	Remote *snapshot.Remote
	Log    *slog.Logger
	Hooks  Hooks
	// Changed, unless nil, is called after each change of the record.
	Changed func()

	record Record
	files  Files
}

// Record returns the current record. Its stage is None if there is no VM.
func (s *Store) Record() Record { return s.record }

// Dir returns the VM's directory.
func (s *Store) Dir() Dir { return s.Root.Dir(s.record.ID) }

// Files returns what Inspect last found.
func (s *Store) Files() Files { return s.files }

// Pushed reports whether the record's snapshot is believed to be in the registry that the node uses now.
func (s *Store) Pushed() bool {
	return s.Remote != nil && !s.files.Disowned && s.record.Snapshot.Reference == s.Remote.Reference(s.record.Repository())
}

// Inspect looks at the data directory.
func (s *Store) Inspect() {
	s.files = Files{Err: snapshot.ErrAbsent, Seal: snapshot.Unsealed, Partial: s.record.Stage != lifecycle.None && snapshot.IsPartial(s.Dir().Data())}
	if s.record.Stage != lifecycle.Saved {
		return
	}
	dir, files := s.Dir(), &s.files
	_, files.Seal, files.Err = dir.OpenSnapshot(s.record)
	files.Disowned = dir.Marked(DisownedMarker)
	files.Discarded = files.Disowned && dir.Marked(DiscardedMarker)
	files.Damaged = errors.Is(files.Err, snapshot.ErrUnreadable) || errors.Is(files.Err, snapshot.ErrAbsent) && dir.HasRemains()
}

// CheckSnapshot says why the VM's files are not, right now, the snapshot that its record names.
func (s *Store) CheckSnapshot() error {
	_, _, err := s.Dir().OpenSnapshot(s.record)
	return err
}

// Replace switches to the record of another VM, or to the zero record. It writes nothing.
func (s *Store) Replace(r Record, files Files) {
	s.files = files
	s.set(r)
}

// Create stores the first record of a VM, whose directory must exist.
func (s *Store) Create(r Record) error {
	if err := lifecycle.CheckTransition(lifecycle.None, r.Stage); err != nil {
		return err
	}
	return s.write(r)
}

// Save stores the record, and then makes it the current one. The stage stays as it is.
func (s *Store) Save(r Record) error {
	r.Stage = s.record.Stage
	return s.write(r)
}

// SaveElsewhere stores the record of a VM that is about to pass to another worker, and does not make it the current one.
func (s *Store) SaveElsewhere(r Record) error {
	r.Stage = s.record.Stage
	return durable.Write(s.Dir().Record(), r)
}

// Note is Save for a change that must take effect even on a full disk.
func (s *Store) Note(r Record) {
	if err := s.Save(r); err != nil {
		s.Log.Warn("cannot store a VM's record", "vm", r.Name, "error", err)
		s.Remember(r)
	}
}

// Remember makes the record the current one, and leaves it to be stored with the next change. The stage stays as it is.
func (s *Store) Remember(r Record) {
	r.Stage = s.record.Stage
	s.set(r)
}

// Advance stores the record with a new stage, if that may follow the current one.
func (s *Store) Advance(r Record, to lifecycle.Stage) error { return s.advance(r, to, s.write) }

// AdvanceAnyway is Advance for a stage that must take effect even on a full disk, as when it frees space.
func (s *Store) AdvanceAnyway(r Record, to lifecycle.Stage) error {
	return s.advance(r, to, func(r Record) error {
		if err := s.write(r); err != nil {
			s.Log.Warn("cannot store a VM's record", "vm", r.Name, "error", err)
			s.set(r)
		}
		return nil
	})
}

// AdvanceToSnapshot is Advance for a guest that has just been saved. A write that reached the
// disk in spite of an error counts, because the guest must not run on once the record is there.
func (s *Store) AdvanceToSnapshot(r Record, to lifecycle.Stage) error {
	return s.advance(r, to, func(r Record) error {
		err := s.write(r)
		if err == nil {
			return nil
		}
		if stored, unread := s.Dir().ReadRecord(); unread != nil || stored.Snapshot != r.Snapshot {
			return err
		}
		s.set(r)
		return nil
	})
}

// advance is the only place where the stage of a VM changes.
func (s *Store) advance(r Record, to lifecycle.Stage, write func(Record) error) error {
	if err := lifecycle.CheckTransition(s.record.Stage, to); err != nil {
		return err
	}
	r.Stage = to
	return write(r)
}

func (s *Store) write(r Record) error {
	if s.Hooks.BeforeWrite != nil {
		s.Hooks.BeforeWrite(r)
	}
	if err := durable.Write(s.Root.Dir(r.ID).Record(), r); err != nil {
		return lifecycle.Because(lifecycle.Storage, err)
	}
	s.set(r)
	if s.Hooks.AfterWrite != nil {
		s.Hooks.AfterWrite(r)
	}
	return nil
}

func (s *Store) set(r Record) {
	s.record = r
	if s.Changed != nil {
		s.Changed()
	}
}
