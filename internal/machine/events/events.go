// Package events tells a VM's users what happens to it. Each event goes to the log, to the
// pod, and to the timeline that `torpor vm explain` shows.
package events

import (
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
)

// maxTimeline is how many entries a timeline keeps.
const maxTimeline = 48

// Event is something that a pod's owner should hear of.
type Event struct {
	Warning         bool
	Reason, Message string
}

// Entry is one line of a VM's timeline, which begins anew with each start of the daemon.
type Entry struct {
	Time    time.Time `json:"time"`
	What    string    `json:"what"`
	Message string    `json:"message,omitempty"`
}

// Recorder records the events of one VM name. Any goroutine may use it.
type Recorder struct {
	vm   string
	log  *slog.Logger
	send func(spec.Pod, Event)

	mu       sync.Mutex
	timeline []Entry
}

// NewRecorder returns a recorder that passes each event to send.
func NewRecorder(vm string, log *slog.Logger, send func(spec.Pod, Event)) *Recorder {
	return &Recorder{vm: vm, log: log, send: send}
}

// Normal records an event that needs no attention.
func (r *Recorder) Normal(pod spec.Pod, reason, format string, args ...any) {
	r.record(pod, Event{Reason: reason, Message: fmt.Sprintf(format, args...)})
}

// Warning records an event that may need attention.
func (r *Recorder) Warning(pod spec.Pod, reason, format string, args ...any) {
	r.record(pod, Event{Warning: true, Reason: reason, Message: fmt.Sprintf(format, args...)})
}

func (r *Recorder) record(pod spec.Pod, event Event) {
	event.Message = lifecycle.Clean(event.Message)
	log := r.log.Info
	if event.Warning {
		log = r.log.Warn
	}
	log(event.Reason, "pod", pod.Namespace+"/"+pod.Name, "vm", r.vm, "message", event.Message)
	r.Mark(event.Reason, event.Message)
	r.send(pod, event)
}

// Mark adds a line to the timeline alone.
func (r *Recorder) Mark(what, message string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.timeline) == maxTimeline {
		r.timeline = slices.Delete(r.timeline, 0, 1)
	}
	r.timeline = append(r.timeline, Entry{time.Now(), what, message})
}

// Timeline returns the latest entries, the oldest first.
func (r *Recorder) Timeline() []Entry {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.timeline)
}
