package machine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/internal/machine/transfer"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/snapshot/pager"
	"github.com/torpor/torpor/vm"
)

// A lazy pull leaves files that lack pages. Each hypervisor then gets them through a pager, which fetches the rest. Whatever
// needs the files whole comes after the step Fetch, and the background step CheckPull frees the registry's copy in the end.

const (
	// stallAfter is how long a guest must wait for one page before its pod is told.
	stallAfter = 3 * time.Second
	// stallCounts is for how long after such a wait a failed probe is put down to it.
	stallCounts = time.Minute
	// workingSetTime is how long after it has become healthy a guest's working set is taken, so that it covers the first requests.
	workingSetTime = time.Second
)

// pulls is what the host said of the VM's own files and of its volumes' at the start of a pass.
type pulls struct {
	// unfinished is true if any of them lack pages.
	unfinished bool
	// stall says what the guest is waiting for, if it has waited for long.
	stall string
	// lost is true if a pager has ended, so that a hypervisor has lost its files.
	lost bool
}

// dataDirs lists the directories in which the VM's hypervisor may have a pager.
func (w *worker) dataDirs() []string {
	if w.record().Stage == lifecycle.None {
		return nil
	}
	dirs := []string{w.dir().Data()}
	for _, volume := range w.node.volumes.Of(w.record()) {
		if volume.Dir != "" {
			dirs = append(dirs, volume.Dir)
		}
	}
	return dirs
}

func (w *worker) observePulls() (p pulls) {
	for _, dir := range w.dataDirs() {
		p.lost = p.lost || w.run.instance != nil && pager.StateOf(dir) == pager.Ended
		if !snapshot.IsPartial(dir) {
			continue
		}
		p.unfinished = true
		if s := snapshot.StatusOfPull(dir); w.run.instance != nil && !s.WaitingSince.IsZero() && time.Since(s.WaitingSince) >= stallAfter {
			p.stall = "the guest waits for a part of its snapshot, and continues by itself when the registry sends that"
			if s.Problem != "" {
				p.stall += "; retrying after: " + s.Problem
			}
		}
	}
	return p
}

// waitedForPages returns a function that reports whether the guest waits for the registry, or has just done so. Any goroutine may call that.
func (w *worker) waitedForPages() func() bool {
	dirs := w.dataDirs()
	return func() bool {
		for _, dir := range dirs {
			if s := snapshot.StatusOfPull(dir); time.Since(s.Waited) < stallCounts || !s.WaitingSince.IsZero() && snapshot.IsPartial(dir) {
				return true
			}
		}
		return false
	}
}

// followPulls tells the pod of a stall that has begun, and returns how soon to look again.
func (w *worker) followPulls(pod spec.Pod) time.Duration {
	stalled := w.seen.pulls.stall != ""
	if stalled && !w.run.stallReported {
		w.events.Warning(pod, lifecycle.PullStalled, "%s", w.seen.pulls.stall)
	}
	w.run.stallReported = stalled
	if w.seen.pulls.unfinished {
		return time.Second
	}
	return lifecycle.ResyncPeriod
}

// fetch waits until the VM's own files are whole.
func (w *worker) fetch(ctx context.Context, in spec.Intent) error {
	if w.node.Remote == nil {
		return w.snapshotLost("no registry is set")
	}
	return w.mover.Fetch(ctx, in, w.run.instance != nil)
}

// pagedFiles lists the files of a machine that a hypervisor can get through a pager.
func pagedFiles(machine state.Machine) pager.Files {
	return pager.Files{Mapped: state.MemoryFile, Others: machine.Files()[1:]}
}

// lazily says whether the snapshot of a machine may be pulled after its guest has resumed.
func (n *node) lazily(machine state.Machine) transfer.Lazy {
	if n.CheckLazy == nil {
		return transfer.Lazy{}
	}
	lazy := transfer.Lazy{Paged: pagedFiles(machine).Names(), Obstacle: n.CheckLazy()}
	if machine.Size.HugePages {
		lazy.Obstacle = errors.New("its memory is in huge pages, which are filled before a guest runs")
	}
	return lazy
}

// endPagers takes the files from whatever still uses them through a pager.
func endPagers(ctx context.Context, dirs []string) (err error) {
	for _, dir := range dirs {
		err = errors.Join(err, pager.AwaitEnd(ctx, dir))
	}
	return err
}

// endPagersAfter ends the pagers once ctx has ended, unless cancel is called first. A hypervisor that waits for a
// page cannot even die before its pager has answered or ended.
func (w *worker) endPagersAfter(ctx context.Context) (cancel func()) {
	dirs, ended := w.dataDirs(), make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(ended)
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), lifecycle.QueryTimeout)
		defer cancel()
		_ = endPagers(ctx, dirs) // The next hypervisor's start tries again.
	})
	return func() {
		if !stop() {
			<-ended
		}
	}
}

// stopInstance ends the hypervisor, and then its pagers.
func (w *worker) stopInstance(ctx context.Context, instance vm.Instance) error {
	stuck, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	defer w.endPagersAfter(stuck)()
	if err := instance.Stop(ctx); err != nil {
		return err
	}
	return endPagers(ctx, w.dataDirs())
}

// guestHasWoken is for a guest that has just become healthy.
func (w *worker) guestHasWoken() {
	if w.history.launch.kind == noLaunch {
		return
	}
	w.noteWorkingSet()
	for _, dir := range w.dataDirs() {
		pager.Hurry(dir)
	}
}

// noteWorkingSet records what the guest has touched so far, which is what its next cold wake needs
// first. After a wake from whole files that is not known, since the kernel maps much more of those than is touched.
func (w *worker) noteWorkingSet() {
	data := w.dir().Data()
	tracker, can := w.run.instance.(vm.Tracker)
	if !can || w.node.Remote == nil || !w.history.launch.booting() && pager.StateOf(data) != pager.Running {
		return
	}
	w.run.monitor.Go(func(ctx context.Context) {
		wait.For(ctx, workingSetTime)
		if touched := tracker.Touched(); len(touched) > 0 {
			_ = snapshot.NoteWorkingSet(data, state.MemoryFile, touched) // Without it, that wake only takes longer.
		}
	})
}

// basesOf returns the node's files that the snapshots of the VM with the given ID have pages of.
func (n *node) basesOf(id string, s snapshot.Snapshot) (bases []snapshot.Base) {
	machine, err := state.MachineOf(s)
	if err != nil || n.ImageDisk == nil {
		return nil
	}
	if path := n.ImageDisk(machine.Config.Digest, machine.Size.DiskBytes); path != "" {
		bases = append(bases, snapshot.Base{Key: fmt.Sprint(machine.Config.Digest, " ", filepath.Base(path)), Path: path})
	}
	if machine.FullOS() {
		return bases
	}
	for name, path := range n.bootFiles(machine) {
		// The VM may have booted before the node got these.
		own, missing := os.Stat(n.root.Dir(id).File(name))
		if nodes, err := os.Stat(path); err == nil && (missing != nil || os.SameFile(own, nodes)) {
			bases = append(bases, snapshot.Base{Key: filepath.Base(path), Path: path})
		}
	}
	return bases
}
