package simulation_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/checkpoint"
	"github.com/torpor/torpor/internal/machine/ownership/clustertest"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/testenv"
)

const checkpointEvery = 15 * time.Second

// past is what the cluster and the observer know of checkpoints. Only a history whose registry comes to no harm has any.
type past struct {
	clustertest.Catalog
	// direct reaches the registry without a step.
	direct *snapshot.Remote
	// taken has the disk of each checkpoint, and askedAt the newest disk when a user asked for it, by its UID.
	taken, askedAt map[string]string
	// derived has the disk of each snapshot that a node has made from another, by its ID, until the node's record has that.
	derived map[string]string
	// rollbacks are all requests so far, and reboot is the last of its kind. A replacement pod may have them too.
	rollbacks []spec.Rollback
	reboot    string
	served    map[string]bool
	// pushed is the newest disk that the registry has been given, and rank the number of the newest disk at that time.
	pushed, rank string
	// pushedAtLookup is what pushed was when each node last read the VM's tag.
	pushedAtLookup map[*node]string
	// wentBack is true once the VM has returned to an older state.
	wentBack bool
}

func newPast(h *history) *past {
	return &past{
		direct: testenv.Value(snapshot.OpenRemote(registryPrefix, snapshot.Options{Transport: h.store}))(h),
		taken:  map[string]string{}, askedAt: map[string]string{}, derived: map[string]string{}, served: map[string]bool{},
		rollbacks: []spec.Rollback{{}}, pushedAtLookup: map[*node]string{},
	}
}

// catalog is one daemon's way to the checkpoints. Each of its calls is a step.
type catalog struct{ api }

func (c catalog) Get(ctx context.Context, namespace, name string) (checkpoint.Checkpoint, error) {
	return request(ctx, c.api, "reads "+name, func() (checkpoint.Checkpoint, error) { return c.past.Get(ctx, namespace, name) })
}

func (c catalog) List(ctx context.Context, vm spec.Name) ([]checkpoint.Checkpoint, error) {
	return request(ctx, c.api, "lists checkpoints", func() ([]checkpoint.Checkpoint, error) { return c.past.List(ctx, vm) })
}

// write is refused for a pod that is not the node's, as by deploy/admission.yaml. Its answer may be lost.
func (c catalog) write(ctx context.Context, by spec.Pod, what string, do func() error) error {
	if err := c.reach(ctx, &c.apiCut, what); err != nil {
		return err
	}
	if p := c.named(by.Name); p == nil || p.node != c.node {
		return errors.New("that pod is not this node's")
	}
	return cmp.Or(do(), c.reach(ctx, &c.apiCut, "has the answer"))
}

func (c catalog) Ask(ctx context.Context, by spec.Pod, asked checkpoint.Checkpoint) (got checkpoint.Checkpoint, err error) {
	err = c.write(ctx, by, "asks for "+asked.Name, func() (err error) {
		got, err = c.past.Ask(ctx, by, asked)
		return err
	})
	return got, err
}

func (c catalog) Save(ctx context.Context, by spec.Pod, saved checkpoint.Checkpoint) error {
	return c.write(ctx, by, fmt.Sprint("says of ", saved.Name, ": taken ", saved.Taken(), " ", saved.Message), func() error {
		err := c.past.Save(ctx, by, saved)
		if err == nil && saved.Taken() && c.past.taken[saved.UID] == "" {
			c.checkpointTaken(saved)
		}
		return err
	})
}

func (c catalog) Delete(ctx context.Context, by spec.Pod, deleted checkpoint.Checkpoint) error {
	return c.write(ctx, by, "deletes "+deleted.Name, func() error { return c.past.Delete(ctx, by, deleted) })
}

// pull returns the disk and the memory that a tag has.
func (h *history) pull(repository, tag string) (disk, memory string) {
	remote, dir := h.past.direct.At(tag), filepath.Join(h.scratch, "pulled")
	defer os.RemoveAll(dir)
	stored, err := remote.Lookup(h.Context(), repository, "")
	if err == nil {
		err = remote.Pull(h.Context(), repository, stored, dir)
	}
	if err != nil {
		h.violate("%s:%s cannot be pulled: %v", repository, tag, err)
	}
	return read(filepath.Join(dir, state.DiskFile)), read(filepath.Join(dir, state.MemoryFile))
}

// contentOf returns a checkpoint's disk, once it has found its memory and its volume to be of the same instant.
func (h *history) contentOf(c checkpoint.Checkpoint) string {
	disk, memory := h.pull(c.Repositories[0], c.Tag())
	if memory != h.written[disk].memory {
		h.violate("%s has the memory %q with the disk %s, which belongs with %q", c.Name, memory, disk, h.written[disk].memory)
	}
	for _, repository := range c.Repositories[1:] {
		if volume, _ := h.pull(repository, c.Tag()); volume != "v"+disk {
			h.violate("%s has the volume %s with the disk %s", c.Name, volume, disk)
		}
	}
	return disk
}

