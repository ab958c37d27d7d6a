// Package checkpoint keeps earlier states of a VM in the registry, each under a name.
//
// A checkpoint is one snapshot of the VM and one of each stored volume, all under a tag of its own. So removing one never
// harms another. The cluster has an object for each, which is also how one is asked for. That object names every
// repository before anything is pushed there, and says that the checkpoint is taken only once the registry has all of it.
package checkpoint

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot"
)

// ErrGone means that the cluster has no such checkpoint, or is deleting it.
var ErrGone = errors.New("there is no such checkpoint")

// Kind says who has asked for a checkpoint.
type Kind string

const (
	// Named is that of a checkpoint which stays until someone deletes it.
	Named Kind = ""
	// Scheduled checkpoints are deleted when enough newer ones exist.
	Scheduled Kind = "scheduled"
	// Undo is that of the state which a rollback has replaced. It stays as a Named one does.
	Undo Kind = "undo"
	// ForFork is that of a checkpoint which lasts only until a fork on another node has started from it.
	ForFork Kind = "fork"
)

// Checkpoint is what the cluster knows of one.
type Checkpoint struct {
	Namespace, Name, UID string
	// Pod is the name of the pod whose VM it is of.
	Pod  string
	Kind Kind
	// Owner, unless zero, is the controller that it goes with, in place of the pod that asks. Only Ask reads it.
	Owner spec.Controller
	Status
}

// Status is what a node says of a checkpoint.
type Status struct {
	VM   string
	Node string
	// Repositories are the names in the registry that may have its tag, and PullSecrets those of its pod. The VM's own name comes first.
	Repositories []string
	PullSecrets  []string
	// Message says why the last attempt has failed. If Refused is true, there will be no other.
	Message string
	Refused bool

	// The rest is set once the checkpoint has been taken. Snapshot is the ID of the VM's.
	Snapshot string
	Time     time.Time
	// MAC tells the VM from others of its name. Image is what a pod must name for a container guest to go on as it is.
	MAC, Image string
	// Bytes is the size in the registry, including what it shares with others.
	Bytes int64
}

// Taken reports whether the registry has had all of the checkpoint.
func (s Status) Taken() bool { return s.Snapshot != "" }

// Tag is the checkpoint's tag in each of its repositories.
func (c Checkpoint) Tag() string { return "checkpoint-" + c.UID }

// Catalog is the cluster's list of checkpoints. It uses no cache. A node may change a checkpoint only for a pod of its own.
type Catalog interface {
	// Get returns ErrGone only if the API server itself has said so.
	Get(ctx context.Context, namespace, name string) (Checkpoint, error)
	// List returns the checkpoints of a VM name that a node has begun.
	List(ctx context.Context, vm spec.Name) ([]Checkpoint, error)
	// Ask creates a checkpoint, or returns the one that has its name. Until it is taken, it goes with the pod that has asked.
	// One that is ForFork always does.
	Ask(ctx context.Context, by spec.Pod, c Checkpoint) (Checkpoint, error)
	// Save stores the status, or returns ErrGone. From then on, the checkpoint outlasts its tags. It does nothing to one that has been taken.
	Save(ctx context.Context, by spec.Pod, c Checkpoint) error
	Delete(ctx context.Context, by spec.Pod, c Checkpoint) error
}

// NameFor returns a name for a checkpoint that a node asks for. The same causes give the same name.
func NameFor(pod, word string, causes ...string) string {
	sum := sha256.Sum256([]byte(strings.Join(causes, "\n")))
	return fmt.Sprintf("%s.%s-%.4x", strings.TrimRight(fmt.Sprintf("%.200s", pod), ".-"), word, sum)
}

// Open looks up the VM's snapshot in a checkpoint that has been taken.
func Open(ctx context.Context, remote *snapshot.Remote, c Checkpoint) ownership.Tag {
	if !c.Taken() || len(c.Repositories) == 0 {
		return ownership.Tag{Err: snapshot.ErrAbsent}
	}
	return ownership.LookUpSnapshot(ctx, remote.At(c.Tag()), c.Repositories[0], c.Snapshot)
}

