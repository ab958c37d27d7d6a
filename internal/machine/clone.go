package machine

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
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
)

// original is a saved machine to be copied. Its files never change.
type original struct {
	machine identity
	dir     string
	files   []string
}

func originalOf(s snapshot.Snapshot, dir string) (original, error) {
	machine, err := identityOf(s)
	o := original{machine: machine, dir: dir}
	for _, file := range s.Files {
		o.files = append(o.files, file.Name)
	}
	return o, err
}

// clone makes a blank machine a copy of another, and starts it. Until it is live,
// nothing that it has written counts.
func (w *worker) clone(ctx context.Context, in Intent) error {
	began, r := time.Now(), w.record
	accept := func(from identity) error {
		err := cmp.Or(w.checkNamespace(ctx, in, from), w.accepts(in, from))
		if err == nil {
			_, err = w.firstSupplies(ctx, in, from)
		}
		return err
	}
	err := w.withOriginal(ctx, in, accept, func(o original) error {
		r.Machine = o.machine.copyAs(w.record.Machine)
		return o.branch(ctx, w.path(dataDir))
	})
	if err != nil {
		return err
	}

	if taken, err := w.take(ctx, in); !taken {
		return err
	}

	size, how := r.Machine.Size, "Cloned"
	if in.Spec.From.Parent != "" {
		how = "Forked"
	}
	message := fmt.Sprintf("the guest is a copy of %s, with its %d CPUs, %s of memory and %s of disk", in.Spec.From.name(), size.CPUs, Bytes(size.MemoryBytes), Bytes(size.DiskBytes))
	if !r.Machine.Memory.Unnamed {
		r.Stage = lifecycle.Cold
		if err = errors.Join(os.RemoveAll(w.path(dataDir, memoryFile)), w.store(r)); err == nil {
			message += ", but boots anew from that disk: only torpor-guest can give a running system another identity, and it has none"
			if r.Machine.Config.Boot == image.Firmware {
				message += "; the machine id on the disk stays the same"
			}
			w.tell(in.Pod, true, "DiskOnly", "%s", message)
		}
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	w.launch = launch{began: began, restored: true, cloned: true}
	if err = w.startSaved(ctx, r, in.Spec); err == nil {
		w.tell(in.Pod, false, how, "%s", message)
	}
	return err
}

// checkNamespace says why a machine that is not a published template is not the pod's to copy.
func (w *worker) checkNamespace(ctx context.Context, in Intent, from identity) error {
	name := in.Spec.From.name()
	switch {
	case from.Template:
		return nil
	case from.Namespace != in.Pod.Namespace:
		return because(lifecycle.InvalidPod, fmt.Errorf("%s is another namespace's VM, and not a published template", name))
	case from.NamespaceUID != "" && from.NamespaceUID == w.record.Machine.NamespaceUID:
		return nil
	}
	namespace, err := w.Cluster.Namespace(ctx, w.namespace)
	owner := namespace.ownerOf(from.NamespaceUID, from.NamespaceSeen)
	if err != nil || owner == namespace.UID {
		return because(lifecycle.Cluster, err)
	}
	handOver, err := w.Cluster.HandOver(ctx, namespace)
	if err != nil || handOver.covers(owner) {
		return because(lifecycle.Cluster, err)
	}
	return because(lifecycle.InvalidPod, fmt.Errorf("%s belongs to an earlier namespace named %s; a cluster administrator can hand it over with `%s`", name, w.namespace, handOver.Command))
}

// accepts says why a pod may not have a copy of a machine, or could not run it.
func (w *worker) accepts(in Intent, from identity) error {
	source, invalid := in.Spec.From, func(format string, args ...any) error {
		return because(lifecycle.InvalidPod, fmt.Errorf(format, args...))
	}
	switch {
	case source.Parent != "" && from.Image != in.Spec.Image:
		return invalid("%s was made from the image %.256q, which a fork must name too", source.Parent, image.Redact(from.Image))
	case source.MostMemory > 0 && from.Size.MemoryBytes > source.MostMemory:
		return invalid("%s has %s of memory, which is more than the pod's limit", source.name(), Bytes(from.Size.MemoryBytes))
	case from.Size.HugePages && !in.Spec.Size.HugePages:
		return invalid("%s has its memory in huge pages, which the pod must ask for too", source.name())
	case !from.hasAgent():
		from.Platform.Hypervisor = "" // Any can boot its disk.
	default:
		if err := w.Driver(from.Platform.Hypervisor).CanRestore(from.Platform); err != nil {
			return because(lifecycle.Incompatible, fmt.Errorf("%s: %w", source.name(), err))
		}
	}
	return from.runsFor(in.Spec, source.name())
}

// copyAs returns the identity of a copy of i, which a blank machine is to become.
func (i identity) copyAs(blank identity) identity {
	id := make([]byte, 16)
	_, _ = rand.Read(id) // Never fails.
	c := i
	c.Namespace, c.Image, c.MAC, c.MachineID, c.Address, c.Template = blank.Namespace, blank.Image, blank.MAC, hex.EncodeToString(id), netip.Addr{}, false
	c.Controller, c.NamespaceUID, c.NamespaceSeen = blank.Controller, blank.NamespaceUID, time.Time{}
	if c.Memory = (memory{}); i.hasAgent() {
		c.Memory = memory{Agent: i.Memory.Agent, Started: i.Memory.Started, FirstMAC: cmp.Or(i.Memory.FirstMAC, i.MAC), Unnamed: true, Borrowed: true}
	}
	return c
}

// branch gives dir disks of its own, and links to all that no guest writes to. It syncs
// only what a boot needs, because memory does not outlast the host anyway.
func (o original) branch(ctx context.Context, dir string) error {
	if err := errors.Join(os.RemoveAll(dir), os.Mkdir(dir, 0o700)); err != nil {
		return err
	}
	for _, name := range o.files {
		var err error
		from, to := filepath.Join(o.dir, name), filepath.Join(dir, name)
		switch {
		case name == memoryFile:
			err = os.Link(from, to)
		case unchanging(name):
			err = errors.Join(os.Link(from, to), durable.Sync(to))
		case name == diskFile, name == seedFile:
			err = errors.Join(duplicate(ctx, to, from), durable.Sync(to))
		default:
			err = duplicate(ctx, to, from)
		}
		if err != nil {
			return errors.Join(err, os.RemoveAll(dir))
		}
	}
	return errors.Join(snapshot.Inherit(dir, o.dir), durable.Sync(dir))
}

func duplicate(ctx context.Context, to, from string) error {
	f, err := os.Open(from)
	if err != nil {
		return err
	}
	defer f.Close()
	return sparse.Duplicate(ctx, to, f)
}