func (h *history) checkpointTaken(c checkpoint.Checkpoint) {
	p, disk := h.past, h.contentOf(c)
	h.saw("a checkpoint of the kind " + cmp.Or(string(c.Kind), "named"))
	h.note(c.Name, "has", disk)
	p.taken[c.UID] = disk
	if disk < p.askedAt[c.UID] && !p.wentBack && len(h.outcasts) == 0 {
		h.violate("%s was asked for at %s, and has the older %s", c.Name, p.askedAt[c.UID], disk)
	}
	if c.Kind != checkpoint.ForFork {
		p.notePushed(disk)
	}
}

func (p *past) notePushed(disk string) {
	if disk > p.rank {
		p.pushed, p.rank = disk, disk
	}
}

// hasKept reports whether a checkpoint has been taken with a disk, or with a volume's content.
func (p *past) hasKept(disk string) bool {
	return slices.Contains(slices.Collect(maps.Values(p.taken)), strings.TrimPrefix(disk, "v"))
}

// isReplacing reports whether a disk may have lost its tag to a rollback that no record has yet. Past may be nil.
func (p *past) isReplacing(disk string) bool {
	return p != nil && len(p.derived) > 0 && p.hasKept(disk)
}

// restartAt says that the VM goes on from a disk, and that nothing which has been written so far is newer. Past may be nil.
func (p *past) restartAt(disk string, written int) {
	if p != nil {
		p.wentBack, p.pushed, p.rank = true, disk, fmt.Sprintf("%05d", written)
	}
}

// requestsOf returns the checkpoints that are asked of a pod.
func (h *history) requestsOf(p pod) []spec.CheckpointRequest {
	if h.past == nil {
		return nil
	}
	return h.past.Requests(spec.Pod{Namespace: namespace, Name: p.name})
}

// recordWritten lets a VM or a volume go back, if that is what its pod asks for and nothing is lost by it.
func (d *daemon) recordWritten(r state.Record) {
	p := d.past
	if p == nil || d.dead.Load() || p.derived[r.Snapshot.ID] == "" {
		return
	}
	disk := p.derived[r.Snapshot.ID]
	delete(p.derived, r.Snapshot.ID)
	// The pod's sandbox may have been made anew.
	t := d.truth()
	if of := d.everyPod[r.Pod.UID]; of != nil {
		t = d.truths[of.era]
	}
	switch request := r.Machine.Rollback.Request; {
	case r.Machine.IsVolume():
		if was := d.claim.disk; was != disk && was != "" && !p.hasKept(was) {
			d.violate("promise 3: the volume goes back from %s to %s, and no checkpoint has the first", was, disk)
		}
		d.claim.truth = truth{disk: disk}
		d.saw("a volume went back")
	case d.outcasts[r.ID]:
	case disk == t.disk && (request == "" || p.served[request] || r.Machine.Rollback.Refused):
		t.holder = ""
	default:
		_, uid, _ := strings.Cut(request, "@")
		uid, _, _ = strings.Cut(uid, " ")
		if p.served[request] || disk != p.taken[uid] || !p.hasKept(t.disk) {
			d.violate("promise 3: the VM goes back from %s to %s for the request %q; served %v, checkpoints %v", t.disk, disk, request, p.served, p.taken)
		}
		*t = truth{disk: disk, discarded: t.discarded}
		p.served[request] = true
		p.restartAt(disk, len(d.written))
	}
}

// recovered checks that a pod goes on from the newest state that a lost node has pushed. If that node has returned, and has
// pushed between the other's lookup and its write of the Lease, it keeps that state as it does any later one.
func (h *history) recovered(n *node, t *truth, change takeover) {
	p := h.past
	newest := change.disk == p.pushed || change.disk == p.pushedAtLookup[n] || change.disk > p.rank
	// The removal of a deleted VM may have taken its newest tag, and with that the outcome of its last requests.
	if !newest && t.mayBeBlank() {
		clear(p.served)
	} else if !newest && !slices.Contains(slices.Collect(maps.Values(p.derived)), change.disk) {
		h.violate("promise 3: after the loss of a node, the VM goes on from %s, and %s was pushed", change.disk, p.pushed)
	}
	h.outcasts[change.from] = true
	p.restartAt(change.disk, len(h.written))
	*t = truth{disk: change.disk}
	h.store.adopt(change.disk)
}

