package volumes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/base/units"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/events"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/internal/machine/transfer"
	"github.com/torpor/torpor/internal/volume"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/snapshot/pager"
)

const (
	// leastBytes holds a file system with a journal.
	leastBytes = 16 << 20
	// leastRoom is the free space that a new volume needs.
	leastRoom = 64 << 20
)

// storedSize rounds a claim's size up to whole MiB.
func storedSize(bytes int64) int64 { return (max(bytes, leastBytes) + 1<<20 - 1) &^ (1<<20 - 1) }

func (m *Manager) attachStored(ctx context.Context, q Request) (capacity int64, err error) {
	name, urgent := spec.StoredName(q.Claim.Volume), true
	if err := m.awaitPush(ctx, name, q); err != nil {
		return 0, err
	}
	m.mu.Lock()
	if v := m.stored[name]; v != nil {
		// A pod that keeps being refused must not keep the volume from being pushed.
		urgent, err = !v.refused, m.checkUsers(q, v.published.Record.Users)
	}
	m.mu.Unlock()
	if err != nil {
		return 0, err
	}
	unlock, err := m.lock(ctx, name, urgent)
	if err != nil {
		return 0, err
	}
	defer unlock()
	v := m.find(name)
	if v == nil {
		v = m.create(name)
	}
	err = v.attach(ctx, q)
	v.inspect()
	m.mu.Lock()
	defer m.mu.Unlock()
	v.refused = err != nil
	return min(q.Claim.Capacity, v.published.Record.Machine.Size.DiskBytes), err
}

