package machine

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/gc"
	"github.com/torpor/torpor/internal/machine/spec"
)

const orForce = "add --force to give up the VM's state for good"

// removal is an administrator's request to remove a VM. It is for the VM and the pod that there were when it was made.
type removal struct {
	id    string
	pod   spec.Pod
	force bool
	// done is nil if there is no request.
	done chan error
}

// Remove takes a VM off the node, and needs no API server. Without force, the VM must have no pod, and be
// in the registry. With force, its state is given up as if it had been deleted while it ran, and its pod ends.
func (m *Manager) Remove(ctx context.Context, which string, force bool) (Account, error) {
	n := m.node
	if account, damaged := n.damagedAccount(which); damaged {
		return account, n.removeDamaged(ctx, which, force)
	}
	v, pod, err := n.lookUp(which, false)
	if err != nil {
		return Account{}, err
	}
	account, request := v.account(pod), removal{v.record.ID, pod.Pod, force, make(chan error, 1)}
	var asked *mailbox
	err = errors.New("it has gone meanwhile")
	n.workers.withPod(pod.Pod.UID, func(b *mailbox) { asked, err = b, b.askRemoval(request) })
	if err != nil {
		return account, err
	}
	select {
	case err := <-request.done:
		return account, err
	case <-ctx.Done():
		asked.withdrawRemoval(request)
		return account, ctx.Err()
	}
}

func (n *node) removeDamaged(ctx context.Context, id string, force bool) error {
	err := n.damaged.Remove(ctx, id, force)
	if errors.Is(err, gc.ErrMayBeOnlyCopy) {
		return fmt.Errorf("%w; %s", err, orForce)
	}
	if err != nil {
		return err
	}
	n.staleLeases.Notify()
	if err := gc.DiscardHeldBy(ctx, n.Cluster, n.Remote, id); err != nil {
		return fmt.Errorf("its files are removed, but not its saved state (%w); discard that with `torpor snapshot rm --force`", err)
	}
	return nil
}

func (b *mailbox) askRemoval(request removal) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.inbox.removal.done != nil {
		return errors.New("it is being removed already")
	}
	v := b.current()
	if err := v.checkRemovable(request); err != nil {
		return err
	}
	b.inbox.removal = request
	b.interrupt()
	b.wake.Notify()
	return nil
}

func (b *mailbox) withdrawRemoval(request removal) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.inbox.removal == request {
		b.inbox.removal = removal{}
	}
}

func (b *mailbox) takeRemoval() (request removal) {
	b.update(func() { request, b.inbox.removal = b.inbox.removal, removal{} })
	return request
}

func (v *view) checkRemovable(request removal) error {
	pod := v.find(request.pod.UID)
	switch {
	case request.id != v.record.ID:
		return errors.New("it has gone meanwhile")
	case pod == nil, v.record.Pod != pod.Pod:
		return errors.New("the pod has no VM of its own on this node")
	case request.force:
		return nil
	case pod.Want == lifecycle.Unknown:
		return errors.New("the node has not heard whether its pod still exists; " + orForce)
	case !pod.Want.Leaving():
		return fmt.Errorf("the pod %s/%s has it; delete that, or %s", pod.Pod.Namespace, pod.Pod.Name, orForce)
	case v.record.Stage != lifecycle.Saved, !v.pushed:
		return errors.New("the node has the only copy; " + orForce)
	default:
		return nil
	}
}

// remove answers the request. Its error goes to the administrator, and leaves no mark on the pod.
func (w *worker) remove(ctx context.Context, in spec.Intent) error {
	// The request may have been withdrawn.
	if request := w.mailbox.takeRemoval(); request.done != nil {
		request.done <- w.endVM(ctx, in, request)
	}
	return nil
}

// endVM changes the record and stops the hypervisor. The steps that follow are those of any VM that has ended.
func (w *worker) endVM(ctx context.Context, in spec.Intent, request removal) error {
	if err := w.view().checkRemovable(request); err != nil {
		return err
	}
	if err := w.giveUp(ctx, in, request.force); err != nil {
		return err
	}
	w.events.Warning(request.pod, "Removed", "someone has removed the VM on its node, with torpor vm rm")
	if w.run.instance != nil {
		return errors.Join(w.stop(ctx, in), w.freeIfFinished())
	}
	return errors.Join(w.unplug(), w.freeIfFinished())
}

// giveUp discards a spare copy. With force, it finishes the VM instead, so that its pod ends and stays to say why.
func (w *worker) giveUp(ctx context.Context, in spec.Intent, force bool) error {
	r := w.record()
	if r.Stage == lifecycle.Discarded {
		return nil
	}
	permit, err := w.permitToRemove(ctx, in, force)
	if err != nil {
		return fmt.Errorf("%w; %s", err, orForce)
	}
	if !force {
		return permit.Discard(w.store)
	}
	r.Removed = true
	if r.Stage == lifecycle.Finished {
		w.store.Note(r)
		return nil
	}
	r.PodExitCode, r.Ended = lifecycle.Killed, time.Now()
	return w.store.AdvanceAnyway(r, lifecycle.Finished)
}
