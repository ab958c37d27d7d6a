package provider

import (
	"cmp"
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/client-go/tools/cache"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/events"
	"github.com/torpor/torpor/provider/internal/apicall"
	"github.com/torpor/torpor/provider/internal/podspec"
	"github.com/torpor/torpor/provider/internal/podstatus"
	"github.com/torpor/torpor/provider/keys"
)

// publishers is how many pods are written at once.
const publishers = 8

// runPublisher writes the status of queued pods until ctx ends. Publishers are the only writers of
// pods, and retry without limit.
func (p *Provider) runPublisher(ctx context.Context) {
	apicall.Work(ctx, p.statusQueue, p.publishNamed, func(name cache.ObjectName, err error) {
		p.log.Warn("cannot update a pod; retrying", "pod", name.String(), "error", err)
	})
}

// publishNamed publishes the status of a pod, starting from the newest version of it that the node knows.
func (p *Provider) publishNamed(ctx context.Context, name cache.ObjectName) error {
	ctx, cancel := context.WithTimeout(ctx, apicall.Timeout)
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
	// Someone else has written the pod, and the cache does not have that version yet.
	fresh, err := p.client.CoreV1().Pods(name.Namespace).Get(ctx, name.Name, metav1.GetOptions{})
	if err != nil || fresh.UID != pod.UID {
		return err
	}
	return p.publish(ctx, fresh)
}

func (p *Provider) publish(ctx context.Context, pod *corev1.Pod) error {
	p.noteHostPorts(pod)
	status, known := p.machines.Status(string(pod.UID))
	if pod.DeletionTimestamp != nil && (!known || status.Gone) {
		return p.remove(ctx, pod)
	}
	// An admission policy or webhook may block this patch, so its failure must not keep the status from being
	// written.
	extended, err := p.extendTolerations(ctx, pod)
	if apierrors.IsConflict(err) {
		return err
	}
	return cmp.Or(p.publishStatus(ctx, extended, status, known), err, p.storage.ReportGrowth(ctx, pod.Namespace, status.Disks))
}

func (p *Provider) publishStatus(ctx context.Context, pod *corev1.Pod, status machine.Status, known bool) error {
	if !known && podspec.IsStatic(pod) && !podstatus.HasEnded(pod) {
		return p.write(ctx, pod, podstatus.Static(pod))
	}
	if !known && podspec.IsHostAgent(pod) && !podstatus.HasEnded(pod) {
		skipped := podstatus.Skipped(pod)
		if pod.Annotations[keys.StateAnnotation] != string(skipped.State) {
			p.observer.Event(podspec.Identify(pod), events.Event{Warning: true, Reason: string(skipped.Reason), Message: skipped.Message})
		}
		return p.write(ctx, pod, skipped)
	}
	// The API server does not let a pod leave a terminal phase.
	if !known || status.Withheld || podstatus.HasEnded(pod) && !status.Finished {
		return nil
	}
	if wait := time.Until(podstatus.Due(pod, status)); wait > 0 {
		p.statusQueue.AddAfter(cache.MetaObjectToName(pod), wait)
		return nil
	}
	return p.write(ctx, pod, status)
}

// remove deletes a terminating pod whose VM has been saved or discarded.
func (p *Provider) remove(ctx context.Context, pod *corev1.Pod) error {
	// A finalizer keeps the pod after its deletion, and a Job removes its finalizer only in a terminal phase.
	if len(pod.Finalizers) > 0 && !podstatus.HasEnded(pod) {
		stored, _ := p.ended.Load(string(pod.UID))
		last, _ := stored.(machine.Status)
		if err := p.write(ctx, pod, podstatus.Deleted(pod, last)); err != nil {
			return err
		}
	}
	if grace := pod.DeletionGracePeriodSeconds; grace != nil && *grace == 0 {
		return nil
	}
	return p.client.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name,
		metav1.DeleteOptions{GracePeriodSeconds: new(int64(0)), Preconditions: metav1.NewUIDPreconditions(string(pod.UID))})
}

func (p *Provider) write(ctx context.Context, pod *corev1.Pod, status machine.Status) error {
	rendered := podstatus.Render(pod, status, p.node.Address.String(), time.Now())
	patch, err := podstatus.Patch(pod, rendered)
	if patch == nil {
		return err
	}
	// The annotations go through the status subresource too, so that they and the status change together.
	patched, err := p.client.CoreV1().Pods(pod.Namespace).Patch(ctx, pod.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{}, "status")
	if err != nil {
		return err
	}
	p.written.Store(cache.MetaObjectToName(pod), patched)
	if pod.Annotations[keys.StateAnnotation] == string(lifecycle.Failed) && (status.State == lifecycle.Ready || status.State == lifecycle.Creating) {
		message := "the failed mark is cleared, because its cause is gone"
		if status.Address.IsValid() {
			message += "; the guest has confirmed its address " + status.Address.String()
		}
		p.observer.Event(podspec.Identify(pod), events.Event{Reason: "Recovered", Message: message})
	}
	return nil
}
