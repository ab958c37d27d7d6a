package simulation_test

import (
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/checkpoint"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/internal/machine/volumes"
	"github.com/torpor/torpor/test/testenv"
)

const (
	// In some histories, every pod has one claim. The borrower has that too, under a VM name of its own.
	borrowerName, volumeName = "borrower", "pv"
	volumeBytes              = 16 << 20
)

// claim is what the cluster and the observer know of that claim.
type claim struct {
	// truth's disk is "v" and the number that the last writer gave its own disk at the same time.
	truth
	// growth counts the MiB by which the claim and the pods' memory have been raised.
	growth int64
	// lostCopy is the copy that an annotation has given up.
	lostCopy string
	// shared is true once another VM has had the volume. That counts as a change, even if it never came to write.
	shared bool
}

// noDevices is the storage of a cluster that has only Torpor's own volumes.
type noDevices struct{ volumes.Storage }

func (noDevices) NodeIsGone(context.Context, string) bool { return false }

// addTo gives an intent the claim, and a resizePolicy that asks for a boot.
func (c *claim) addTo(wanted *spec.VM, p pod) {
	one := spec.Claim{Name: "home", Serial: "home", Volume: volumeName, Raw: true, Capacity: volumeBytes, Bytes: volumeBytes + p.growth<<20}
	if p.lostCopy != "" {
		one.Loss, one.LostCopy = spec.DeclareLost, p.lostCopy
	}
	wanted.Claims = []spec.Claim{one}
	wanted.Size.MemoryBytes += p.growth / 2 << 21
	wanted.Asked = spec.Asked{Size: wanted.Size, RestartMemory: "yes"}
	if p.name == borrowerName {
		wanted.Name, wanted.MustRestore, wanted.Archive = borrowerName, false, false
	}
}

// editClaim passes a change on to every pod.
func (h *history) editClaim(what string, change func()) {
	change()
	for _, p := range h.cluster.pods {
		h.edit(p, "has a claim that "+what, func() { p.growth, p.lostCopy = h.claim.growth, h.claim.lostCopy })
	}
}

func (h *history) offerClaimActions(offer func(weight int, can bool, do func())) {
	desk, borrower := h.named(podName), h.named(borrowerName)
	offer(4+20*count(desk == nil || desk.hibernated), borrower == nil, func() { h.create(borrowerName); h.claim.shared = true })
	offer(8, true, func() { h.editClaim("grows", func() { h.claim.growth++ }) })
}

// hasVolume is false for a guest that has only the copy which a lost node has kept.
func (h *history) hasVolume(g *guest) bool {
	return len(g.spec.Disks) > 1 && !h.outcasts[filepath.Base(filepath.Dir(filepath.Dir(g.spec.Disks[1].Path)))]
}

// writeVolume has a running guest write to its volume, which must hold what the last writer has left.
func (h *history) writeVolume(g *guest, number string) {
	c, path := h.claim, g.spec.Disks[1].Path
	if found := read(path); h.hasVolume(g) && found != c.disk && (found != blank || !c.mayBeBlank()) {
		h.violate("promise 3: a guest has the volume at %s, and its newest state is %s", found, c.disk)
	}
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err == nil {
		_, err = f.WriteString("v" + number)
		err = errors.Join(err, f.Close())
	}
	if err != nil {
		h.violate("a running guest cannot write to its volume: %v", err)
	}
	if !h.hasVolume(g) {
		return
	}
	if c.holder != "" && c.holder != path {
		h.saw("a volume moved")
	}
	c.truth = truth{disk: "v" + number, holder: path}
}

// resumedWithVolume checks that a guest's memory belongs with its volume. It reports whether
// a guest that boots anew has cause to: someone else has written to the volume, or it has another size.
func (h *history) resumedWithVolume(g *guest, disk string, booted bool) (cause bool) {
	if len(g.spec.Disks) < 2 {
		return h.claim != nil
	}
	belongs := read(g.spec.Disks[1].Path) == "v"+disk
	if !booted && !belongs {
		h.violate("promise 3: the memory of %s resumes over the volume %s", disk, read(g.spec.Disks[1].Path))
	}
	// A lost node that returns before its volume has been taken from it has the newer state of that.
	return !belongs || h.claim.shared || len(h.wasOutOfService) > 0 && len(h.outcasts) > 0 || g.spec.MemoryBytes != h.written[disk].memoryBytes
}

// noteResize marks a guest whose containers are being ended because its pod asks for another size.
func (n *node) noteResize(r state.Record) {
	if r.Machine.Memory.Rebooting.IsZero() {
		return
	}
	for _, g := range n.guests() {
		g.resizing = g.resizing || g.machine == r.ID && n.asksToResize(r.Pod.UID, g)
	}
}

func (n *node) asksToResize(uid string, g *guest) bool {
	in := n.wants[uid]
	return in.Want == lifecycle.Run && in.Spec.Size.MemoryBytes > g.spec.MemoryBytes
}

// stoppingToResize lets an unsaved guest lose its memory if its pod has asked for another size. The pod may be gone by now.
func (n *node) stoppingToResize(g *guest) {
	if r, has := n.record(g.machine); has && !r.Hibernated() && (g.resizing || n.asksToResize(r.Pod.UID, g) || n.wasTerminated(r)) {
		n.killed(g)
	}
}

// wasTerminated reports whether a VM's containers have been ended for a deleted pod that had a grace period.
func (h *history) wasTerminated(r state.Record) bool {
	return !r.Machine.Memory.Terminated.IsZero() &&
		slices.ContainsFunc(slices.Collect(maps.Values(h.everyPod)), func(p *pod) bool { return p.deleted && !p.evicted && p.graceful })
}

// checkVolume is the third and the fourth promise, for the volume.
func (h *history) checkVolume() {
	writers := 0
	for _, n := range h.nodes {
		for _, g := range n.guests() {
			writers += count(h.hasVolume(g))
		}
	}
	if writers > 1 {
		h.violate("promise 4: two hypervisors have one volume")
	}
	h.checkCopies(&h.claim.truth)
}

// giveUpLostVolume annotates the claim if harm to the registry has taken the volume's last copy, and a pod waits for that.
func (h *history) giveUpLostVolume(status machine.Status) {
	entry := testenv.Value(ownership.ReadVolume(h.Context(), h.cluster, spec.StoredName(volumeName)))(h)
	waits := (status.Reason == lifecycle.StateElsewhere || status.Reason == lifecycle.Registry) && strings.Contains(status.Message, "the claim home")
	if lost := h.lost(&h.claim.truth) || h.store.harmed && h.claim.disk == ""; waits && lost && entry.Machine != h.claim.lostCopy {
		h.editClaim("is declared lost", func() { h.claim.lostCopy, h.claim.discarded = entry.Machine, true })
	}
}

// reclaim does what each node's provisioner does once the claim is deleted.
func (h *history) reclaim() {
	h.note("the claim is deleted")
	h.claim.discarded = true
	var done atomic.Bool
	h.settle("the volume is reclaimed", func() bool {
		if done.Load() {
			return true
		}
		for _, n := range h.nodes {
			go func() {
				if n.daemon.manager.Volumes().Delete(h.Context(), volumeName) == nil {
					done.Store(true)
				}
			}()
		}
		return false
	})
	if slices.ContainsFunc(slices.Collect(maps.Keys(h.store.manifests)), func(path string) bool {
		return strings.Contains(path, "__volume") && (isHibernateTag(path) || strings.HasSuffix(path, checkpoint.StagedTag))
	}) {
		h.violate("a reclaimed volume still has its tag")
	}
}
