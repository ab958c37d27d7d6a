package simulation_test

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/torpor/torpor/internal/machine/gc"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/test/testenv"
)

// sandbox is the controller of the histories in which the VM's state is to end with it.
const sandbox = "Sandbox/desk"

func (c *cluster) limited() bool { return c.controller == sandbox }

// era is the key of the truth that new pods have. Each sandbox has its own.
func (c *cluster) era() string {
	if c.limited() {
		return c.owner
	}
	return c.namespace.UID
}

func (a api) ID(ctx context.Context) (string, error) {
	return request(ctx, a, "identifies the cluster", func() (string, error) { return a.cluster.ID(ctx) })
}

func (a api) LifetimeOver(ctx context.Context, _ string, lifetime spec.Lifetime) (bool, error) {
	return request(ctx, a, "asks about "+lifetime.UID, func() (bool, error) { return lifetime.UID != a.cluster.owner, nil })
}

// renewSandbox deletes the controller with its pods and all checkpoints, and makes another of its name.
func (h *history) renewSandbox() {
	h.note("the sandbox", h.cluster.owner, "is deleted, and made anew")
	h.saw(map[bool]string{true: "a sandbox ended without a pod", false: "a sandbox ended with its pod"}[h.named(podName) == nil])
	h.truth().discarded = true
	for _, p := range h.cluster.pods {
		if p.owner != "" {
			h.edit(p, "goes with its sandbox", func() { p.deleted = true })
		}
	}
	if p := h.past; p != nil {
		for _, c := range p.All() {
			testenv.Must(h, p.Delete(h.Context(), spec.Pod{}, c))
		}
		p.rollbacks = p.rollbacks[:1]
		p.restartAt("", len(h.written))
	}
	h.cluster.owner = h.cluster.AddSet(namespace, podName)
	h.truths[h.cluster.era()] = new(truth)
}

// finishSandbox has the nodes remove all of the VM, with no help.
func (h *history) finishSandbox() {
	h.renewSandbox()
	h.settle("nothing is left of the sandbox", func() bool {
		ofVM := func(c gc.Copy) bool { return strings.HasPrefix(c.Name, vmName) }
		return testenv.Value(h.cluster.ReadLease(h.Context(), namespace, vmName))(h).Version == "" &&
			!slices.ContainsFunc(append(h.nodes[0].copies(), h.nodes[1].copies()...), ofVM)
	})
	// A restored registry may have brought a tag back.
	if len(h.store.restored) == 0 && slices.ContainsFunc(slices.Collect(maps.Keys(h.store.manifests)), func(path string) bool {
		return isHibernateTag(path) && strings.HasPrefix(repositoryOf(path), vmName)
	}) {
		h.violate("a deleted sandbox still has its tag")
	}
}
