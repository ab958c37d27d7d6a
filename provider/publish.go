package provider

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	"k8s.io/client-go/tools/cache"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
)

const (
	publishers     = 8
	requestTimeout = 15 * time.Second
	// brief is how long a step must last to be shown.
	brief = time.Second
)

// publishAll is the only writer of pods. It retries without end.
func (p *Provider) publishAll(ctx context.Context) {
	for {
		name, closed := p.stale.Get()
		if closed {
			return
		}
		if err := p.publishNamed(ctx, name); err == nil || isAbsent(err) {
			p.stale.Forget(name)
		} else if ctx.Err() == nil {
			// A conflict is routine. Otherwise the first failure and every tenth say enough.
			if !apierrors.IsConflict(err) && p.stale.NumRequeues(name)%10 == 0 {
				p.log.Warn("cannot update a pod; retrying", "pod", name.String(), "error", err)
			}
			p.stale.AddRateLimited(name)
		}
		p.stale.Done(name)
	}
}

func (p *Provider) publishNamed(ctx context.Context, name cache.ObjectName) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	last, wrote := p.written.LoadAndDelete(name)
	pod, err := p.pods.Lister().Pods(name.Namespace).Get(name.Name)
	if err != nil {
		return err
	}
	if own, _ := last.(*corev1.Pod); wrote && own.UID == pod.UID {
		if order, _ := resourceversion.CompareResourceVersion(own.ResourceVersion, pod.ResourceVersion); order > 0 {
			pod = own
			p.written.Store(name, own)
		}
	}
	if err := p.publish(ctx, pod); !apierrors.IsConflict(err) {
		return err
	}
	// The cache is behind someone else's write.
	fresh, err := p.client.CoreV1().Pods(name.Namespace).Get(ctx, name.Name, metav1.GetOptions{})
	if err != nil || fresh.UID != pod.UID {
		return err
	}
	return p.publish(ctx, fresh)
}

func (p *Provider) publish(ctx context.Context, pod *corev1.Pod) error {
	status, known := p.machines.Status(string(pod.UID))
	if pod.DeletionTimestamp != nil && (!known || status.Gone) {
		return p.remove(ctx, pod)
	}
	// Its status must not wait for this, which a policy or a webhook of the cluster's may hinder.
	lifted, err := p.lift(ctx, pod)
	if apierrors.IsConflict(err) {
		return err
	}
	return cmp.Or(p.show(ctx, lifted, status, known), err)
}

func (p *Provider) show(ctx context.Context, pod *corev1.Pod, status machine.Status, known bool) error {
	if !known && isStatic(pod) && !hasEnded(pod) {
		return p.write(ctx, pod, staticStatus(pod))
	}
	// The API server lets no pod that has ended seem to go on.
	if !known || status.Withheld || hasEnded(pod) && !status.Finished {
		return nil
	}
	if wait := time.Until(due(pod, status)); wait > 0 {
		p.stale.AddAfter(cache.MetaObjectToName(pod), wait)
		return nil
	}
	return p.write(ctx, pod, status)
}

// due returns when a status may be written at the earliest.
func due(pod *corev1.Pod, status machine.Status) time.Time {
	echoed := pod.Annotations[observedAnnotation] == status.Generation
	switch {
	case pod.Annotations[stateAnnotation] != string(status.State), status.Address.IsValid() && pod.Status.PodIP == "":
	case echoed && (status.State == lifecycle.Creating || status.State == lifecycle.Hibernating):
		// A wake passes through several steps within moments, and only one that lasts is worth a write.
		return status.Steady.Add(brief)
	case !echoed && status.State == lifecycle.Hibernated:
		// cocoon-operator writes Suspending for a new generation. If the echo comes before its cache
		// has that, it finds no difference to Suspended, and its set stays Suspending.
		return status.Asked.Add(brief)
	}
	return time.Time{}
}

// remove ends a terminating pod whose VM has been dealt with.
func (p *Provider) remove(ctx context.Context, pod *corev1.Pod) error {
	// A finalizer keeps the pod, and a Job's waits for a terminal phase.
	if len(pod.Finalizers) > 0 && !hasEnded(pod) {
		final := machine.Status{Generation: generationOf(pod), Ended: time.Now()}
		final.Report = lifecycle.Report{Finished: true, ExitCode: machine.Killed, Reason: "Deleted"}
		if last, has := p.ended.Load(string(pod.UID)); has && !last.(machine.Status).Last.Ended.IsZero() {
			final = last.(machine.Status)
			final.Report = lifecycle.Report{Finished: true, ExitCode: final.LastCode, Reason: "Deleted"}
		}
		if err := p.write(ctx, pod, final); err != nil {
			return err
		}
	}
	if grace := pod.DeletionGracePeriodSeconds; grace != nil && *grace == 0 {
		return nil
	}
	return p.client.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name,
		metav1.DeleteOptions{GracePeriodSeconds: new(int64(0)), Preconditions: metav1.NewUIDPreconditions(string(pod.UID))})
}

func hasEnded(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

func (p *Provider) write(ctx context.Context, pod *corev1.Pod, status machine.Status) error {
	patch, err := patchBetween(pod, withStatus(pod, status, p.node.Address.String(), time.Now()))
	if patch == nil {
		return err
	}
	// Annotations go through the status subresource too, so that both change at once.
	patched, err := p.client.CoreV1().Pods(pod.Namespace).Patch(ctx, pod.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{}, "status")
	if err != nil {
		return err
	}
	p.written.Store(cache.MetaObjectToName(pod), patched)
	if pod.Annotations[stateAnnotation] == string(lifecycle.Failed) && (status.State == lifecycle.Ready || status.State == lifecycle.Creating) {
		message := "the failed mark is cleared, because its cause is gone"
		if status.Address.IsValid() {
			message += "; the guest has confirmed its address " + status.Address.String()
		}
		p.observer.Event(identify(pod), machine.Event{Reason: "Recovered", Message: message})
	}
	return nil
}

// patchBetween returns nil if nothing differs. The patch applies only to that
// very version of that very pod.
func patchBetween(have, want *corev1.Pod) ([]byte, error) {
	owned := func(pod *corev1.Pod, meta metav1.ObjectMeta) ([]byte, error) {
		meta.Annotations = pod.Annotations
		return json.Marshal(corev1.Pod{ObjectMeta: meta, Status: pod.Status})
	}
	before, beforeErr := owned(have, metav1.ObjectMeta{})
	after, afterErr := owned(want, metav1.ObjectMeta{})
	if err := errors.Join(beforeErr, afterErr); err != nil || bytes.Equal(before, after) {
		return nil, err
	}
	after, err := owned(want, metav1.ObjectMeta{UID: have.UID, ResourceVersion: have.ResourceVersion})
	if err != nil {
		return nil, err
	}
	return strategicpatch.CreateTwoWayMergePatch(before, after, corev1.Pod{})
}
