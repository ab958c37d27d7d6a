package machine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
)

// claim gives a pod its VM: the newest state under its VM name, or a blank VM if it is proven that there is none.
func (w *worker) claim(ctx context.Context, in spec.Intent) error {
	if in.Spec.Refusal != "" {
		return lifecycle.Because(lifecycle.InvalidPod, errors.New(in.Spec.Refusal))
	}
	if in.Spec.Discard != "" {
		return w.discardFor(ctx, in)
	}
	claim, err := w.owner.Resolve(ctx, in, localVMs{w})
	if err != nil {
		return err
	}
	dir := w.node.root.Dir(claim.Record.ID)
	if err := w.commitClaim(ctx, claim, dir); err != nil {
		if dir != w.dir() {
			_ = os.RemoveAll(string(dir)) // The next attempt has another ID, and the next start of the daemon tries again.
		}
		return err
	}
	w.node.Metrics.Claimed(claim.Record.Used())
	return nil
}

// discardFor ends a pod that asks for no VM, as one whose claim is refused for good.
func (w *worker) discardFor(ctx context.Context, in spec.Intent) error {
	if err := w.owner.DiscardFor(ctx, in); err != nil {
		return err
	}
	return lifecycle.Because(lifecycle.StateDiscarded, fmt.Errorf("the VM %s has no saved state any more", w.name.VM))
}

func (w *worker) commitClaim(ctx context.Context, claim *ownership.Claim, dir state.Dir) error {
	// The directory comes before the Lease, so that the VM is not taken for one that the node has lost.
	if err := os.MkdirAll(string(dir), 0o700); err != nil {
		return err
	}
	// The logs start over, since a guest tells a new pod what it remembers of its output.
	if err := errors.Join(os.RemoveAll(dir.Logs(guest.Main)), durable.Sync(w.node.Dir)); err != nil {
		return err
	}
	if err := w.node.damaged.Stop(ctx, claim.Mentions); err != nil {
		return err
	}
	return claim.Commit(ctx, w.storeClaimed)
}

// storeClaimed makes r the worker's VM, in place of any other that the node has kept under the name.
func (w *worker) storeClaimed(r state.Record) error {
	w.upkeep.Reset()
	kept := w.record()
	if kept.ID == r.ID {
		return w.store.Save(r)
	}
	if kept.Stage != lifecycle.None {
		if err := w.displace(); err != nil {
			return err
		}
	}
	return w.store.Create(r)
}

// displace makes room for a pod that does not continue the VM which the node has kept under its
// VM name. That VM keeps its place in the Lease, and gets a worker of its own.
func (w *worker) displace() error {
	r := w.record()
	r.Displaced = true
	// The new VM may have the same MAC.
	if err := w.node.Network.Release(r.ID); err != nil {
		return lifecycle.Because(lifecycle.Network, err)
	}
	return w.handOff(r)
}

// setAside keeps a VM whose name has gone on without its state, under a name that no pod can ask for.
func (w *worker) setAside(_ context.Context, in spec.Intent) error {
	r := w.record()
	name := r.Name
	// A pod that stays must not wake with state that is not its name's newest. It loses this VM, and claims the name anew.
	if !in.Want.Leaving() {
		r.Pod.UID += "-" + r.ID
	}
	r = r.SetAside()
	if err := w.handOff(r); err != nil {
		return err
	}
	w.events.Warning(in.Pod, "Superseded", "another VM has taken the name %s, so this one's state is not pushed, and stays on the node as %s", name, r.Name)
	w.node.staleLeases.Notify()
	w.node.grown.Notify()
	return nil
}

// handOff stores a record that calls for another worker, and passes the VM to that.
func (w *worker) handOff(r state.Record) error {
	if err := w.store.SaveElsewhere(r); err != nil {
		return err
	}
	w.node.workers.handOff(w, r)
	return nil
}

// localVMs implements ownership.LocalVMs for one worker.
type localVMs struct{ w *worker }

func (l localVMs) Recover(e ownership.Entry) error {
	if e.Held() && e.Node == l.w.node.Node && l.loadRepaired(e.Machine) {
		return lifecycle.ErrStartOver
	}
	return l.recallDisplaced(e)
}

// loadRepaired takes up the VM with the given ID, if its record has been repaired or moved back.
func (l localVMs) loadRepaired(id string) bool {
	w := l.w
	if w.record().Stage != lifecycle.None || !filepath.IsLocal(id) {
		return false
	}
	r, err := w.node.root.Dir(id).ReadRecord()
	if err != nil || r.ServedName() != w.name || !w.node.workers.addRepaired(w, r) {
		return false
	}
	w.node.damaged.Forget(id)
	return true
}

// recallDisplaced takes back a displaced VM that has the entry's newest state, as after a hand-over.
func (l localVMs) recallDisplaced(e ownership.Entry) error {
	w := l.w
	views := w.node.workers.withRecord(func(_ spec.Name, r *state.Record) bool { return r.Displaced })
	n := slices.IndexFunc(views, func(v *view) bool {
		return v.record.Stage != lifecycle.Discarded && v.files.Err == nil && e.HasNewestOn(v.record)
	})
	vacant := w.record().Stage == lifecycle.None
	switch {
	case n < 0:
		return nil
	case vacant && w.node.workers.takeOver(w, views[n].name):
		return lifecycle.ErrStartOver
	case e.Snapshot != "":
		return nil // The registry serves as well.
	case !vacant:
		return cmp.Or(w.displace(), lifecycle.ErrStartOver)
	default:
		return lifecycle.Because(lifecycle.Storage, errors.New("the node is still working on the VM's files"))
	}
}

func (l localVMs) DescribeMissing(id string) string { return l.w.node.damaged.DescribeMissing(id) }

func (l localVMs) OtherNamespaceUses(repository string) bool {
	return len(l.w.node.workers.withRecord(func(name spec.Name, r *state.Record) bool {
		return name.Namespace != l.w.name.Namespace && r.Repository() == repository
	})) > 0
}
