package machine

import (
	"context"
	"errors"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/vm"
)

// localFiles is what the last look at a saved machine's directory has found.
type localFiles struct {
	seal snapshot.Seal
	// damaged is true if there are files that are not the snapshot as it was saved.
	damaged bool
	// disowned and discarded are true if a command has left the marker of that name.
	disowned, discarded bool
}

// observe asks the host what the record cannot know.
func (w *worker) observe(ctx context.Context) {
	presence := w.presence
	if w.instance != nil {
		presence = ask(ctx, w.instance)
	}
	if presence == lifecycle.Absent {
		w.letGo()
	}
	if presence == lifecycle.Silent {
		w.Metrics.Unanswered()
	}
	localErr, files := snapshot.ErrAbsent, localFiles{seal: snapshot.Unsealed}
	if w.record.Stage == lifecycle.Saved {
		dir := w.path(dataDir)
		_, files.seal, localErr = w.record.openSnapshot(dir)
		files.disowned = marked(dir, disownedFile)
		files.discarded = files.disowned && marked(dir, discardedFile)
		files.damaged = errors.Is(localErr, snapshot.ErrUnreadable) || errors.Is(localErr, snapshot.ErrAbsent) && hasRemains(dir)
	}
	noDisk := w.diskGone()
	w.locked(func() {
		w.presence, w.localErr, w.files = presence, localErr, files
		w.noDisk, w.noPort = noDisk, w.noPort && w.instance != nil
	})
}

// checkLocal says why the machine's files are not the snapshot that its record names.
func (w *worker) checkLocal() error {
	_, _, err := w.record.openSnapshot(w.path(dataDir))
	return err
}

// unsure reports whether an error of checkLocal leaves the question open.
func unsure(err error) bool {
	return err != nil && !errors.Is(err, snapshot.ErrAbsent) && !errors.Is(err, snapshot.ErrUnreadable)
}

func ask(ctx context.Context, instance vm.Instance) lifecycle.Presence {
	ctx, cancel := context.WithTimeout(ctx, stateTimeout)
	defer cancel()
	state, _ := instance.State(ctx) // No answer is the state Unknown.
	select {
	case <-instance.Done():
		return lifecycle.Absent
	default:
	}
	switch state {
	case vm.Running:
		return lifecycle.Running
	case vm.Paused:
		return lifecycle.Paused
	case vm.Broken:
		return lifecycle.Broken
	default:
		return lifecycle.Silent
	}
}

// letGo frees the handles on a VM, and leaves the VM as it is.
func (w *worker) letGo() {
	w.unwatch()
	if w.instance != nil {
		w.instance.Release()
		w.instance = nil
	}
}
