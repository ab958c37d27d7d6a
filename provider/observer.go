package provider

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"

	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/events"
	"github.com/torpor/torpor/internal/machine/spec"
)

// observer implements machine.Observer. It turns what workers report into status updates and events.
type observer struct {
	provider    *Provider
	statusQueue workqueue.TypedInterface[cache.ObjectName]
	recorder    record.EventRecorder
}

func (o observer) Changed(pod spec.Pod) {
	o.statusQueue.Add(cache.NewObjectName(pod.Namespace, pod.Name))
}

func (o observer) Ended(pod spec.Pod, last machine.Status) {
	// The status is stored before the check, so that a pod which is removed meanwhile leaves no entry behind.
	o.provider.ended.Store(pod.UID, last)
	if o.provider.current(pod) == nil {
		o.provider.ended.Delete(pod.UID)
	}
}

func (o observer) Removed(vm spec.Name) { o.provider.savedVMs.VMRemoved(vm) }

func (o observer) Event(pod spec.Pod, event events.Event) {
	kind := corev1.EventTypeNormal
	if event.Warning {
		kind = corev1.EventTypeWarning
	}
	about := &corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: types.UID(pod.UID)}
	o.recorder.Event(about, kind, event.Reason, event.Message)
}
