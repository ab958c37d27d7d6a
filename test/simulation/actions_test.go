package simulation_test

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/test/testenv"
)

// act has one thing happen, from among those that can.
func (h *history) act() {
	type action struct {
		weight int
		do     func()
	}
	var actions []action
	offer := func(weight int, can bool, do func()) {
		if can {
			actions = append(actions, action{weight, do})
		}
	}
	offer(40, h.named(podName) == nil, func() { h.create(podName) })
	offer(1, h.named(rivalName) == nil, func() { h.create(rivalName) })
	offer(3, true, func() { h.wait(time.Duration(h.IntN(40)) * time.Second) })
	offer(1, len(h.waiting) > 0, func() { h.note("every call hangs for a while"); time.Sleep(20 * time.Second) })
	offer(3+12*count(h.named(podName) == nil), true, func() { h.wait(keepUnclaimed + 2*reviewEvery) })
	offer(2+8*count(h.store.backup == nil && len(h.store.disks) > 0), true, func() { h.note("the registry is backed up"); h.store.backUp() })
	if len(h.store.disks) > 0 && h.past == nil {
		weight := 1 + 4*count(h.named(podName) == nil)
		offer(2*weight, true, func() { h.harmRegistry("someone deletes the tags", h.store.untag) })
		offer(weight, true, func() { h.harmRegistry("the registry loses everything", h.store.lose) })
		offer(3*weight, h.store.backup != nil, func() { h.harmRegistry("the registry is restored from its backup", h.store.restore) })
		offer(weight, true, func() { h.harmRegistry("a blob rots in the registry", h.store.rot) })
	}
	offer(2+12*count(len(h.cluster.pods) == 0), h.truth().disk != "" && h.claim == nil && h.past == nil && !h.cluster.limited(), h.renewNamespace)
	offer(8+20*count(h.named(podName) == nil), h.cluster.limited() && h.named(forkName) == nil, h.renewSandbox)
	offer(8, len(h.cluster.pods) == 0 && strings.HasPrefix(h.cluster.controller, "CocoonSet/") && h.past == nil, h.renewSet)
	if h.past != nil {
		h.offerCheckpointActions(offer)
	}
	if h.claim != nil {
		h.offerClaimActions(offer)
	}
	for _, p := range h.cluster.pods {
		status, _ := p.node.status(p.uid)
		if p.name == forkName || p.name == borrowerName {
			offer(2+10*count(p.name == borrowerName), !p.deleted, func() { h.edit(p, "is deleted", func() { p.deleted = true }) })
			continue
		}
		offer(5+10*count(p.yielding), h.forkedAt == "" && h.truth().disk != "" && h.named(forkName) == nil && h.claim == nil, func() {
			if h.chance(2) {
				p.node.toggle(&p.node.crowded, "left with memory for one guest")
				h.wait(10 * time.Second)
			}
			h.fork(p)
			h.wait(2 * time.Second)
		})
		offer(10, status.State == lifecycle.Hibernated && p.hibernated && !p.deleted && h.past == nil, func() { h.outliveBackup(p) })
		offer(6, status.State == lifecycle.Hibernated && p.hibernated, func() { h.edit(p, "is released", func() { p.deleted = true }); h.run(40) })
		offer(10, !p.deleted, func() { h.edit(p, "is asked to hibernate or wake", func() { p.hibernated = !p.hibernated }) })
		offer(2, !p.deleted, func() { h.edit(p, "may sleep, or no longer", func() { p.sleepy = !p.sleepy }) })
		offer(30, p.sleepy && status.State == lifecycle.Ready && !status.Sleep.Asleep, h.nodOff)
		offer(15, p.sleepy && status.ID != "", func() { p.node.daemon.call(status.ID) })
		offer(1, status.Sleep.Asleep, func() { p.node.loseTap(status.ID); h.wait(40 * time.Second) })
		offer(3, status.Sleep.Asleep, func() {
			p.node.toggle(&p.node.apiCut, "cut from the API server")
			p.node.crash()
			p.node.start()
			h.run(h.IntN(8))
			p.node.daemon.call(status.ID)
		})
		offer(2, !p.deleted, func() { h.edit(p, "is deleted", func() { p.deleted = true }) })
		offer(4, !p.deleted, func() { h.evict(p) })
		offer(1, !p.deleted, func() { h.edit(p, "is released", func() { p.deleted, p.hibernated = true, true }) })
		// That is what people do about a node that does not answer.
		offer(map[bool]int{true: 1, false: 15}[p.node.inTouch()], true, func() { h.remove(p, "by force") })
		offer(30, status.Reason == lifecycle.StateElsewhere && p.loss == spec.AwaitState, func() {
			h.edit(p, "gives up the newest state", func() { p.loss = pick(h, []spec.Loss{spec.RestoreOlder, spec.DeclareLost}) })
		})
	}
	for _, n := range h.nodes {
		busy := slices.ContainsFunc(h.waiting, func(c *call) bool { return c.node == n })
		offer(map[bool]int{true: 10, false: 1}[busy], n.daemon != nil, func() {
			n.crash()
			if !h.chance(4) {
				n.start()
			}
		})
		offer(3, n.daemon == nil, n.start)
		offer(2, true, func() { n.toggle(&n.apiCut, "cut from the API server") })
		offer(1, true, func() { n.toggle(&n.registryCut, "cut from the registry") })
		offer(1, true, func() { n.setFull(!n.full) })
		for _, g := range n.guests() {
			offer(4, g.running, func() { h.work(g) })
			offer(1, true, func() { g.kill() })
			offer(1, g.running, func() {
				h.note(n.name, "is short of memory for a while")
				n.short.Store(true)
				h.wait(35 * time.Second)
				n.short.Store(false)
			})
			offer(1, g.running, func() { n.loseTap(g.machine); h.wait(20 * time.Second) })
		}
	}
	total := 0
	for _, a := range actions {
		total += a.weight
	}
	choice := h.IntN(total)
	for _, a := range actions {
		choice -= a.weight
		if choice < 0 {
			a.do()
			return
		}
	}
}

