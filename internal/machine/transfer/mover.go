package transfer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"

	"github.com/torpor/torpor/internal/base/units"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/gc"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot"
)

// Mover moves the snapshots of one VM or volume between the node and the registry.
type Mover struct {
	// Upkeep also gives access to the owner, the store and the metrics.
	*gc.Upkeep
	// Keychains returns the credentials for a pod.
	Keychains func(spec.Intent) []authn.Keychain
	// Bases is the snapshot.Caller's function of that name.
	Bases func(snapshot.Snapshot) []snapshot.Base
	// Show is given a description of a transfer's progress now and then, and the empty text at its end.
	Show func(string)
}

// Run has the registry do work for the pod, shows the progress meanwhile, and returns how far it came.
func (m Mover) Run(in spec.Intent, work func(*snapshot.Remote) error) (snapshot.Progress, error) {
	return WithProgress(m.Show, func(report func(snapshot.Progress)) error {
		return work(m.Owner.Store.Remote.For(snapshot.Caller{Keychains: m.Keychains(in), Progress: report, Bases: m.Bases}))
	})
}

// Index brings the page index up to date, which also shows whether files that were written to are still the snapshot.
func (m Mover) Index(ctx context.Context) error {
	defer m.Grown.Notify()
	_, err := WithProgress(m.Show, func(report func(snapshot.Progress)) error {
		return snapshot.Index(ctx, m.Owner.Store.Dir().Data(), report)
	})
	return err
}

// Push sends a snapshot that is its name's newest, to a repository that the Lease has reserved. It returns a description of that.
func (m Mover) Push(ctx context.Context, in spec.Intent) (summary string, err error) {
	began, store := time.Now(), m.Owner.Store
	if err := m.PrepareToPush(ctx, in); err != nil {
		return "", err
	}
	r := store.Record()
	var stored snapshot.Stored
	var unconfirmed error
	lineage := r.Lineage()
	lineage.Confirm = func(ctx context.Context) error {
		unconfirmed = m.Owner.CheckNotSuperseded(ctx, r)
		return unconfirmed
	}
	done, err := m.Run(in, func(remote *snapshot.Remote) (err error) {
		stored, err = remote.Push(ctx, r.Repository(), store.Dir().Data(), lineage)
		return err
	})
	took := time.Since(began)
	m.Metrics.Changed(done.Read, done.Changed)
	if err != nil {
		m.Metrics.Transferred("push", done.Moved)
		if errors.Is(err, snapshot.ErrConflict) {
			return "", m.Owner.SettleConflict(ctx, in, err)
		}
		return "", cmp.Or(unconfirmed, Failed(err))
	}
	m.Metrics.Pushed(in.Pod.Namespace, took, done.Moved)
	m.Metrics.Logical("push", stored.DataBytes)

	r.SetPushed(store.Remote, stored)
	if err := errors.Join(store.Save(r), os.RemoveAll(store.Dir().File(state.DisownedMarker))); err != nil {
		return "", err
	}
	m.Grown.Notify()
	return fmt.Sprintf("%s holds the snapshot after %s: of %s, %s was read, %s had changed, and %s was sent",
		r.Snapshot.Reference, took.Round(time.Millisecond), units.Bytes(stored.DataBytes), units.Bytes(done.Read), units.Bytes(done.Changed), units.Bytes(done.Moved)), nil
}

// PrepareToPush fails unless the VM has its name's newest state, and its repository is its own.
func (m Mover) PrepareToPush(ctx context.Context, in spec.Intent) error {
	slot, err := m.Owner.Sync(ctx, in)
	if err != nil {
		return err
	}
	if !m.Owner.Status().Standing.HasNewest() {
		return lifecycle.ErrStartOver
	}
	if r := m.Owner.Store.Record(); r.Stage == lifecycle.Saved && r.Snapshot.Untagged {
		if err := m.DiscardIfSetDeleted(ctx, in, slot); err != nil {
			return err
		}
	}
	return m.Owner.ReserveRepository(ctx, in, slot)
}

// Missing is the error of a pull whose snapshot is not in the registry.
type Missing struct {
	// Entry is the name's. Node, unless empty, has a copy, and has been asked to push that again.
	Entry ownership.Entry
	Node  string
}

func (Missing) Error() string { return "the registry does not have the snapshot" }

// Pull fetches exactly the snapshot that the record names, and never an older one. The node must have a registry.
func (m Mover) Pull(ctx context.Context, in spec.Intent, lazy Lazy) error {
	began, o, store := time.Now(), m.Owner, m.Owner.Store
	slot, err := o.Sync(ctx, in)
	if err != nil {
		return err
	}
	if o.Status().Standing == lifecycle.GivenUp {
		return ownership.ErrDiscarded
	}
	r, found := store.Record(), o.FindSnapshot(ctx, in, slot.Entry)
	if found.Absent() {
		o.AskForRecheck(ctx, slot)
		missing := Missing{Entry: slot.Entry}
		if slot.Snapshot == r.Snapshot.ID {
			missing.Node = slot.NodeWithNewest(o.Node)
		}
		return missing
	}

	var done snapshot.Progress
	var partly bool
	err = found.Err
	if err == nil {
		done, err = m.Run(in, func(remote *snapshot.Remote) (err error) {
			partly, err = m.Lazily(ctx, in, remote, state.Pin{Repository: found.Repository, Tag: state.WakeTag, Snapshot: found.ID}, found.Stored, lazy)
			if partly || err != nil {
				return err
			}
			return remote.Pull(ctx, found.Repository, found.Stored, store.Dir().Data())
		})
	}
	if err != nil {
		m.Metrics.Transferred("pull", done.Moved)
		return m.pullFailed(ctx, slot, found, err)
	}
	if local := store.Files().Err; errors.Is(local, snapshot.ErrUnreadable) {
		o.Events.Warning(in.Pod, "LocalCopyDamaged", "the registry's copy replaces the node's: %v", local)
	}
	// A lazy pull is counted once it is whole.
	if !partly {
		m.Metrics.Pulled(time.Since(began), done.Moved)
	}
	m.Metrics.Logical("pull", found.DataBytes)
	r = store.Record()
	r.SetRepository(found.Repository)
	r.SetPushed(store.Remote, found.Stored)
	return store.Save(r)
}

func (m Mover) pullFailed(ctx context.Context, slot ownership.Slot, found ownership.Tag, err error) error {
	switch {
	case errors.Is(err, snapshot.ErrDamaged):
		m.Owner.AskForRecheck(ctx, slot)
	case errors.Is(err, snapshot.ErrUnreadable):
		return state.Unusable(err)
	case errors.Is(err, syscall.ENOSPC) && !gc.CouldFit(m.Owner.Store.Root, found.DataBytes):
		return lifecycle.Because(lifecycle.Storage, fmt.Errorf("the snapshot's %s would not fit even without the node's spare copies", units.Bytes(found.DataBytes)))
	}
	return Failed(err)
}
