package simulation_test

import (
	"fmt"
	"maps"
	"slices"
	"time"

	protocol "github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/ownership/clustertest"
	"github.com/torpor/torpor/internal/machine/spec"
)

const (
	namespace = "team"
	// Both of these pods ask for the same VM name.
	podName, rivalName, vmName = "desk", "rival", "desk"
	// This pod starts as a copy of that VM, under its own name.
	forkName = "fork"
)

// cluster is what the API server has.
type cluster struct {
	*clustertest.Cluster
	pods      []*pod
	namespace ownership.Namespace
	// controller and owner are the name and UID of the pods' controller, if they have one.
	controller, owner string
	created           int
}

type pod struct {
	uid, name  string
	node       *node
	generation int
	loss       spec.Loss
	// era is the UID of the namespace that it was created in, or of its sandbox.
	era, owner string
	created    time.Time
	// growth and lostCopy are those of the claim, as the pod's node sees it.
	growth   int64
	lostCopy string
	rollback spec.Rollback
	// asked stands for the checkpoints that are asked of it, so that its node hears of a change.
	reboot, asked string

	hibernated, deleted, evicted, mustRestore, archive, sleepy, graceful, scheduled bool
	// A yielding pod sleeps only to make room for another. One with an alarm is woken every minute.
	yielding, alarm bool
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
		uid: fmt.Sprint(name, h.cluster.created), name: name, node: pick(h, h.nodes), era: h.cluster.era(), owner: h.cluster.owner, created: time.Now(),
		hibernated: h.chance(6), archive: h.chance(20), sleepy: h.chance(3), graceful: h.chance(4), mustRestore: h.chance(3) && !h.truth().mayBeBlank(),
	}
	p.yielding, p.alarm = h.chance(3), h.chance(4)
	if h.claim != nil {
		p.growth, p.lostCopy = h.claim.growth, h.claim.lostCopy
	}
	if h.past != nil && name == podName {
		if p.scheduled = !h.chance(4); h.chance(2) {
			p.rollback, p.reboot = pick(h, h.past.rollbacks), h.past.reboot
		}
	}
	h.cluster.pods, h.everyPod[p.uid] = append(h.cluster.pods, p), p
	h.edit(p, "is created on "+p.node.name, func() {})
	return p
}

// fork makes a pod that copies the VM of the given one.
func (h *history) fork(parent *pod) {
	p := h.create(forkName)
	*p = pod{uid: p.uid, name: p.name, node: parent.node, generation: p.generation, era: p.era, created: p.created}
	if h.past != nil {
		p.node = pick(h, h.nodes)
	}
	h.note(p.uid, "is a fork on", p.node.name)
	h.forkedAt = h.truth().disk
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
	if h.past != nil {
		h.past.OwnerRemoved(p.uid)
	}
	if _, watched := p.node.heard[p.uid]; watched && p.node.inTouch() {
		p.deleted = true
		p.node.departed[p.uid] = *p
	}
}

// othersOf gives every second pod an init container and a sidecar. So a VM also gains and loses them with a replacement pod.
func othersOf(uid string) []protocol.Container {
	if uid[len(uid)-1]%2 == 0 {
		return nil
	}
	return []protocol.Container{{Name: "setup", Role: protocol.Init, Image: "setup:1"}, {Name: "proxy", Role: protocol.Sidecar, Image: "proxy:1"}}
}

// intent is what the provider makes of a pod.
func (h *history) intent(p pod, gone bool) spec.Intent {
	in := spec.Intent{
		Pod: spec.Pod{UID: p.uid, Namespace: namespace, Name: p.name}, Generation: fmt.Sprint(p.generation),
		Spec: spec.VM{
			Name: vmName, Created: p.created, Image: "desktop:1", Backends: []string{"fake"}, Loss: p.loss, MustRestore: p.mustRestore, Archive: p.archive,
			Size: spec.Size{CPUs: 1, MemoryBytes: spec.MinMemory, DiskBytes: spec.MinDisk},
		},
	}
	for _, c := range othersOf(p.uid) {
		in.Spec.Others = append(in.Spec.Others, spec.Container{Name: c.Name, Role: c.Role, Image: c.Image})
	}
	in.Checkpoints, in.Spec.Rollback, in.Spec.Reboot = h.requestsOf(p), p.rollback, p.reboot
	if p.scheduled {
		in.Spec.CheckpointEvery, in.Spec.KeepCheckpoints = checkpointEvery, 2
	}
	if p.sleepy {
		in.Spec.SleepAfter = sleepAfter
	} else if p.yielding {
		in.Spec.SleepAfter = 24 * time.Hour
	}
	if p.alarm {
		in.Spec.WakeSchedule = "* * * * *"
	}
	if p.sleepy && p.graceful {
		in.Spec.Grace = 5 * time.Second
	}
	if p.owner != "" {
		in.Spec.Owner, in.Spec.Controller = p.owner, h.cluster.controller
	}
	if p.owner != "" && h.cluster.limited() && p.name != borrowerName {
		in.Spec.Lifetime.Controller = spec.Controller{APIVersion: "torpor.test/v1", Name: sandbox, UID: p.owner}
	}
	if p.name == forkName {
		in.Spec.Name, in.Spec.From.Parent = forkName, vmName
	}
	if h.claim != nil {
		h.claim.addTo(&in.Spec, p)
	}
	switch {
	case p.evicted, gone && !p.deleted, p.deleted && in.Spec.Lifetime.Limited():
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
	if h.past != nil {
		for _, c := range h.past.Deleted() {
			all = append(all, func() { h.forgetCheckpoint(c) })
		}
		for _, p := range h.cluster.pods {
			p.asked = fmt.Sprint(h.requestsOf(*p))
		}
	}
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
			if n.heard[p.uid] != *p {
				all = append(all, func() { n.hear(*p, false) })
			} else if p.deleted && n.isDoneWith(p) {
				all = append(all, func() { h.remove(p, "by its node") })
			}
		}
	}
	return all
}

func (n *node) isDoneWith(p *pod) bool {
	status, known := n.status(p.uid)
	return !known || status.Gone
}

func (n *node) sweep(pods []*pod) {
	n.note(n.name, "lists its pods")
	var present []string
	for _, p := range pods {
		present, n.heard[p.uid] = append(present, p.uid), pod{uid: p.uid, name: p.name, owner: p.owner, loss: p.loss, created: p.created}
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