func count(holds bool) int {
	if holds {
		return 1
	}
	return 0
}

func (h *history) harmRegistry(what string, harm func()) {
	h.note(what)
	h.store.harmed, h.wasLost = true, h.wasLost || h.anyLost()
	for path := range h.store.tagged {
		name, _, _ := strings.Cut(repositoryOf(path), "__")
		h.store.harmedNames[name] = true
	}
	harm()
	if h.chance(3) {
		h.wait(3 * reviewEvery)
	}
}

// outliveBackup has a hibernated VM run past a backup of the registry and lose its pod, and then restores the backup.
func (h *history) outliveBackup(p *pod) {
	h.note("the registry is backed up")
	h.store.backUp()
	for _, change := range []func(){
		func() { p.hibernated = false },
		func() { p.hibernated = true },
		func() { p.deleted, p.evicted = true, h.chance(2) },
	} {
		h.edit(p, "goes through a cycle", change)
		h.wait(time.Second)
	}
	h.harmRegistry("the registry is restored from its backup", h.store.restore)
}

func (h *history) openNamespace() {
	h.cluster.namespace = h.cluster.RenewNamespace(namespace)
	if h.cluster.controller != "" {
		h.cluster.owner = h.cluster.AddSet(namespace, podName)
	}
	h.truths[h.cluster.era()] = new(truth)
}

// renewNamespace deletes the namespace with its pods, by force those that take long, and makes another of its name.
func (h *history) renewNamespace() {
	if h.named(forkName) != nil {
		return
	}
	for _, p := range h.cluster.pods {
		h.edit(p, "goes with its namespace", func() { p.deleted, p.hibernated = true, p.hibernated || h.chance(2) })
	}
	h.wait(time.Second)
	for len(h.cluster.pods) > 0 {
		h.remove(h.cluster.pods[0], "by force")
	}
	if strings.HasPrefix(h.cluster.controller, "CocoonSet/") {
		h.renewSet()
	}
	h.openNamespace()
	h.note("the namespace is made anew, as", h.cluster.namespace.UID)
	if h.chance(3) {
		h.note("it is handed the earlier state")
		h.cluster.GrantHandOver(h.cluster.namespace, "")
		h.granted[h.cluster.namespace.UID] = true
	}
}

// renewSet deletes the CocoonSet and then its tag, as cocoon-operator does, and makes another of its name.
func (h *history) renewSet() {
	h.note("the CocoonSet is deleted with its tag, and made anew")
	h.cluster.owner = h.cluster.AddSet(namespace, podName)
	h.store.untag()
	h.store.harmed = true
	for _, t := range h.truths {
		t.setDeleted = true
	}
}

// wait lets the daemons work for so long.
func (h *history) wait(d time.Duration) {
	h.note("waiting for", d.String())
	for until := time.Now().Add(d); time.Now().Before(until); {
		if !h.step() {
			h.pass(time.Until(until))
		}
	}
}

// heal ends every fault, and has each pod that is going go.
func (h *history) heal() {
	h.note("the faults end")
	h.calm = true
	for _, n := range h.nodes {
		n.apiCut.Store(false)
		n.registryCut.Store(false)
		n.crowded.Store(false)
		n.setFull(false)
		if n.daemon == nil {
			n.start()
		}
	}
	if rival := h.named(rivalName); rival != nil && !rival.deleted {
		h.evict(rival)
	}
	for _, name := range []string{forkName, borrowerName} {
		if p := h.named(name); p != nil && !p.deleted {
			h.edit(p, "is deleted", func() { p.deleted = true })
		}
	}
	h.settle("every deleted pod is gone", func() bool {
		return !slices.ContainsFunc(h.cluster.pods, func(p *pod) bool { return p.deleted })
	})
}

