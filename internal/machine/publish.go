package machine

import (
	"context"
	"encoding/json"
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"github.com/torpor/torpor/snapshot"
)

// Template calls use with a directory that holds the named VM as it is now, in a
// snapshot that any namespace may clone. It relies on no blob of the VM's own, which
// may hold pages that the guest has since overwritten.
func (m *Manager) Template(ctx context.Context, name string, use func(dir string) error) error {
	m.mu.Lock()
	w, _, err := m.named(name, true)
	if m.mu.Unlock(); err != nil {
		return err
	}
	dir, err := m.Shelf.Scratch()
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	err = m.fromParent(ctx, w.vmName, request{
		remote: func(func(snapshot.Progress)) *snapshot.Remote { return m.Remote },
		showing: func(work func(func(snapshot.Progress)) error) (snapshot.Progress, error) {
			return snapshot.Progress{}, work(nil)
		},
		waiting:   errors.New,
		notBefore: time.Now(),
		accept:    func(identity) error { return nil },
		use:       func(o original) error { return o.publish(dir) },
	})
	if err != nil {
		return err
	}
	return use(dir)
}

func (o original) publish(dir string) error {
	for _, name := range o.files {
		if err := os.Link(filepath.Join(o.dir, name), filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	o.machine.Template, o.machine.Address, o.machine.Memory.Borrowed = true, netip.Addr{}, false
	machine, err := json.Marshal(o.machine)
	if err == nil {
		_, err = snapshot.Commit(dir, filepath.Base(dir), machine, o.files)
	}
	return err
}

// IsTemplate reports whether a snapshot has been published.
func IsTemplate(s snapshot.Snapshot) bool {
	machine, err := identityOf(s)
	return err == nil && machine.Template
}
