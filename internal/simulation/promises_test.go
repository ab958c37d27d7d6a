package simulation_test

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
)

// blank is the disk of a guest that has never run. One that runs writes a new number on its own.
const blank = "00000"

// truth is what the observer knows of the VM's newest state, from watching guests alone.
type truth struct {
	// disk is the newest, and empty until a guest has run. holder is a file that had it at the last look.
	disk, holder string
	// memory has what was in that of the guest which wrote each disk.
	memory map[string]string
	// deleted means that a pod which has the newest state has been deleted on purpose.
	deleted bool
	// heirs are the machines with which other pods had claimed a snapshot by then. Each keeps what it was told that it has.
	heirs []string
	// overruled is the word of a pod that has taken the name without that state.
	overruled machine.Loss
	// outcasts are the machines that have lost the name that way, and forsaken their disks.
	outcasts, forsaken []string
	// amnesia has the disks whose memory someone has ended.
	amnesia []string
}

func read(path string) string {
	data, _ := os.ReadFile(path) // One that is missing holds nothing.
	return string(data)
}

func (n *node) diskOf(id string) string { return n.state("vms", id, "data", "disk") }

// holds returns the node's file with the given disk, if it has one.
func (n *node) holds(disk string) string {
	entries, _ := os.ReadDir(n.machines())
	for _, entry := range entries {
		if path := n.diskOf(entry.Name()); disk != "" && read(path) == disk {
			return path
		}
	}
	return ""
}

// savedDisk is that of the snapshot that the node has under the VM's name.
func (n *node) savedDisk() string {
	copies, _ := machine.Copies(n.machines())
	for _, c := range copies {
		if c.Name == vmName && c.Saved {
			return read(filepath.Join(c.Dir, "disk"))
		}
	}
	return ""
}

// heirs lists the saved machines of pods that stay.
func (h *history) heirs() (ids []string) {
	for _, p := range h.cluster.pods {
		copies, _ := machine.Copies(p.node.machines())
		for _, c := range copies {
			if c.Saved && c.Pod.UID == p.uid && !p.deleted {
				ids = append(ids, filepath.Base(filepath.Dir(c.Dir)))
			}
		}
	}
	return ids
}

func (t *truth) mayBeBlank() bool {
	return t.disk == "" || t.deleted || t.overruled == machine.DeclareLost
}

// work has a running guest change its disk.
func (t *truth) work(h *history, g *guest) {
	if t.memory == nil {
		t.memory = map[string]string{}
	}
	path, disk := g.spec.Disks[0].Path, fmt.Sprintf("%05d", len(t.memory)+1)
	h.note(g.node.name, "has the guest", short(g.machine), "write", disk, "over", read(path))
	t.memory[disk] = read(g.spec.MemoryFile)
	if err := os.WriteFile(path, []byte(disk), 0o600); err != nil {
		h.violate("a running guest cannot write to its disk: %v", err)
	}
	if slices.Contains(t.outcasts, g.machine) {
		t.forsaken = append(t.forsaken, disk)
	} else {
		t.disk, t.holder = disk, path
	}
	if t.deleted {
		t.amnesia = append(t.amnesia, disk) // Its pod's deletion is about to end it.
	}
}

func (t *truth) killed(g *guest) { t.amnesia = append(t.amnesia, read(g.spec.Disks[0].Path)) }

// swapped notes a pod's word on state that it has gone without.
func (t *truth) swapped(n *node, old, next machine.Deed) {
	t.outcasts = slices.DeleteFunc(t.outcasts, func(id string) bool { return id == next.Machine })
	if loss := n.wants[next.Pod.UID].Spec.Loss; loss != machine.AwaitState && old.Machine != "" && old.Machine != next.Machine && read(n.diskOf(next.Machine)) != t.disk {
		t.overruled, t.outcasts, t.forsaken = max(t.overruled, loss), append(t.outcasts, old.Machine), append(t.forsaken, t.disk)
	}
}

// resumed checks what a guest runs on with.
func (t *truth) resumed(h *history, g *guest, memory string) {
	disk, outcast := read(g.spec.Disks[0].Path), slices.Contains(t.outcasts, g.machine)
	switch {
	case outcast, disk == t.disk, t.deleted && slices.Contains(t.heirs, g.machine):
	case t.overruled == machine.RestoreOlder && slices.Contains(slices.Collect(maps.Values(h.store.disks)), disk):
	case disk == blank && !t.mayBeBlank():
		h.violate("promise 3: a blank guest runs, and the name has the state %s", t.disk)
	case disk != blank && t.overruled != machine.RestoreOlder && (!t.mayBeBlank() || !slices.Contains(t.forsaken, disk)):
		h.violate("promise 3: the guest is rolled back from %s to %s", t.disk, disk)
	}
	// A fake guest's memory ends with how often it has been resumed.
	switch first, booted := !g.ran, strings.HasSuffix(memory, " 0\n"); {
	case first && booted && disk != blank && !slices.Contains(t.amnesia, disk):
		h.violate("promise 5: the guest boots anew on %s, and no one had ended its hypervisor", disk)
	case first && !booted && memory != t.memory[disk]:
		h.violate("promise 3: the memory %q resumes over the disk %s, which belongs with %q", memory, disk, t.memory[disk])
	case first && !booted && t.holder != g.spec.Disks[0].Path:
		h.saw("moved with its memory")
	}
	if g.ran, g.running = true, true; !outcast {
		t.deleted, t.overruled = false, machine.AwaitState
	}
	t.work(h, g)
}

// checkPromises is called after every step. Finish checks the second: that every wish is heard.
func (h *history) checkPromises() {
	t, running := &h.truth, 0
	for _, n := range h.nodes {
		guests := n.guests()
		for _, g := range guests {
			if g.running && !slices.Contains(t.outcasts, g.machine) {
				running++
			}
		}
		for uid, in := range n.wants {
			switch status, known := n.status(uid); {
			case !known:
				delete(n.wants, uid)
			case in.Want == lifecycle.Delete && status.ID != "" && !t.deleted:
				if t.deleted = read(n.diskOf(status.ID)) == t.disk; t.deleted {
					t.amnesia, t.heirs = append(t.amnesia, t.disk), h.heirs()
				}
			case !in.Want.Leaving():
				h.checkStatus(n, uid, status, guests)
			}
		}
	}
	if running > 1 {
		h.violate("promise 4: %d guests run under one name", running)
	}
	if t.mayBeBlank() || t.overruled != machine.AwaitState || h.store.disk == t.disk || read(t.holder) == t.disk {
		return
	}
	if t.holder = cmp.Or(h.nodes[0].holds(t.disk), h.nodes[1].holds(t.disk)); t.holder == "" {
		h.violate("promise 3: the state %s is on no node, and the registry's tag has %q", t.disk, h.store.disk)
	}
}

// checkStatus is the first promise.
func (h *history) checkStatus(n *node, uid string, status machine.Status, guests []*guest) {
	var g *guest
	if at := slices.IndexFunc(guests, func(g *guest) bool { return g.machine == status.ID }); at >= 0 {
		g = guests[at]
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
	case state == lifecycle.Failed && status.Reason == lifecycle.StateLost && (h.truth.mayBeBlank() || n.wants[uid].Spec.MustRestore && status.ID == ""):
	case state == lifecycle.Failed:
		h.violate("promise 1: %s has failed, of a fault that passes: %s: %s", uid, status.Reason, status.Message)
	}
}