// finish sees the guest's state once more, deletes it, and looks for what is left.
func (h *history) finish() {
	p := h.named(podName)
	if p == nil {
		p = h.create(podName)
	}
	replaced := 0
	reach := func(state lifecycle.State) {
		h.settle("the pod is "+string(state), func() bool {
			status, _ := p.node.status(p.uid)
			if p.mustRestore && (h.truth().mayBeBlank() || h.lost(h.truth()) || status.Reason == lifecycle.VolumeChanged) {
				h.edit(p, "may start blank", func() { p.mustRestore = false })
			}
			if h.claim != nil {
				h.giveUpLostVolume(status)
			}
			stuck := status.Reason == lifecycle.StateElsewhere || status.Reason == lifecycle.StateLost || status.Reason == lifecycle.Registry
			if stuck && h.anyLost() && (p.loss != spec.DeclareLost || status.ID != "") && replaced < 2 {
				h.saw("lost in the registry")
				hibernated := p.hibernated
				h.remove(p, "since its state is lost")
				p, replaced = h.create(podName), replaced+1
				h.edit(p, "declares that", func() { p.loss, p.mustRestore, p.hibernated = spec.DeclareLost, false, hibernated })
				return false
			}
			served := status.Rollback.Done || p.rollback.Request == ""
			return status.State == state && status.Generation == fmt.Sprint(p.generation) && served && len(h.requestsOf(*p)) == 0
		})
	}
	if p.hibernated {
		reach(lifecycle.Hibernated)
		h.edit(p, "is asked to wake", func() { p.hibernated = false })
	}
	reach(lifecycle.Ready)
	if p.sleepy {
		h.finishSleep(p)
	}
	h.edit(p, "is deleted", func() { p.deleted = true })
	h.settle("the pod is gone", func() bool { return len(h.cluster.pods) == 0 })

	if h.past != nil {
		defer h.finishCheckpoints()
	}
	if h.cluster.limited() {
		h.finishSandbox()
	}
	h.checkSetAside()
	if len(h.setAside) > 0 {
		h.wait(keepUnclaimed + 2*reviewEvery)
	}

	// An administrator discards what earlier namespaces have left, and what was set aside.
	h.checkSetAside()
	if len(h.truths) > 1 && !h.cluster.limited() {
		for _, t := range h.truths {
			t.discarded = true
		}
		h.discardSavedState(vmName)
	}
	// A fork is kept if its pod was deleted just as it was saved, or went with its node.
	if h.forkRan || len(h.wasOutOfService) > 0 {
		h.discardSavedState(forkName)
	}
	if h.claim != nil {
		h.discardSavedState(borrowerName)
		h.reclaim()
	}
	h.settle("nothing is left", func() bool {
		h.removeSetAside()
		return h.describe() == ""
	})
}

// removeSetAside does what `torpor vm rm --force` does to each VM that has lost its name, and `torpor snapshot rm --force` to such a volume.
func (h *history) removeSetAside() {
	for _, n := range h.nodes {
		for _, c := range n.copies() {
			switch id := machineOf(c); {
			case !strings.Contains(c.Name, "__lost-") || h.removed[id]:
			case strings.HasPrefix(c.Name, volumeName):
				h.removed[id] = c.Discard(h.Context(), func() error { return nil }) == nil
			default:
				h.removed[id] = true
				go func() { _, _ = n.daemon.manager.Remove(h.Context(), id, true) }() // What is left shows a failure.
			}
		}
	}
}

// describe lists all that exists, apart from blobs and tags.
func (h *history) describe() string {
	var all []string
	for _, p := range h.cluster.pods {
		status, _ := p.node.status(p.uid)
		all = append(all, fmt.Sprintf("pod %s on %s: %s %s %s", p.uid, p.node.name, status.State, status.Reason, status.Message))
	}
	all = append(all, h.describeLeases()...)
	for _, n := range h.nodes {
		for _, entry := range testenv.Value(os.ReadDir(n.machines()))(h) {
			all = append(all, n.name+" has the directory "+entry.Name())
		}
		if len(n.host.Dirs())+len(n.taps)+len(n.leases) > 0 {
			all = append(all, fmt.Sprintf("%s has the VMs %v, the taps %v and the leases %v", n.name, n.host.Dirs(), n.taps, n.leases))
		}
		if n.daemon != nil && n.daemon.ports.Listeners() > 0 {
			all = append(all, n.name+" listens on a port")
		}
	}
	return strings.Join(all, "\n")
}

func (g *guest) kill() {
	g.node.note(g.node.name, "loses the hypervisor of", short(g.machine))
	g.node.killed(g)
	testenv.Must(g.node, g.Stop(context.Background()))
}

func short(id string) string { return id[:min(len(id), 4)] }
