package machine

import (
	"errors"
	"os"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
)

// diskGone reports whether someone has removed the disk of a guest that runs. The record
// is put back if it went too, so that no blank guest starts under the name.
func (w *worker) diskGone() bool {
	if w.record.Stage != lifecycle.Live {
		return false
	}
	if _, err := os.Stat(w.path(recordFile)); errors.Is(err, os.ErrNotExist) && os.MkdirAll(w.path(), 0o700) == nil {
		w.note(w.record)
	}
	_, err := os.Stat(w.path(dataDir, diskFile))
	return errors.Is(err, os.ErrNotExist)
}

// mendPort puts back what someone has changed of a running guest's tap. It reports
// whether the hypervisor has lost the tap itself, which only a new one can open.
func (w *worker) mendPort(in Intent) (lost bool) {
	t := w.watch
	var troubled bool
	if w.locked(func() { troubled = w.heard.address.Problem != "" }); t != nil && !troubled && time.Since(t.checked) < lookAgain/2 {
		return false
	}
	if t != nil {
		t.checked = time.Now()
	} else if !w.settling {
		return false // It has only just been plugged in.
	}
	port := w.Network.Check(w.record.card())
	// A prompt takes the card out for a moment.
	if port.Missing || port.Idle && (t == nil || t.chores["prompt"].key == "") {
		w.tell(in.Pod, true, "PortLost", "the guest's tap is gone; the node saves the VM and wakes it on a new one")
		return true
	}
	if port.Altered && t != nil {
		w.replug(in)
	}
	return false
}

func (w *worker) replug(in Intent) {
	if _, _, err := w.connect(w.record, in.Spec); err == nil {
		w.tell(in.Pod, true, "PortMended", "the guest's tap was down, off its bridge or without its filter, and is put back")
	}
}
