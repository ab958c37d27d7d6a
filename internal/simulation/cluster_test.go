package simulation_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
)

// Both pods ask for the same VM name.
const podName, rivalName, vmName = "desk", "rival", "desk"

// cluster is what the API server has.
type cluster struct {
	pods []*pod
	deed machine.Deed
	// owned means that the pods have a controller.
	owned           bool
	created, writes int
}

type pod struct {
	uid, name  string
	node       *node
	generation int
	loss       machine.Loss

	hibernated, deleted, evicted, mustRestore, archive, sleepy, graceful bool
}

func (h *history) named(name string) *pod {
	if n := slices.IndexFunc(h.cluster.pods, func(p *pod) bool { return p.name == name }); n >= 0 {
		return h.cluster.pods[n]
	}
	return nil
}

func (h *history) create(name string) *pod {
	h.cluster.created++
	p := &pod{
		uid: fmt.Sprint(name, h.cluster.created), name: name, node: pick(h, h.nodes),
		hibernated: h.chance(6), archive: h.chance(20), sleepy: h.chance(3), graceful: h.chance(4), mustRestore: h.chance(3) && !h.truth.mayBeBlank(),
	}
	h.cluster.pods = append(h.cluster.pods, p)
	h.edit(p, "is created on "+p.node.name, func() {})
	return p
}

func (h *history) edit(p *pod, what string, change func()) {
	change()
	p.generation++
	h.note(p.uid, what, fmt.Sprintf("(hibernated %t, sleepy %t, must restore %t, loss %d)", p.hibernated, p.sleepy, p.mustRestore, p.loss))
}

func (h *history) evict(p *pod) {
	h.edit(p, "is evicted", func() { p.deleted, p.evicted = true, true })
}

func (h *history) remove(p *pod, how string) {
	h.note(p.uid, "is removed", how)
	h.cluster.pods = slices.DeleteFunc(h.cluster.pods, func(other *pod) bool { return other == p })
	if _, watched := p.node.heard[p.uid]; watched && p.node.inTouch() {
		p.deleted = true
		p.node.departed[p.uid] = *p
	}
}

// intent is what the provider makes of a pod.
func (h *history) intent(p pod, gone bool) machine.Intent {
	in := machine.Intent{
		Pod: machine.Pod{UID: p.uid, Namespace: "team", Name: p.name}, Generation: fmt.Sprint(p.generation),
		Spec: machine.Spec{
			Name: vmName, Image: "desktop:1", Backends: []string{"fake"}, Loss: p.loss, MustRestore: p.mustRestore, Archive: p.archive,
			Size: machine.Size{CPUs: 1, MemoryBytes: machine.MinMemory, DiskBytes: machine.MinDisk},
		},
	}
	if p.sleepy {
		in.Spec.SleepAfter = sleepAfter
	}
	if p.sleepy && p.graceful {
		in.Spec.Grace = 5 * time.Second
	}
	if h.cluster.owned {
		in.Spec.Owner, in.Spec.Controller = "owner", "StatefulSet/desk"
	}
	switch {
	case p.evicted, gone && !p.deleted:
		in.Want = lifecycle.Keep
	case p.deleted && p.hibernated:
		in.Want = lifecycle.Release
	case p.deleted:
		in.Want = lifecycle.Delete
	case p.hibernated:
		in.Want = lifecycle.Hibernate
	default:
		in.Want = lifecycle.Run
	}
	return in
}

// news lists what can pass between the nodes and the API server.
func (h *history) news() (all []func()) {
	for _, n := range h.nodes {
		if !n.inTouch() {
			continue
		}
		pods := slices.DeleteFunc(slices.Clone(h.cluster.pods), func(p *pod) bool { return p.node != n })
		if !n.swept {
			all = append(all, func() { n.sweep(pods) })
			continue
		}
		if missing := slices.DeleteFunc(slices.Sorted(maps.Keys(n.heard)), func(uid string) bool {
			return slices.ContainsFunc(pods, func(p *pod) bool { return p.uid == uid })
		}); len(missing) > 0 {
			all = append(all, func() { n.hearOfDeparture(missing[0]) })
		}
		for _, p := range pods {
			if status, known := n.status(p.uid); n.heard[p.uid] != *p {
				all = append(all, func() { n.hear(*p, false) })
			} else if p.deleted && (!known || status.Gone) {
				all = append(all, func() { h.remove(p, "by its node") })
			}
		}
	}
	return all
}

func (n *node) sweep(pods []*pod) {
	n.note(n.name, "lists its pods")
	var present []string
	for _, p := range pods {
		present, n.heard[p.uid] = append(present, p.uid), pod{uid: p.uid, name: p.name, loss: p.loss}
	}
	n.swept = true
	n.daemon.manager.Sweep(present)
}

func (n *node) hear(p pod, gone bool) {
	in := n.intent(p, gone)
	n.note(n.name, "hears that", p.uid, "wants to", []string{"", "run", "hibernate", "be kept", "be released", "be deleted"}[in.Want])
	n.heard[p.uid], n.wants[p.uid] = p, in
	n.daemon.manager.Set(in)
}

func (n *node) hearOfDeparture(uid string) {
	last, seen := n.departed[uid]
	if !seen {
		last = n.heard[uid]
	}
	n.hear(last, true)
	delete(n.heard, uid)
}

func (d *daemon) Read(ctx context.Context, _, _ string) (machine.Deed, error) {
	err := d.reach(ctx, &d.apiCut, "reads the deed")
	return d.cluster.deed, err
}

func (d *daemon) Swap(ctx context.Context, _, _ string, old, next machine.Deed) error {
	if err := d.reach(ctx, &d.apiCut, fmt.Sprintf("gives the deed to %q with the snapshot %q", short(next.Machine), short(next.Snapshot))); err != nil {
		return err
	}
	if old.Version != d.cluster.deed.Version {
		return errors.New("the deed has changed")
	}
	d.cluster.writes++
	if next.Version = fmt.Sprint(d.cluster.writes); next.Machine == "" {
		next = machine.Deed{}
	}
	d.truth.swapped(d.node, old, next)
	d.cluster.deed = next
	return d.reach(ctx, &d.apiCut, "hears that the deed is written")
}

func (d *daemon) Occupied(ctx context.Context, id machine.Pod) (bool, error) {
	if err := d.reach(ctx, &d.apiCut, "asks about "+id.UID); err != nil {
		return false, err
	}
	return slices.ContainsFunc(d.cluster.pods, func(p *pod) bool { return p.uid == id.UID && !p.deleted }), nil
}
