package simulation_test

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/torpor/torpor/internal/machine/gc"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
)

// blank is the disk of a guest that has never run. One that runs writes a new number on its own.
const blank = "00000"

// observer knows each namespace's newest state, from watching guests and what pods have asked for.
type observer struct {
	// truths is by era. A namespace that was handed the state of another shares its truth.
	truths   map[string]*truth
	granted  map[string]bool
	everyPod map[string]*pod
	// written has, for each disk, the VM that wrote it and what was in its memory then.
	written map[string]writing
	// amnesia has the disks whose memory someone has ended, or that were saved before their guest ran.
	amnesia map[string]bool
	// outcasts are the machines that a pod has gone on without.
	outcasts map[string]bool
	// setAside has the directories that keep such a machine's state, and removed the machines that an administrator has removed.
	setAside, removed map[string]bool
	// wasLost is true if state was lost before the registry's last change, which may have brought it back.
	wasLost bool
	// wasOutOfService has the nodes that have been.
	wasOutOfService map[string]bool
	// forkedAt was the newest disk when the fork's pod was made.
	forkedAt string
	forkRan  bool
}

type writing struct {
	truth       *truth
	memory      string
	memoryBytes int64
}

// truth is one namespace's VM.
type truth struct {
	// disk is the newest, and empty until a guest has run. holder is a file that had it at the last look.
	disk, holder string
	// deleted is true once a pod whose guest was awake with the newest state has been deleted on purpose.
	deleted bool
	// setDeleted is true if its CocoonSet and its tag have been deleted, and it has not run for another set since.
	setDeleted bool
	// discarded is true once an administrator has given it up, whatever it does afterwards.
	discarded bool
}

func newObserver() observer {
	return observer{
		truths: map[string]*truth{}, granted: map[string]bool{}, everyPod: map[string]*pod{}, written: map[string]writing{},
		amnesia: map[string]bool{}, outcasts: map[string]bool{}, setAside: map[string]bool{}, removed: map[string]bool{}, wasOutOfService: map[string]bool{},
	}
}

func (t *truth) mayBeBlank() bool { return t.disk == "" || t.deleted || t.setDeleted || t.discarded }

// truth is that of the namespace that exists now.
func (h *history) truth() *truth { return h.truths[h.cluster.era()] }

func (h *history) truthOfPod(uid string) *truth { return h.truths[h.everyPod[uid].era] }

// truthOf returns nil for a fork and a borrower.
func (h *history) truthOf(n *node, id string) *truth {
	if p := h.podOf(n, id); p != nil {
		return h.truths[p.era]
	}
	return nil
}

// podOf returns the last pod of a VM, or nil for a fork and a borrower.
func (h *history) podOf(n *node, id string) *pod {
	if r, has := n.record(id); has && r.Pod.Name != forkName && r.Pod.Name != borrowerName {
		return h.everyPod[r.Pod.UID]
	}
	return nil
}

// read returns the text at the start of a file. One that is missing holds nothing, and an empty volume is blank.
func read(path string) string {
	f, _ := os.Open(path)
	defer f.Close()
	data, _ := io.ReadAll(io.LimitReader(f, 256))
	if len(data) > 0 && data[0] == 0 {
		return blank
	}
	return strings.TrimRight(string(data), "\x00")
}

func machineOf(c gc.Copy) string { return filepath.Base(filepath.Dir(c.Dir)) }

func (n *node) copies() []gc.Copy {
	copies, _ := gc.Copies(state.Root(n.machines())) // A record that is being removed is none.
	return copies
}

// record is much quicker than copies, which also opens each snapshot.
func (n *node) record(id string) (_ state.Record, has bool) {
	r, err := state.Root(n.machines()).Dir(id).ReadRecord()
	return r, err == nil
}

func (n *node) diskOf(id string) string { return n.state("vms", id, "data", "disk") }

