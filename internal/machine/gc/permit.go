// Package gc removes from a node what is no longer needed, and never the last copy of a VM.
//
// Copy.MayGo is the only judge of whether a VM's files may be removed. Around it are the disk
// budget, the checks that keep a saved VM's copy in the registry whole, the pruning of Leases,
// and the VMs whose records are damaged.
package gc

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot"
)

// ErrMayBeOnlyCopy is why a copy stays on its node.
var ErrMayBeOnlyCopy = errors.New("it may be the only copy")

// errNotTagged means that the registry has answered, and its tag does not name the snapshot.
var errNotTagged = errors.New("the tag names another snapshot")

// Grounds are what a caller knows in favour of removing a copy.
type Grounds struct {
	// GivenUp is true if someone has discarded the VM's state on purpose.
	GivenUp bool
	// Descendant is the name's entry, if the VM has run past this copy on another node.
	Descendant ownership.Entry
}

// Permit is proof that MayGo has allowed the removal of one copy. The zero value allows nothing.
type Permit struct {
	id       string
	stage    lifecycle.Stage
	snapshot state.Snapshot
	// disowned is whether the registry's copy had been disowned when the permit was given.
	disowned bool
	// givenUp is true if the VM's state ends with this copy.
	givenUp bool
}

// Covers reports whether the permit is for this VM, and nothing that it rests on has changed since.
func (p Permit) Covers(r state.Record, files state.Files) bool {
	sameCopy := p.id != "" && p.id == r.ID && p.stage == r.Stage && p.snapshot == r.Snapshot
	return sameCopy && (p.disowned || !files.Disowned)
}

// Discard moves the store's VM to the stage Discarded, in which its worker erases it. It takes
// effect even if the record cannot be written, because erasing is what frees a full disk.
func (p Permit) Discard(store *state.Store) error {
	r := store.Record()
	if !p.givenUp && !p.Covers(r, store.Files()) || p.id != r.ID {
		return ErrMayBeOnlyCopy
	}
	r.Retire = p.givenUp && (r.Snapshot.ID != "" || r.Parent != "")
	store.Dir().FreeHeadroom()
	return store.AdvanceAnyway(r, lifecycle.Discarded)
}

// MayGo returns a permit if the copy holds no state, if its state is given up, or if a copy at least as
// new has been read and verified: by the node that runs the VM now, or here and now in the registry.
// Otherwise it returns ErrMayBeOnlyCopy. The remote may be nil.
func (c Copy) MayGo(ctx context.Context, remote *snapshot.Remote, g Grounds) (Permit, error) {
	// The registry must have the snapshot with this ID under the tag of this repository.
	repository, id := c.Name, c.ID
	if g.Descendant.Exists() {
		repository, id = cmp.Or(g.Descendant.Repository, repository), g.Descendant.Snapshot
	} else if remote != nil && c.Pushed != remote.Reference(c.Name) {
		id = ""
	}
	var err error
	switch lifecycle.Retain(lifecycle.CopyFacts{
		GivenUp: g.GivenUp, Used: c.record.Used(), Hibernated: c.Saved, HasFiles: c.Saved && c.hasFiles(),
		RunsElsewhere: g.Descendant.Held() && g.Descendant.Snapshot == "" && g.Descendant.Pulling == "", InRegistry: remote != nil && id != "",
	}) {
	case lifecycle.KeepActive:
		err = errors.New("it is not hibernated")
	case lifecycle.KeepOnlyCopy:
		err = errors.New("it is still to be pushed to this registry")
	case lifecycle.RemoveIfVerified:
		err = verifyTag(ctx, remote, repository, id)
	case lifecycle.RemoveFreely:
	}
	if err != nil {
		return Permit{}, fmt.Errorf("%w: %w", ErrMayBeOnlyCopy, err)
	}
	return Permit{id: c.record.ID, stage: c.record.Stage, snapshot: c.record.Snapshot, disowned: c.disowned, givenUp: g.GivenUp || !c.record.Used()}, nil
}

// verifyTag reads the whole snapshot. A manifest without a tag is not enough, since the registry may collect it.
func verifyTag(ctx context.Context, remote *snapshot.Remote, repository, id string) error {
	held, err := remote.Lookup(ctx, repository, "")
	if held.ID != "" && held.ID != id {
		return fmt.Errorf("%s: %w", remote.Reference(repository), errNotTagged)
	}
	if err != nil {
		return err
	}
	return remote.Verify(ctx, repository, held)
}