// awaitPush gives one attempt to the push of what another pod has written. A volume that passes from pod to pod on one
// node would otherwise never reach the registry.
func (m *Manager) awaitPush(ctx context.Context, name spec.Name, q Request) error {
	defer q.Show("")
	for {
		var p published
		m.mu.Lock()
		if v := m.stored[name]; v != nil {
			p = v.published
		}
		changed := m.changed
		m.mu.Unlock()
		if p.Record.Pod == q.Pod || !isToBePushed(p.Known) || p.Pushed || p.problem != nil {
			return nil
		}
		q.Show(p.progress)
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// attach brings the volume's newest state to the node. A VM that is to write becomes its user only once the Lease says
// that no other node has that state.
func (v *stored) attach(ctx context.Context, q Request) error {
	if err := cmp.Or(v.m.checkUsers(q, v.store.Record().Users), v.tidy(ctx)); err != nil {
		return err
	}
	in, err := v.intentFor(ctx, q)
	if err != nil {
		return err
	}
	if err := v.claim(ctx, in); err != nil {
		return err
	}
	unlock, err := v.store.Dir().Lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	if !v.store.Record().Used() {
		if err := v.makeEmpty(ctx, in); err != nil {
			return err
		}
	}
	if r := v.store.Record(); q.Snapshot != "" && q.Snapshot != r.Machine.SavedWith && q.Saved.Seen != r.Snapshot.ID {
		return ErrChanged
	}
	if err := v.fetch(ctx, in, q); err != nil {
		return err
	}
	if !q.Claim.ReadOnly {
		if err := v.owner.Take(ctx, in); err != nil {
			return err
		}
	}
	if err := v.formatIfEmpty(ctx, q); err != nil {
		return err
	}
	r := v.store.Record()
	r.Users = append(slices.Clip(r.Users), q.user())
	return v.store.Save(r)
}

// intentFor puts a request in the terms of package ownership.
func (v *stored) intentFor(ctx context.Context, q Request) (spec.Intent, error) {
	c := q.Claim
	in := spec.Intent{Pod: q.Pod, Want: lifecycle.Run, Spec: spec.VM{Name: v.name.VM, PullSecrets: q.PullSecrets, Size: spec.Size{DiskBytes: storedSize(c.Capacity)}}}
	if !v.store.Record().Used() {
		if err := v.checkFits(in.Spec.Size.DiskBytes); err != nil {
			return in, err
		}
	}
	if c.Loss == spec.AwaitState || len(c.LostCopy) < ownership.LostCopyDigits {
		return in, nil
	}
	// An annotation that stays on the claim says nothing of a later loss.
	slot, err := ownership.ReadVolume(ctx, v.m.Cluster, v.name)
	if strings.HasPrefix(slot.Machine, c.LostCopy) && !v.hasNewest(slot.Entry) {
		in.Spec.Loss = c.Loss
	}
	return in, err
}

func (v *stored) hasNewest(e ownership.Entry) bool {
	return v.store.Files().Err == nil && e.HasNewestOn(v.store.Record())
}

func (v *stored) checkFits(bytes int64) error {
	size, _, err := sparse.Space(string(v.m.Root))
	if err == nil && bytes > min(size, spec.MaxDisk) {
		err = lifecycle.Because(lifecycle.VolumeUnavailable, fmt.Errorf(
			"its %s are too large for the node, whose disk holds a volume of up to %s", units.Bytes(bytes), units.Bytes(min(size, spec.MaxDisk))))
	}
	return err
}

// claim makes the record that of the volume's newest state, or that of an empty volume if it is proven that there is none.
func (v *stored) claim(ctx context.Context, in spec.Intent) error {
	claim, err := v.owner.Resolve(ctx, in, localCopies{v.m})
	if err != nil {
		return err
	}
	// The directory comes before the Lease, so that the copy is not taken for one that the node has lost.
	dir := v.m.Root.Dir(claim.Record.ID)
	err = cmp.Or(os.MkdirAll(string(dir), 0o700), durable.Sync(string(v.m.Root)))
	if err == nil {
		err = claim.Commit(ctx, func(r state.Record) error { return v.storeClaimed(ctx, r) })
	}
	if err != nil && dir != v.store.Dir() {
		_ = os.RemoveAll(string(dir)) // The next attempt has another ID, and the next start of the daemon tries again.
	}
	return err
}

func (v *stored) storeClaimed(ctx context.Context, r state.Record) error {
	v.upkeep.Reset()
	kept := v.store.Record()
	if kept.ID == r.ID {
		return v.store.Save(r)
	}
	if kept.Stage != lifecycle.None {
		kept.Displaced = true
		if err := v.handOff(ctx, kept); err != nil {
			return err
		}
	}
	return v.store.Create(r)
}

// makeEmpty gives a new volume its file and its first snapshot.
func (v *stored) makeEmpty(ctx context.Context, in spec.Intent) error {
	dir := v.store.Dir()
	err := cmp.Or(sparse.Fits(string(dir), leastRoom), os.MkdirAll(dir.Data(), 0o700))
	if err == nil {
		err = sparse.Create(dir.File(state.DiskFile), v.store.Record().Machine.Size.DiskBytes, func(*os.File) error { return nil })
	}
	if err := cmp.Or(err, durable.Sync(dir.Data())); err != nil {
		return err
	}
	if err := v.owner.Take(ctx, in); err != nil {
		return err
	}
	if err := v.open(); err != nil {
		return err
	}
	return v.commit(v.store.Record(), "")
}

// fetch makes sure that the node's files are the snapshot that the record names. They may lack pages only for a guest
// that resumes and is their one user, since the node itself reads the volume of one that boots.
func (v *stored) fetch(ctx context.Context, in spec.Intent, q Request) error {
	v.store.Inspect()
	mover := v.mover(q.Show)
	var lazy transfer.Lazy
	if q.Snapshot != "" && !q.Claim.ReadOnly && v.m.CheckLazy != nil {
		lazy = transfer.Lazy{Paged: pagedFiles.Names(), Obstacle: v.m.CheckLazy()}
	}
	switch files := v.store.Files(); {
	case files.Err == nil && files.Partial && (lazy.Paged == nil || lazy.Obstacle != nil):
		return cmp.Or(v.complete(ctx, mover, in), lifecycle.ErrStartOver)
	case files.Err == nil && files.Seal == snapshot.Touched:
		return mover.Index(ctx)
	case files.Err == nil, state.Unsure(files.Err):
		return files.Err
	case v.m.Remote == nil:
		return lifecycle.ErrStartOver // The next claim says what can be done.
	}
	err := v.m.Transfers.Run(ctx, lifecycle.Pull, "", func() error { return mover.Pull(ctx, in, lazy) })
	if missing, is := errors.AsType[transfer.Missing](err); is {
		where := "was only in the registry, which no longer has it"
		if missing.Node != "" {
			where = fmt.Sprintf("is on the node %.253s, and not in the registry", missing.Node)
		}
		return ownership.VolumeOutOfReach(where, missing.Entry, time.Time{})
	}
	v.store.Inspect()
	return err
}

var pagedFiles = pager.Files{Others: []string{state.DiskFile}}

// complete fetches what the files of a volume that no guest uses still lack.
func (v *stored) complete(ctx context.Context, mover transfer.Mover, in spec.Intent) error {
	if v.m.Remote == nil {
		return lifecycle.Because(lifecycle.VolumeUnavailable, fmt.Errorf("%w, and the node has no registry", snapshot.ErrPartial))
	}
	return mover.Fetch(ctx, in, false)
}

func (v *stored) formatIfEmpty(ctx context.Context, q Request) error {
	path := v.store.Dir().File(state.DiskFile)
	if due, err := needsFormat(ctx, q, path); err != nil || !due {
		return err
	}
	if err := v.open(); err != nil {
		return err
	}
	if err := v.m.format(ctx, q, path); err != nil {
		return err
	}
	return v.commit(v.store.Record(), "")
}

// needsFormat reports whether a guest that is about to boot expects a file system, and the volume is certainly empty.
func needsFormat(ctx context.Context, q Request, path string) (bool, error) {
	if !q.Claim.NeedsFileSystem() || q.Snapshot != "" {
		return false, nil
	}
	empty, err := volume.IsEmpty(ctx, path)
	if kind := q.Claim.FileSystem; empty && kind != "" && kind != "ext4" {
		return false, lifecycle.Because(lifecycle.InvalidPod, fmt.Errorf("its volume is empty and has the fsType %.40q, but the node makes only ext4", kind))
	}
	return empty, err
}

func (m *Manager) format(ctx context.Context, q Request, path string) error {
	err := volume.Format(ctx, path)
	if err == nil {
		m.Event(q.Pod, events.Event{Reason: "Formatted", Message: fmt.Sprintf("the claim %s was empty, and now has an ext4 file system", q.Claim.Name)})
	}
	return err
}

// open must succeed before anything writes to the volume, whose files are then no longer a snapshot.
func (v *stored) open() error {
	if r := v.store.Record(); r.Stage != lifecycle.Live {
		r.Launched, r.Machine.SavedWith = time.Now(), ""
		if err := v.store.Advance(r, lifecycle.Live); err != nil {
			return err
		}
	}
	data := v.store.Dir().Data()
	return cmp.Or(snapshot.Unseal(data), snapshot.Revoke(data))
}

// commit makes the files of an open volume a snapshot, and stores r with that. SavedWith is the machine's field of that name.
func (v *stored) commit(r state.Record, savedWith string) error {
	r.Machine.SavedWith = savedWith
	saved, err := snapshot.Commit(v.store.Dir().Data(), r.ID, r.Machine.Encode(), r.Machine.Files())
	if errors.Is(err, os.ErrNotExist) {
		// Someone has removed the file. The volume is then as one whose only copy is lost, and its VM need not wait.
		saved.ID, err = "lost-"+r.ID, nil
	}
	if err != nil {
		return err
	}
	r.Snapshot = state.Snapshot{ID: saved.ID}
	r.Saves++
	defer v.store.Inspect()
	return v.store.AdvanceToSnapshot(r, lifecycle.Saved)
}

func (v *stored) detach(user, saved string) error {
	r := v.store.Record()
	if _, uses := userOf(r, user); !uses {
		return lifecycle.ErrStartOver // The copy has just passed to another name.
	}
	r.Users = slices.DeleteFunc(slices.Clone(r.Users), func(u state.User) bool { return u.VM == user })
	if r.Stage == lifecycle.Live {
		return v.commit(r, saved)
	}
	return v.store.Save(r)
}

// grow returns the volume's size, which is never less than before.
func (v *stored) grow(bytes int64) (int64, error) {
	r := v.store.Record()
	if bytes > r.Machine.Size.DiskBytes {
		r.Machine.Size.DiskBytes = bytes
		if err := v.checkFits(bytes); err != nil {
			return 0, err
		}
		if err := v.store.Save(r); err != nil {
			return 0, err
		}
	}
	return r.Machine.Size.DiskBytes, os.Truncate(v.store.Dir().File(state.DiskFile), r.Machine.Size.DiskBytes)
}

// localCopies implements ownership.LocalVMs.
type localCopies struct{ m *Manager }

// Recover finds nothing, since a copy is displaced only by one that has newer state.
func (localCopies) Recover(ownership.Entry) error { return nil }

func (l localCopies) DescribeMissing(id string) string { return l.m.Damaged.DescribeMissing(id) }

func (localCopies) OtherNamespaceUses(string) bool { return false }

func (localCopies) Newest(_ context.Context, _ spec.Intent, _ ownership.Entry, tagged ownership.Tag) (ownership.Tag, error) {
	return tagged, nil
}