// holds returns the node's file with the given disk, if a machine other than a fork has one.
func (n *node) holds(disk string) string {
	dirs, _ := state.Root(n.machines()).Dirs() // A directory that cannot be listed holds nothing.
	for _, dir := range dirs {
		id := dir.ID()
		if n.outcasts[id] || read(n.diskOf(id)) != disk {
			continue
		}
		if r, has := n.record(id); has && r.Pod.Name != forkName {
			return n.diskOf(id)
		}
	}
	return ""
}

// savedDisk is that of the node's snapshot with the given ID.
func (n *node) savedDisk(id string) string {
	for _, c := range n.copies() {
		if c.Saved && c.ID == id && c.Absence == nil {
			return read(filepath.Join(c.Dir, "disk"))
		}
	}
	return ""
}

// lost reports whether harm to the registry has taken the last copy of a VM's newest state.
func (h *history) lost(t *truth) bool {
	return h.store.harmed && t.disk != "" && !h.store.hasWhole(t.disk, h.cluster.Leases()) && h.nodes[0].holds(t.disk)+h.nodes[1].holds(t.disk) == ""
}

// lostOther reports whether the pod is a fork or a borrower whose only copy was in a registry that came to harm.
func (n *node) lostOther(uid, id string) bool {
	name := n.wants[uid].Spec.Name
	return name != vmName && n.store.harmedNames[name] && read(n.diskOf(id)) == ""
}

// anyLost is lost for the namespace's own VM, and for any that it may be handed.
func (h *history) anyLost() bool {
	for _, t := range h.truths {
		if (t == h.truth() || h.granted[h.cluster.namespace.UID]) && h.lost(t) {
			return true
		}
	}
	return false
}

// work has a running guest change its disk.
func (h *history) work(g *guest) {
	t, path, disk := g.truth, g.spec.Disks[0].Path, fmt.Sprintf("%05d", len(h.written)+1)
	h.note(g.node.name, "has the guest", short(g.machine), "write", disk, "over", read(path))
	h.written[disk] = writing{t, read(g.spec.MemoryFile), g.spec.MemoryBytes}
	if err := os.WriteFile(path, []byte(disk), 0o600); err != nil {
		h.violate("a running guest cannot write to its disk: %v", err)
	}
	if len(g.spec.Disks) > 1 {
		h.writeVolume(g, disk)
	}
	if t != nil && !h.outcasts[g.machine] {
		t.disk, t.holder = disk, path
		h.amnesia[disk] = t.deleted // Its pod's deletion is about to end it.
	}
}

func (h *history) killed(g *guest) { g.killed, h.amnesia[read(g.spec.Disks[0].Path)] = true, true }

// deleting is for a machine whose pod has been deleted on purpose. That gives up its state unless it is hibernated.
func (h *history) deleting(n *node, t *truth, id string) {
	if t.deleted || h.outcasts[id] || read(n.diskOf(id)) != t.disk {
		return
	}
	r, has := n.record(id)
	t.deleted = has && !r.Hibernated()
	if t.deleted {
		h.amnesia[t.disk] = true
	}
}

func (h *history) handedOver(from, to string) {
	h.saw("handed over")
	if !h.granted[to] || !h.truths[to].mayBeBlank() {
		h.violate("%s is handed the state of %s, and has its own or no permission", to, from)
	}
	h.truths[to] = h.truths[from]
}

// takeover is a change of a name's holder.
type takeover struct {
	pod, machine string
	// disk is that of the snapshot that the new holder starts from, if it has one.
	disk string
	from string
	// fromMayRun is true if the last holder could run its guest without another word.
	fromMayRun bool
	// fromLost is true if its node has been out of service.
	fromLost bool
}

