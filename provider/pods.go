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
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/provider/internal/podspec"
	"github.com/torpor/torpor/provider/internal/podstatus"
)

// follow hands over every pod's intent from now on. The cache must be whole,
// because a machine whose pod is missing from it is hibernated.
//
// The library's pod controller is not enough for this: it matches pods by name,
// and misses deletions and changes of status.
func (p *Provider) follow() error {
	_, err := p.pods.Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc: func(added any) { p.handOver(cache.MetaObjectToName(added.(*corev1.Pod))) },
		UpdateFunc: func(before, after any) {
			old, pod := before.(*corev1.Pod), after.(*corev1.Pod)
			if old.UID != pod.UID {
				p.departed(old)
			} else {
				p.noteEdits(old, pod)
			}
			p.handOver(cache.MetaObjectToName(pod))
		},
		DeleteFunc: func(deleted any) {
			if missed, unseen := deleted.(cache.DeletedFinalStateUnknown); unseen {
				deleted = missed.Obj
			}
			if pod, ok := deleted.(*corev1.Pod); ok {
				p.departed(pod)
			}
		},
	})
	if err != nil {
		return err
	}
	// Listed after the handler is in place, so that no deletion falls between them.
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

// resync covers a change of status that was missed. The informer's would have the library compare every pod, which is slow.
func (p *Provider) resync(ctx context.Context) {
	for ticks := time.Tick(time.Minute); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		pods, _ := p.pods.Lister().List(labels.Everything()) // A cache does not fail.
		for _, pod := range pods {
			p.stale.Add(cache.MetaObjectToName(pod))
		}
	}
}

// handOver passes on the newest version of the named pod, whichever event prompted it.
func (p *Provider) handOver(name cache.ObjectName) {
	p.handing.Lock()
	defer p.handing.Unlock()
	pod, err := p.pods.Lister().Pods(name.Namespace).Get(name.Name)
	if err != nil {
		return // It is gone, and departed hears of that.
	}
	_, known := p.machines.Status(string(pod.UID))
	if known || !podstatus.HasEnded(pod) && !podspec.IsStatic(pod) {
		in := p.translator.Intent(pod, p.absence.want(pod))
		if !known && !in.Want.Leaving() {
			p.noteIgnored(pod, podspec.Ignored(pod))
		}
		p.machines.Set(in)
	}
	if podstatus.HasEnded(pod) {
		p.supplies.Forget(string(pod.UID))
	}
	p.supplies.Edited(string(pod.UID))
	p.stale.Add(name)
}

// current returns nil for a pod that is gone or has ended.
func (p *Provider) current(id machine.Pod) *corev1.Pod {
	pod, err := p.pods.Lister().Pods(id.Namespace).Get(id.Name)
	if err != nil || string(pod.UID) != id.UID || podstatus.HasEnded(pod) {
		return nil
	}
	return pod
}

// departed deals with a pod that no longer exists. Unless its deletion was seen,
// no one is known to have asked for it.
func (p *Provider) departed(pod *corev1.Pod) {
	p.handing.Lock()
	defer p.handing.Unlock()
	defer p.absence.forget(pod.UID)
	want := lifecycle.Keep
	if pod.DeletionTimestamp != nil {
		want = p.absence.want(pod)
	}
	p.machines.Set(p.translator.Intent(pod, want))
	p.ended.Delete(string(pod.UID))
	p.stale.Add(cache.MetaObjectToName(pod))
	p.supplies.Forget(string(pod.UID))
}

// noteEdits tells the owner of edits that have no effect.
func (p *Provider) noteEdits(old, pod *corev1.Pod) {
	before := podspec.Ignored(old)
	names := slices.DeleteFunc(podspec.Ignored(pod), func(name string) bool { return slices.Contains(before, name) })
	if status, _ := p.machines.Status(string(pod.UID)); status.Used {
		was, now := p.translator.Intent(old, lifecycle.Run).Spec, p.translator.Intent(pod, lifecycle.Run).Spec
		if was.Image != now.Image || was.Size != now.Size || was.Name != now.Name || was.Network != now.Network {
			names = append(names, "a new image, size, network or name for a VM that has state")
		}
		if was.Refusal != now.Refusal && now.Refusal != "" {
			names = append(names, "an edit to a VM that has state, although "+now.Refusal)
		}
		if was.AskedBackend != now.AskedBackend {
			names = append(names, "a new back end until the VM next boots")
		}
	}
	p.noteIgnored(pod, names)
}

func (p *Provider) noteIgnored(pod *corev1.Pod, names []string) {
	if len(names) > 0 {
		message := lifecycle.Clean(fmt.Sprintf("this node ignores %s", strings.Join(names, ", ")))
		p.observer.Event(podspec.Identify(pod), machine.Event{Warning: true, Reason: "Ignored", Message: message})
	}
}
