package fork

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/base/units"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/vm"
)

// Source is a saved machine that new VMs are copied from. Its files never change.
type Source struct {
	Machine state.Machine
	Dir     string
	Files   []string
}

func sourceOf(s snapshot.Snapshot, dir string) (Source, error) {
	machine, err := state.MachineOf(s)
	return Source{Machine: machine, Dir: dir, Files: s.Names()}, err
}

// CheckFits says why a pod cannot run a copy of the machine. The driver is that of the machine's hypervisor.
func CheckFits(wanted spec.VM, from state.Machine, driver vm.Driver) error {
	source := wanted.From
	var mismatch error
	switch {
	case len(from.Disks) > 0:
		mismatch = fmt.Errorf("%s has the claim %.253s, and a copy of a VM never shares a volume with it", source.Name(), from.Disks[0].Claim)
	case source.Parent+source.Checkpoint != "" && !from.HasImage(wanted.Image):
		mismatch = fmt.Errorf("%s was made from the image %.256q, which a fork must name too", source.Name(), from.MainImage())
	case source.MostMemory > 0 && from.Size.MemoryBytes > source.MostMemory:
		mismatch = fmt.Errorf("%s has %s of memory, which is more than the pod's limit", source.Name(), units.Bytes(from.Size.MemoryBytes))
	case from.Size.HugePages && !wanted.Size.HugePages:
		mismatch = fmt.Errorf("%s has its memory in huge pages, which the pod must ask for too", source.Name())
	case !from.HasAgent(), from.Memory.DiskOnly:
		// Only the disk is copied, and any hypervisor can boot that.
		from.Platform.Hypervisor = ""
	default:
		if err := driver.CanRestore(from.Platform); err != nil {
			return lifecycle.Because(lifecycle.Incompatible, fmt.Errorf("%s: %w", source.Name(), err))
		}
	}
	if mismatch != nil {
		return lifecycle.Because(lifecycle.InvalidPod, mismatch)
	}
	return from.CheckRunnable(wanted, source.Name())
}

// MachineFor returns the machine that a blank one becomes as a copy of the source.
// It keeps the source's memory only if an agent can give that another identity.
func (s Source) MachineFor(blank state.Machine) state.Machine {
	id := make([]byte, 16)
	_, _ = rand.Read(id) // It never fails.
	m := s.Machine
	m.Namespace, m.NamespaceUID, m.NamespaceSeen = blank.Namespace, blank.NamespaceUID, time.Time{}
	m.Controller, m.Lifetime, m.Asked = blank.Controller, blank.Lifetime, blank.Asked
	if blank.Image != m.Image {
		// The pod's own name for its image stands for the root that the source has now.
		m.Image, m.ImageRoot = blank.Image, cmp.Or(m.MainRoot.Reference, m.ImageRoot)
	}
	m.MAC, m.Address = blank.MAC, netip.Addr{}
	m.MachineID = hex.EncodeToString(id)
	m.Template, m.TemplateFor, m.Checkpoint = false, nil, false
	m.ForgetRestarts()
	m.Memory = state.Memory{}
	if from := s.Machine.Memory; s.Machine.HasAgent() && !from.DiskOnly {
		m.Memory = state.Memory{Agent: from.Agent, Started: from.Started, FirstMAC: cmp.Or(from.FirstMAC, s.Machine.MAC), NeedsIdentity: true, Shared: true}
	}
	return m
}

// Branch gives dir disks of its own, and links to all that no guest writes to. It syncs
// only what a boot needs, because a running guest's memory does not outlast the host anyway.
func (s Source) Branch(ctx context.Context, dir string) error {
	if err := errors.Join(os.RemoveAll(dir), os.Mkdir(dir, 0o700)); err != nil {
		return err
	}
	for _, name := range s.Files {
		var err error
		from, to := filepath.Join(s.Dir, name), filepath.Join(dir, name)
		switch {
		case name == state.MemoryFile:
			err = os.Link(from, to)
		case state.Immutable(name):
			err = errors.Join(os.Link(from, to), durable.Sync(to))
		case name == state.DiskFile, name == state.SeedFile:
			err = errors.Join(duplicate(ctx, to, from), durable.Sync(to))
		default:
			err = duplicate(ctx, to, from)
		}
		if err != nil {
			return errors.Join(err, os.RemoveAll(dir))
		}
	}
	return errors.Join(snapshot.Inherit(dir, s.Dir), durable.Sync(dir))
}

// Publish makes the empty directory dir a template that the given namespaces may clone, or all if there are none.
// The template reuses none of the VM's blobs, which may hold pages that the guest has since overwritten.
func (s Source) Publish(dir string, namespaces []string) error {
	for _, name := range s.Files {
		if err := os.Link(filepath.Join(s.Dir, name), filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	s.Machine.Template, s.Machine.TemplateFor = len(namespaces) == 0, namespaces
	s.Machine.Address = netip.Addr{}
	s.Machine.Memory.Shared = false
	s.Machine.Rollback, s.Machine.Served = state.Rollback{}, nil
	_, err := snapshot.Commit(dir, filepath.Base(dir), s.Machine.Encode(), s.Files)
	return errors.Join(err, snapshot.InheritWorkingSet(dir, s.Dir))
}

// IsTemplate reports whether a snapshot has been published.
func IsTemplate(s snapshot.Snapshot) bool {
	machine, err := state.MachineOf(s)
	return err == nil && machine.IsTemplate()
}

func duplicate(ctx context.Context, to, from string) error {
	f, err := os.Open(from)
	if err != nil {
		return err
	}
	defer f.Close()
	return sparse.Duplicate(ctx, to, f)
}