// nameTaken lets a pod go on without the newest state if, and only if, it has asked for that.
func (h *history) nameTaken(n *node, change takeover) {
	t, loss := h.truthOfPod(change.pod), n.wants[change.pod].Spec.Loss
	delete(h.outcasts, change.machine)
	if change.fromLost && loss == spec.AwaitState && n.wants[change.pod].Spec.CheckpointEvery > 0 && change.disk != "" {
		h.recovered(n, t, change)
	}
	if loss == spec.AwaitState || change.from == change.machine {
		return
	}
	if change.fromMayRun {
		h.outcasts[change.from], t.holder = true, ""
	}
	switch disk := cmp.Or(change.disk, read(n.diskOf(change.machine))); {
	case disk == t.disk:
	case loss == spec.DeclareLost && disk == "" && change.from != "":
		*t = truth{}
		h.past.restartAt("", len(h.written))
	case loss == spec.RestoreOlder && h.written[disk].truth == t:
		*t = truth{disk: disk}
		h.store.adopt(disk)
		h.past.restartAt(disk, len(h.written))
	}
}

// saving takes a guest that is saved before it has ever run for one that has, so that its snapshot differs from a blank disk.
func (h *history) saving(g *guest) {
	if !g.ran && !g.killed {
		memory := read(g.spec.MemoryFile)
		h.resumed(g, memory)
		h.amnesia[read(g.spec.Disks[0].Path)] = neverResumed(memory)
	}
}

// neverResumed goes by a fake guest's memory, which ends with how often it has been resumed.
func neverResumed(memory string) bool { return strings.HasSuffix(memory, " 0\n") }

// resumed checks what a guest runs on with.
func (h *history) resumed(g *guest, memory string) {
	t, disk, first := g.truth, read(g.spec.Disks[0].Path), !g.ran
	g.ran, g.running = true, true
	cause := first && h.resumedWithVolume(g, disk, neverResumed(memory))
	cause = cause || h.past != nil && h.past.reboot != ""
	if t == nil {
		h.forkResumed(g, disk)
		return
	}
	outcast := h.outcasts[g.machine]
	switch {
	case disk != blank && h.written[disk].truth != t:
		h.violate("promise 3: a guest runs with the disk %s of another namespace or sandbox", disk)
	case outcast, disk == t.disk:
	case disk == blank && !t.mayBeBlank():
		h.violate("promise 3: a blank guest runs, and the name has the state %s", t.disk)
	case disk != blank && t.mayBeBlank() && slices.Contains(h.store.restored, disk):
		// The name had no state, and someone has put a snapshot under its tag.
	case disk != blank:
		h.violate("promise 3: the guest is rolled back from %s to %s", t.disk, disk)
	}
	switch booted := neverResumed(memory); {
	case first && booted && disk != blank && !h.amnesia[disk] && !cause:
		h.violate("promise 5: the guest boots anew on %s, and no one had ended its hypervisor", disk)
	case first && !booted && memory != h.written[disk].memory:
		h.violate("promise 3: the memory %q resumes over the disk %s, which belongs with %q", memory, disk, h.written[disk].memory)
	case first && !booted && t.holder != g.spec.Disks[0].Path:
		h.saw("moved with its memory")
	}
	if first && disk == blank && !outcast && h.past != nil {
		// A request holds for each new VM.
		clear(h.past.served)
		h.past.restartAt("", len(h.written))
	}
	if !outcast {
		// A node that lags may still run the guest for a pod of the deleted CocoonSet.
		p := h.podOf(g.node, g.machine)
		t.deleted, t.setDeleted = false, t.setDeleted && p != nil && p.owner != h.cluster.owner
	}
	h.work(g)
}

// forkResumed checks that a fork has all that its parent did before the fork's pod was made, and nothing of another namespace.
func (h *history) forkResumed(g *guest, disk string) {
	h.forkRan = true
	switch source := h.written[disk].truth; {
	case source == nil && disk != blank: // The fork has written it.
	case source == nil && h.claim != nil: // A borrower is no fork, and starts blank.
	case source != h.truth() && !h.granted[h.cluster.namespace.UID]:
		h.violate("a fork runs with the disk %s, which is not of its namespace's VM", disk)
	case disk < h.forkedAt && source == h.truth() && len(h.outcasts) == 0 && disk < source.disk && (h.past == nil || !h.past.wentBack):
		h.violate("a fork that was made at %s runs with the older disk %s", h.forkedAt, disk)
	}
	h.work(g)
}
