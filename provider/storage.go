package provider

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/tools/cache"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/provider/internal/podconfig"
	"github.com/torpor/torpor/provider/internal/storage"
)

// claimsPatience is how long a starting node holds its pods back for the list of claims.
const claimsPatience = 5 * time.Second

func (p *Provider) newStorage(c Config) *storage.Storage {
	s := storage.New(storage.Config{
		Client: p.client, Editor: p.editor, Node: p.node.Name, Pinned: c.NoRegistry, KubeletDir: c.KubeletDir, Log: p.log,
		Delete: p.machines.Volumes().Delete, Pod: p.current, Changed: p.claimChanged, InUseChanged: func() { p.reporter.Changed() },
	})
	p.machines.Volumes().Use(s)
	return s
}

func (p *Provider) volumesInUse() []corev1.UniqueVolumeName {
	return storage.InUse(p.machines.Volumes().Devices())
}

// intent translates a pod, and adds what the cluster says of its claims and checkpoints.
func (p *Provider) intent(pod *corev1.Pod, want lifecycle.Want) spec.Intent {
	in := p.translator.Intent(pod, want)
	in.Spec.Claims, in.Checkpoints = p.storage.Claims(pod), p.checkpoints.Requests(cache.MetaObjectToName(pod))
	return in
}

// podsWith returns the node's pods that have a claim, or any claim if the name is empty.
func (p *Provider) podsWith(namespace, claim string) []*corev1.Pod {
	pods, _ := p.pods.Lister().Pods(namespace).List(labels.Everything()) // Listing a cache cannot fail.
	return slices.DeleteFunc(pods, func(pod *corev1.Pod) bool {
		return !slices.ContainsFunc(podconfig.Claims(pod), func(c podconfig.Claim) bool { return claim == "" || c.Name == claim })
	})
}

func (p *Provider) claimChanged(namespace, claim string) {
	if p.followsClaims.Load() {
		for _, pod := range p.podsWith(namespace, claim) {
			p.syncPod(cache.MetaObjectToName(pod))
		}
	}
}

// awaitClaims keeps a restart of the daemon from warning pods of claims that it has merely not listed yet.
func (p *Provider) awaitClaims(ctx context.Context) {
	if len(p.podsWith(corev1.NamespaceAll, "")) > 0 {
		ctx, cancel := context.WithTimeout(ctx, claimsPatience)
		defer cancel()
		cache.WaitForCacheSync(ctx.Done(), p.storage.Synced)
	}
	p.followsClaims.Store(true)
}