// Verify reads all of a checkpoint that has been taken.
func Verify(ctx context.Context, remote *snapshot.Remote, c Checkpoint) error {
	remote = remote.At(c.Tag())
	for _, repository := range c.Repositories {
		stored, err := remote.Lookup(ctx, repository, "")
		if err == nil {
			err = remote.Verify(ctx, repository, stored)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Untag removes a checkpoint from the registry. The registry's own garbage collector frees what no other snapshot needs.
func Untag(ctx context.Context, remote *snapshot.Remote, c Checkpoint) error {
	for _, repository := range c.Repositories {
		if err := remote.At(c.Tag()).Remove(ctx, repository); err != nil && !errors.Is(err, snapshot.ErrAbsent) {
			return err
		}
	}
	return nil
}

// UntagIfGone removes the tags of a checkpoint that has been deleted during its push. Whoever has let its object go may
// have looked for them too early. Those of any other are removed when it is deleted.
func UntagIfGone(ctx context.Context, catalog Catalog, remote *snapshot.Remote, namespace string, tags state.CheckpointTags) error {
	if c, err := catalog.Get(ctx, namespace, tags.Name); c.UID == tags.UID || err != nil && !errors.Is(err, ErrGone) {
		return lifecycle.Because(lifecycle.Cluster, err)
	}
	return lifecycle.Because(lifecycle.Registry, Untag(ctx, remote, Checkpoint{UID: tags.UID, Status: Status{Repositories: tags.Repositories}}))
}

// newestFirst returns the checkpoints that have been taken.
func newestFirst(all []Checkpoint) []Checkpoint {
	all = slices.DeleteFunc(all, func(c Checkpoint) bool { return !c.Taken() })
	slices.SortStableFunc(all, func(a, b Checkpoint) int { return b.Time.Compare(a.Time) })
	return all
}

// Expire deletes all but the newest of a VM's scheduled checkpoints. It keeps the one that has just been taken, whatever the
// clocks say. It also keeps the last one of the VM that had the name before, since that may have been deleted by mistake.
func Expire(ctx context.Context, catalog Catalog, by spec.Pod, newest Checkpoint, keep int) error {
	all, err := catalog.List(ctx, spec.Name{Namespace: newest.Namespace, VM: newest.VM})
	older := slices.DeleteFunc(newestFirst(all), func(c Checkpoint) bool { return c.Kind != Scheduled || c.UID == newest.UID })
	if n := slices.IndexFunc(older, func(c Checkpoint) bool { return c.MAC != newest.MAC }); n >= 0 {
		older = slices.Delete(older, n, n+1)
	}
	for _, c := range older[min(max(keep-1, 0), len(older)):] {
		err = errors.Join(err, catalog.Delete(ctx, by, c))
	}
	return err
}

// Newest returns the newest snapshot that the registry has of an entry's VM, which is a checkpoint or else the one under its tag.
// Whatever the holder has pushed counts before anything else, so that no two nodes' clocks are compared if that can be helped.
func Newest(ctx context.Context, catalog Catalog, remote *snapshot.Remote, vm spec.Name, e ownership.Entry, tagged ownership.Tag) (ownership.Tag, error) {
	all, err := catalog.List(ctx, vm)
	if err != nil {
		return tagged, lifecycle.Because(lifecycle.Cluster, err)
	}
	newest := tagged
	if newest.Readable() && newest.Writer != e.Machine && newest.Machine.MAC != e.MAC {
		newest.Err = snapshot.ErrAbsent
	}
	for _, c := range newestFirst(all) {
		held := newest.Readable() && newest.Writer == e.Machine
		// Of two with the same state, the tag is the one that the volumes' own tags belong with.
		if held && !c.Time.After(newest.Created) || newest.Readable() && c.Time.Equal(newest.Created) {
			break
		}
		switch one := Open(ctx, remote, c); {
		case one.Absent():
		case !one.Readable():
			return one, one.Failure()
		case one.Writer == e.Machine:
			return one, nil
		case !held && one.Machine.MAC == e.MAC && (!newest.Readable() || one.Created.After(newest.Created)):
			newest = one
		}
	}
	return newest, nil
}
