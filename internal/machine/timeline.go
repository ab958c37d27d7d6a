package machine

import (
	"cmp"
	"fmt"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
)

// maxMoments bounds a timeline.
const maxMoments = 48

// Moment is one line of a VM's timeline, which begins anew with each daemon.
type Moment struct {
	Time    time.Time `json:"time"`
	What    string    `json:"what"`
	Message string    `json:"message,omitempty"`
}

// mark needs the lock.
func (w *worker) mark(what, message string) {
	if len(w.timeline) == maxMoments {
		w.timeline = append(w.timeline[:0], w.timeline[1:]...)
	}
	w.timeline = append(w.timeline, Moment{time.Now(), what, message})
}

// announce needs the lock.
func (w *worker) announce() {
	for _, pod := range w.pods {
		now, was := w.status(pod), pod.shown
		if now != was || pod.glimpsed {
			w.observer.Changed(pod.Pod)
		}
		if pod.shown, pod.glimpsed = now, false; now.Withheld || !was.Withheld && now.State == was.State && now.Reason == was.Reason {
			continue
		}
		if now.State == lifecycle.Ready || now.State == lifecycle.Hibernated {
			pod.restless = time.Time{}
		} else if pod.restless.IsZero() || (now.State == lifecycle.Hibernating) != (was.State == lifecycle.Hibernating) {
			pod.restless = time.Now()
		}
		w.mark(cmp.Or(string(now.State), string(now.Reason)), now.Message)
	}
}

// tell logs an event and passes it on.
func (w *worker) tell(pod Pod, warning bool, reason, format string, args ...any) {
	event := Event{Warning: warning, Reason: reason, Message: lifecycle.Clean(fmt.Sprintf(format, args...))}
	log := w.Log.Info
	if warning {
		log = w.Log.Warn
	}
	log(reason, "pod", pod.Namespace+"/"+pod.Name, "vm", w.name, "message", event.Message)
	w.locked(func() {
		w.mark(reason, event.Message)
		w.observer.Event(pod, event)
	})
}
