package simulation_test

import (
	"cmp"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
)

// checkPromises is called after every step. Finish checks the second: that every wish is heard.
func (h *history) checkPromises() {
	running := map[*truth]int{}
	for _, n := range h.nodes {
		guests := n.guests()
		for _, g := range guests {
			if g.running && g.truth != nil && !h.outcasts[g.machine] {
				running[g.truth]++
				if running[g.truth] > 1 {
					h.violate("promise 4: two guests run under one name")
				}
			}
		}
		for uid, in := range n.wants {
			switch status, known := n.status(uid); {
			case !known:
				delete(n.wants, uid)
			case in.Want == lifecycle.Delete && status.ID != "" && in.Spec.Name == vmName:
				h.deleting(n, h.truthOfPod(uid), status.ID)
			case in.Spec.Name == forkName && status.Reason == lifecycle.InvalidPod && len(h.truths) > 1:
			case !in.Want.Leaving():
				h.checkStatus(n, uid, status, guests)
				h.checkContainers(uid, status)
			}
		}
	}
	for _, t := range h.truths {
		h.checkCopies(t)
	}
	if h.claim != nil {
		h.checkVolume()
	}
}

// checkCopies is the third promise, for files. The last node to have the newest state must have read
// it back from the registry before it let go, and no node may take the tag from it after that.
func (h *history) checkCopies(t *truth) {
	if t.mayBeBlank() || t.holder != "" && read(t.holder) == t.disk {
		return
	}
	had := t.holder != ""
	t.holder = cmp.Or(h.nodes[0].holds(t.disk), h.nodes[1].holds(t.disk))
	if t.holder != "" {
		return
	}
	if had {
		h.saw("a spare copy went")
	}
	if had && !h.nodes[0].readBack[t.disk] && !h.nodes[1].readBack[t.disk] {
		h.violate("promise 3: the last copy of %s on a node is gone, and no one has read the registry's", t.disk)
	} else if !h.store.taggedByNode(t.disk) && !h.past.isReplacing(t.disk) {
		h.violate("promise 3: the state %s is on no node, and the nodes have given the tags to %v", t.disk, h.store.tagged)
	}
}

// checkSetAside fails if a VM that has lost its name and its pod has left its node, as a timer would have it.
func (h *history) checkSetAside() {
	for _, n := range h.nodes {
		for _, c := range n.copies() {
			if strings.Contains(c.Name, "__lost-") && c.Absence == nil && !c.Left.IsZero() && !h.cluster.limited() {
				h.setAside[c.Dir] = true
				if time.Since(c.Left) > keepUnclaimed+reviewEvery {
					h.saw("outlasted its time")
				}
			}
		}
	}
	for dir := range h.setAside {
		if read(filepath.Join(dir, "disk")) == "" {
			h.violate("promise 3: the only copy in %s is gone", dir)
		}
	}
}

// checkStatus is the first promise.
func (h *history) checkStatus(n *node, uid string, status machine.Status, guests []*guest) {
	var g *guest
	if at := slices.IndexFunc(guests, func(g *guest) bool { return g.machine == status.ID }); at >= 0 {
		g = guests[at]
	}
	if status.Sleep.Asleep && n.wants[uid].Spec.SleepAfter > sleepAfter && n.crowded.Load() {
		h.saw("slept to make room")
	}
	// A daemon that is in the middle of a call has not looked again yet.
	looked := !slices.ContainsFunc(h.waiting, func(c *call) bool { return c.node == n })
	switch state := status.State; {
	case status.Withheld:
	case state == lifecycle.Ready && g != nil && g.pod != "" && g.pod != uid:
		h.violate("%s is ready with the running guest of %s", uid, g.pod)
	case state == lifecycle.Ready && g != nil && g.running:
		g.pod = uid
	case status.Sleep.Asleep && g != nil && looked:
		h.violate("promise 1: %s sleeps, and has a hypervisor", uid)
	case status.Sleep.Asleep && status.Sleep.Reason == "" && looked && n.daemon.called[status.ID]:
		h.violate("promise 2: %s sleeps on, and a packet waits for it", uid)
	case state == lifecycle.Ready && (status.Sleep.Asleep || status.Sleep.Reason != ""):
	case state == lifecycle.Ready && looked:
		h.violate("promise 1: %s is ready, and its guest does not run", uid)
	case state == lifecycle.Hibernated && g != nil:
		h.violate("promise 1: %s is hibernated, and has a hypervisor", uid)
	case state == lifecycle.Failed && status.Reason == lifecycle.NameInUse:
	case state == lifecycle.Failed && status.Reason == lifecycle.StateLost && (h.truthOfPod(uid).mayBeBlank() || h.wasLost || h.anyLost() || n.wants[uid].Spec.MustRestore && status.ID == ""):
	case state == lifecycle.Failed && status.Reason == lifecycle.StateLost && (h.lost(h.truthOfPod(uid)) || n.lostOther(uid, status.ID)):
	case state == lifecycle.Failed:
		h.violate("promise 1: %s has failed, of a fault that passes: %s: %s", uid, status.Reason, status.Message)
	}
}

// checkContainers is the first promise for a pod's containers: they say what the pod's state does, also while its guest is saved.
func (h *history) checkContainers(uid string, status machine.Status) {
	for _, c := range status.Containers {
		switch {
		case status.State == lifecycle.Ready && (!c.Ready || c.Done != (c.Name == "setup") || c.Running == c.Done):
			h.violate("promise 1: %s is ready, and has the container %+v", uid, c)
		case status.State == lifecycle.Hibernated && c.Running:
			h.violate("promise 1: %s is hibernated, and its container %q runs", uid, c.Name)
		}
	}
}
