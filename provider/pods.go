package provider

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/tools/cache"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/events"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/provider/api"
	"github.com/torpor/torpor/provider/internal/podspec"
	"github.com/torpor/torpor/provider/internal/podstatus"
	"github.com/torpor/torpor/provider/keys"
)

// watchPods passes every pod's intent to the manager from now on. The cache must have synced, because a VM whose
// pod is missing from it is hibernated.
//
// Virtual Kubelet's pod controller is not enough for this: it matches pods by name, and misses deletions and changes
// of status.
func (p *Provider) watchPods() error {
	_, err := p.pods.Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc: func(added any) { p.syncPod(cache.MetaObjectToName(added.(*corev1.Pod))) },
		UpdateFunc: func(before, after any) {
			old, pod := before.(*corev1.Pod), after.(*corev1.Pod)
			if old.UID != pod.UID {
				p.podRemoved(old)
			} else {
				p.warnOfEdits(old, pod)
			}
			p.syncPod(cache.MetaObjectToName(pod))
		},
		DeleteFunc: func(deleted any) {
			if tombstone, ok := deleted.(cache.DeletedFinalStateUnknown); ok {
				deleted = tombstone.Obj
			}
			if pod, ok := deleted.(*corev1.Pod); ok {
				p.podRemoved(pod)
			}
		},
	})
	if err != nil {
		return err
	}
	// The pods are listed after the handler is in place, so that no deletion is missed in between.
	pods, err := p.pods.Lister().List(labels.Everything())
	if err != nil {
		return err
	}
	var present []string
	for _, pod := range pods {
		present = append(present, string(pod.UID))
	}
	p.machines.Sweep(present)
	return nil
}

// resync queues every pod for the publisher once a minute, in case a change of status was missed. The informer's
// own resync would make Virtual Kubelet compare every pod, which is slow.
func (p *Provider) resync(ctx context.Context) {
	ticks := time.Tick(time.Minute)
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		pods, _ := p.pods.Lister().List(labels.Everything()) // Listing a cache cannot fail.
		for _, pod := range pods {
			p.statusQueue.Add(cache.MetaObjectToName(pod))
		}
	}
}

// syncPod passes the intent of the named pod to the manager. It reads the newest cached version, whichever event
// caused the call.
func (p *Provider) syncPod(name cache.ObjectName) {
	p.syncMu.Lock()
	defer p.syncMu.Unlock()
	pod, err := p.pods.Lister().Pods(name.Namespace).Get(name.Name)
	if err != nil {
		return // The pod is gone, and podRemoved deals with that.
	}
	_, known := p.machines.Status(string(pod.UID))
	if known || !podstatus.HasEnded(pod) && !podspec.IsStatic(pod) && !podspec.IsHostAgent(pod) {
		in := p.intent(pod, p.outage.want(pod))
		if !known && !in.Want.Leaving() {
			p.warnIgnored(pod, p.ignored(pod))
		}
		if !known && pod.Status.StartTime == nil {
			p.savedVMs.PodAdded(spec.Name{Namespace: pod.Namespace, VM: in.Spec.Name})
		}
		p.machines.Set(in)
	}
	if podstatus.HasEnded(pod) {
		p.podConfigs.Forget(string(pod.UID))
	}
	p.podConfigs.Edited(string(pod.UID))
	p.network.policies.PodChanged(string(pod.UID), false)
	p.statusQueue.Add(name)
}

// current returns the cached pod, or nil if it is gone or has ended.
func (p *Provider) current(id spec.Pod) *corev1.Pod {
	pod, err := p.pods.Lister().Pods(id.Namespace).Get(id.Name)
	if err != nil || string(pod.UID) != id.UID || podstatus.HasEnded(pod) {
		return nil
	}
	return pod
}

// podRemoved handles a pod that no longer exists. If the node never saw it terminating, nobody is known to have
// asked for the VM's deletion, so the VM is kept.
func (p *Provider) podRemoved(pod *corev1.Pod) {
	p.syncMu.Lock()
	defer p.syncMu.Unlock()
	defer p.outage.forget(pod.UID)
	want := lifecycle.Keep
	if pod.DeletionTimestamp != nil {
		want = p.outage.want(pod)
	}
	p.machines.Set(p.intent(pod, want))
	p.network.policies.PodChanged(string(pod.UID), true)
	p.ended.Delete(string(pod.UID))
	p.statusQueue.Add(cache.MetaObjectToName(pod))
	p.podConfigs.Forget(string(pod.UID))
	p.noteHostPorts(pod)
	p.savedVMs.PodRemoved(spec.Name{Namespace: pod.Namespace, VM: api.VMName(pod)})
}

// ignored names what this node ignores in a pod.
func (p *Provider) ignored(pod *corev1.Pod) []string {
	names := podspec.Ignored(pod)
	if p.noRegistry && pod.Annotations[keys.CheckpointEveryAnnotation] != "" {
		names = append(names, keys.CheckpointEveryAnnotation+" (a checkpoint needs a registry, and the node has none)")
	}
	return names
}

// warnOfEdits records an event about edits to a pod that have no effect.
func (p *Provider) warnOfEdits(old, pod *corev1.Pod) {
	before := p.ignored(old)
	names := slices.DeleteFunc(p.ignored(pod), func(name string) bool { return slices.Contains(before, name) })
	if status, _ := p.machines.Status(string(pod.UID)); status.Used {
		was := p.translator.Intent(old, lifecycle.Run).Spec
		now := p.translator.Intent(pod, lifecycle.Run).Spec
		if was.Name != now.Name || was.Network != now.Network {
			names = append(names, "a new network or name for a VM that has state")
		}
		if was.Image != now.Image && (!status.RunsContainers || now.From.Template != "") {
			names = append(names, "a new image for a full-OS guest or a template's clone, and for a guest of an earlier release until it boots again")
		}
		if was.Refusal != now.Refusal && now.Refusal != "" {
			names = append(names, "an edit to a VM that has state, although "+now.Refusal)
		}
		if was.AskedBackend != now.AskedBackend {
			names = append(names, "a new back end until the VM next boots")
		}
	}
	p.warnIgnored(pod, names)
}

func (p *Provider) warnIgnored(pod *corev1.Pod, names []string) {
	if len(names) > 0 {
		message := lifecycle.Clean(fmt.Sprintf("this node ignores %s", strings.Join(names, "; ")))
		p.observer.Event(podspec.Identify(pod), events.Event{Warning: true, Reason: "Ignored", Message: message})
	}
}