func (h *history) offerCheckpointActions(offer func(weight int, can bool, do func())) {
	p, desk := h.past, h.named(podName)
	taken := slices.DeleteFunc(p.All(), func(c checkpoint.Checkpoint) bool { return !c.Taken() })
	offer(3, len(taken) > 0, func() {
		// The newest state of a lost node would otherwise be an older one.
		if c := pick(h, taken); p.taken[c.UID] != p.pushed {
			h.note("the checkpoint", c.Name, "is deleted")
			testenv.Must(h, p.Delete(h.Context(), spec.Pod{}, c))
		}
	})
	pending := slices.DeleteFunc(p.All(), func(c checkpoint.Checkpoint) bool { return c.Taken() || len(c.Repositories) == 0 })
	offer(40, len(pending) > 0, func() {
		c := pick(h, pending)
		h.note("the checkpoint", c.Name, "is deleted before it is taken")
		h.saw("a checkpoint was deleted during its push")
		testenv.Must(h, p.Delete(h.Context(), spec.Pod{}, c))
		h.run(h.IntN(24))
		if n := h.nodes[slices.IndexFunc(h.nodes, func(n *node) bool { return n.name == c.Node })]; n.daemon != nil && h.chance(2) {
			n.crash()
			n.start()
		}
	})
	for _, n := range h.nodes {
		out := testenv.Value(h.cluster.OutOfService(h.Context(), n.name))(h)
		offer(2+20*count(desk != nil && desk.node == n && len(taken) > 0), !out, func() { h.loseNode(n) })
	}
	if desk == nil || desk.deleted {
		return
	}
	offer(25, true, func() {
		c := testenv.Value(p.Ask(h.Context(), spec.Pod{}, checkpoint.Checkpoint{Namespace: namespace, Name: fmt.Sprint("named-", h.steps), Pod: podName}))(h)
		h.note("someone asks for the checkpoint", c.Name)
		if _, asked := p.askedAt[c.UID]; !asked && !h.truth().mayBeBlank() {
			p.askedAt[c.UID] = h.truth().disk
		}
		h.run(h.IntN(80))
	})
	offer(30, len(taken) > 0, func() {
		c := pick(h, taken)
		request := spec.Rollback{Request: fmt.Sprint(c.Name, "@", c.UID, " ", h.steps), Checkpoint: c.Name}
		p.rollbacks = append(p.rollbacks, request)
		h.edit(desk, "is to go back to "+c.Name, func() { desk.rollback = request })
		h.run(h.IntN(160))
	})
	offer(2, true, func() {
		p.reboot = fmt.Sprint(h.steps)
		h.edit(desk, "is to boot again", func() { desk.reboot = p.reboot })
	})
}

// loseNode cuts a host's power, and has an administrator say so. It is back in service when its daemon next starts.
func (h *history) loseNode(n *node) {
	h.note(n.name, "IS LOST")
	if n.daemon != nil {
		n.crash()
	}
	for _, g := range n.guests() {
		g.kill()
	}
	n.locked(func() { clear(n.taps) })
	h.cluster.SetOutOfService(n.name, true)
	h.wasOutOfService[n.name] = true
	for _, p := range slices.Clone(h.cluster.pods) {
		if p.node == n {
			h.remove(p, "with its node")
		}
	}
	if h.named(podName) == nil && !h.chance(4) {
		p := h.create(podName)
		p.node = h.nodes[1-slices.Index(h.nodes, n)]
		if h.run(h.IntN(160)); h.chance(2) {
			h.wantNoWaitFor(n, p)
		}
	}
}

// wantNoWaitFor checks that a pod with a schedule does without a lost node, if its VM has been pushed and nothing else is in the way.
func (h *history) wantNoWaitFor(lost *node, p *pod) {
	n := p.node
	if !p.scheduled || h.past.pushed == "" || h.truth().mayBeBlank() || h.claim != nil && h.claim.shared || len(h.wasOutOfService) > 1 ||
		!n.inTouch() || n.registryCut.Load() || n.full {
		return
	}
	h.wait(2 * time.Minute)
	if status, _ := n.status(p.uid); status.Reason == lifecycle.StateElsewhere || status.Reason == lifecycle.VolumeInUse {
		h.violate("%s waits for the lost node %s: %s", p.uid, lost.name, status.Message)
	}
	h.saw("went on without a node")
}

// forgetCheckpoint does what a node's controller does with a deleted checkpoint.
func (h *history) forgetCheckpoint(c checkpoint.Checkpoint) {
	h.note("the tags of", c.Name, "are removed")
	testenv.Must(h, checkpoint.Untag(h.Context(), h.past.direct, c))
	h.past.Forget(c)
}

// finishCheckpoints finds each checkpoint as it was taken, although others and the VM itself have gone, and no tag of any other.
func (h *history) finishCheckpoints() {
	for manifest := range h.store.manifests {
		tag := path.Base(manifest)
		if strings.HasPrefix(tag, "checkpoint-") && !slices.ContainsFunc(h.past.All(), func(c checkpoint.Checkpoint) bool { return c.Tag() == tag }) {
			h.violate("%s is the tag of no checkpoint", manifest)
		}
	}
	for _, c := range h.past.All() {
		if !c.Taken() {
			continue
		}
		if disk := h.contentOf(c); disk != h.past.taken[c.UID] {
			h.violate("%s had %s, and now has %s", c.Name, h.past.taken[c.UID], disk)
		}
	}
	h.look()
}
