package machine

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
)

const orForce = "add --force to give up the VM's state for good"

// removal is an administrator's request, for the machine and pod that there were when it was made.
type removal struct {
	machine string
	pod     Pod
	force   bool
	done    chan error
}

// Remove takes a VM off the node, and needs no cluster. Without force, that must be one
// which has no pod and is in the registry. With it, its state is given up as if it had
// been deleted while awake, and its pod ends.
func (m *Manager) Remove(ctx context.Context, which string, force bool) (Account, error) {
	done := make(chan error, 1)
	m.mu.Lock()
	if a, is := m.damagedAccount(which); is {
		m.mu.Unlock()
		return a, m.removeDamaged(ctx, which, force)
	}
	w, pod, err := m.named(which, false)
	var a Account
	if err == nil {
		a, err = w.account(pod), w.mayRemove(pod, force)
	}
	if err == nil {
		if w.removal = (removal{w.record.ID, pod.Pod, force, done}); w.interrupt != nil {
			w.interrupt()
		}
		signal(w.wake)
	}
	m.mu.Unlock()
	if err != nil {
		return a, err
	}
	select {
	case err = <-done:
	case <-ctx.Done():
		err = ctx.Err()
		w.locked(func() {
			if w.removal.done == done {
				w.removal = removal{}
			}
		})
	}
	return a, err
}

// mayRemove needs the lock.
func (w *worker) mayRemove(pod *claimant, force bool) error {
	switch {
	case pod == nil || w.record.Pod != pod.Pod:
		return errors.New("the pod has no VM of its own on this node")
	case w.removal.done != nil:
		return errors.New("it is being removed already")
	case force:
		return nil
	case pod.Want == lifecycle.Unknown:
		return errors.New("the node has not heard whether its pod still exists; " + orForce)
	case !pod.Want.Leaving():
		return fmt.Errorf("the pod %s/%s has it; delete that, or %s", pod.Pod.Namespace, pod.Pod.Name, orForce)
	case w.record.Stage != lifecycle.Saved || !w.pushed():
		return errors.New("the node has the only copy; " + orForce)
	default:
		return nil
	}
}

// remove only changes the record. The steps that follow are those of any machine that has ended.
func (w *worker) remove(ctx context.Context, in Intent) error {
	var asked removal
	var err error
	w.locked(func() {
		if asked, w.removal = w.removal, (removal{}); asked.machine != w.record.ID {
			err = errors.New("it has gone meanwhile")
		} else {
			err = w.mayRemove(w.find(asked.pod.UID), asked.force)
		}
	})
	if asked.done == nil {
		return nil // It has been withdrawn.
	}
	if err == nil {
		err = w.giveUp(ctx, in, asked.force)
	}
	if r := w.record; err == nil {
		w.tell(r.Pod, true, "Removed", "someone has removed the VM on its node, with torpor vm rm")
		if w.instance != nil {
			err = w.stop(ctx, in)
		} else {
			err = w.unplug()
		}
		err = errors.Join(err, w.shed())
	}
	asked.done <- err
	return nil
}

// giveUp drops a spare copy, or with force ends the machine and its pod.
func (w *worker) giveUp(ctx context.Context, in Intent, force bool) error {
	r := w.record
	if r.Stage == lifecycle.Discarded {
		return nil
	}
	if !force {
		if err := w.dropCopy(ctx, in, grounds{}); err != nil {
			return fmt.Errorf("%w; %s", err, orForce)
		}
		return nil
	}
	if err := w.mayGo(ctx, in, grounds{discarded: true}); err != nil {
		return err
	}
	if r.Removed = true; r.Stage != lifecycle.Finished {
		r.Stage, r.ExitCode, r.Ended = lifecycle.Finished, Killed, time.Now()
	}
	w.note(r)
	return nil
}
