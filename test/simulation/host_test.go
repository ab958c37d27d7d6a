package simulation_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	protocol "github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/netwatch"
	"github.com/torpor/torpor/netwatch/dhcp"
	"github.com/torpor/torpor/vm"
)

var address = netip.MustParseAddr("10.9.0.2")

// guest is a fake VM, with what the observer knows of it.
type guest struct {
	vm.Instance
	node    *node
	spec    vm.Spec
	machine string
	// truth is that of its namespace's VM, and nil for a fork.
	truth *truth
	// ran means that it has been resumed, and killed that it has lost its hypervisor.
	ran, running, killed bool
	// resizing means that its containers have been ended for a boot with another size.
	resizing bool
	// pod is the one that it was first said to be ready for.
	pod string
}

// guests lists those that exist.
func (n *node) guests() []*guest {
	n.lock.Lock()
	defer n.lock.Unlock()
	n.launched = slices.DeleteFunc(n.launched, func(g *guest) bool {
		select {
		case <-g.Done():
			return true
		default:
			return false
		}
	})
	return slices.Clone(n.launched)
}

func (n *node) locked(do func()) {
	n.lock.Lock()
	defer n.lock.Unlock()
	do()
}

func (n *node) loseTap(id string) {
	n.note(n.name, "loses the tap of", short(id))
	n.locked(func() { delete(n.taps, id) })
}

// change is a call to the host. One that fails has had no effect.
func (d *daemon) change(ctx context.Context, what string, do func() error) error {
	if err := d.turn(ctx, what, true); err != nil {
		return err
	}
	return errors.Join(do(), d.turn(context.Background(), "has done so", false))
}

type driver struct {
	vm.Driver
	*daemon
}

func (d driver) launch(ctx context.Context, spec vm.Spec, create func() (vm.Instance, error)) (vm.Instance, error) {
	g := &guest{node: d.node, spec: spec, machine: filepath.Base(filepath.Dir(spec.Dir))}
	err := d.change(ctx, "starts a hypervisor for "+short(g.machine), func() (err error) {
		g.Instance, err = create()
		if err == nil {
			g.truth = d.truthOf(d.node, g.machine)
			d.locked(func() { d.launched = append(d.launched, g) })
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return instance{g, d.daemon}, nil
}

func (d driver) Boot(ctx context.Context, spec vm.Spec) (vm.Instance, error) {
	return d.launch(ctx, spec, func() (vm.Instance, error) { return d.Driver.Boot(ctx, spec) })
}

func (d driver) Restore(ctx context.Context, spec vm.Spec, from vm.Saved) (vm.Instance, error) {
	return d.launch(ctx, spec, func() (vm.Instance, error) { return d.Driver.Restore(ctx, spec, from) })
}

func (d driver) Adopt(ctx context.Context, dir string) (vm.Instance, error) {
	if err := d.turn(ctx, "looks for a hypervisor", true); err != nil {
		return nil, err
	}
	for _, g := range d.guests() {
		if g.spec.Dir == dir {
			return instance{g, d.daemon}, nil
		}
	}
	return nil, vm.ErrAbsent
}

// instance is one daemon's handle on a guest.
type instance struct {
	*guest
	daemon *daemon
}

func (i instance) Pause(ctx context.Context) error {
	return i.daemon.change(ctx, "pauses the guest", func() error { i.running = false; return i.guest.Pause(ctx) })
}

func (i instance) Resume(ctx context.Context) error {
	return i.daemon.change(ctx, "resumes the guest", func() error {
		memory := read(i.spec.MemoryFile)
		err := i.guest.Resume(ctx)
		if err == nil {
			i.node.resumed(i.guest, memory)
			delete(i.daemon.called, i.machine)
		}
		return err
	})
}

func (i instance) Save(ctx context.Context, dir string) (files []string, err error) {
	err = i.daemon.change(ctx, "saves the guest", func() (err error) {
		i.node.saving(i.guest)
		i.running = false
		files, err = i.guest.Save(ctx, dir)
		return err
	})
	return files, err
}

func (i instance) Stop(ctx context.Context) error {
	return i.daemon.change(ctx, "stops the hypervisor", func() error {
		i.node.stoppingToResize(i.guest)
		return i.guest.Stop(ctx)
	})
}

func (i instance) GrowDisk(ctx context.Context, index int, bytes int64) error {
	return i.daemon.change(ctx, "grows a disk", func() error { return i.Instance.(vm.Grower).GrowDisk(ctx, index, bytes) })
}

func (i instance) Usage() (vm.Usage, error) { return i.Instance.(vm.Meter).Usage() }

func (i instance) ShareTap(name string) (tap *os.File, err error) {
	if err := i.daemon.turn(context.Background(), "takes the tap", true); err != nil {
		return nil, err
	}
	return i.Instance.(vm.TapSharer).ShareTap(name)
}

// call sends a packet to the machine's address.
func (d *daemon) call(id string) {
	held := d.ports.Send(id)
	d.note(d.name, "gets a packet for", short(id), fmt.Sprint("(held ", held, ")"))
	if guests := d.guests(); held && !slices.ContainsFunc(guests, func(g *guest) bool { return g.machine == id && g.running }) {
		d.called[id] = true
		if len(guests) > 0 {
			d.saw("called while falling asleep")
		}
		if !d.swept {
			d.saw("called without the cluster")
		}
	}
}

func (d *daemon) Make(ctx context.Context, r image.Request) (image.Config, error) {
	return image.Config{Cmd: []string{"serve"}}, d.change(ctx, "makes a disk", func() error { return os.WriteFile(r.Disk, []byte(blank), 0o600) })
}

func (d *daemon) MakeEmpty(ctx context.Context, disk string, _ int64) error {
	_, err := d.Make(ctx, image.Request{Disk: disk})
	return err
}

func (d *daemon) Export(ctx context.Context, r image.Request, send func(image.Archive) error) error {
	return send(image.Archive{Config: image.Config{Digest: r.Reference}, Pack: func(io.Writer) error { return ctx.Err() }})
}

func (d *daemon) Supply(_ context.Context, pod spec.Pod, _ netip.Addr) (s spec.PodConfig, err error) {
	s.Stamp, s.Workload = protocol.Stamp{Pod: pod.UID}, &protocol.Workload{Hostname: pod.Name}
	s.Others = othersOf(pod.UID)
	return s, nil
}

type fakeNetwork struct{ *daemon }

func (n fakeNetwork) MTU(network.NIC) int { return 0 }

// mark is a step only if it changes something.
func (n fakeNetwork) mark(set map[string]bool, id string, wanted bool, what string) (err error) {
	var is bool
	n.locked(func() { is = set[id] })
	if is == wanted {
		return n.cutOff(nil)
	}
	err = n.turn(context.Background(), what, true)
	if err == nil {
		n.locked(func() {
			set[id] = true
			if !wanted {
				delete(set, id)
			}
		})
	}
	return err
}

func (n fakeNetwork) Reserve(card network.NIC, _ netip.Addr) (netip.Addr, error) {
	return address, n.mark(n.leases, card.Owner, true, "reserves an address")
}

func (n fakeNetwork) Release(id string) error { return n.mark(n.leases, id, false, "frees an address") }

func (n fakeNetwork) Plug(card network.NIC, _ netip.Addr) (string, error) {
	return card.Owner, n.mark(n.taps, card.Owner, true, "makes a tap")
}

func (n fakeNetwork) Unplug(id string) error { return n.mark(n.taps, id, false, "removes a tap") }

func (n fakeNetwork) Retain(exists func(id string) bool) error {
	n.locked(func() { maps.DeleteFunc(n.leases, func(id string, _ bool) bool { return !exists(id) }) })
	return nil
}

func (n fakeNetwork) Check(card network.NIC) (port network.TapCondition) {
	n.locked(func() { port.Missing = !n.taps[card.Owner] })
	return port
}

func (fakeNetwork) Watch(ctx context.Context, _ network.NIC, report func(netwatch.Evidence)) {
	report(netwatch.Evidence{Address: address, Confirmed: true})
	<-ctx.Done()
}

func (fakeNetwork) ExternalDHCP(network.NIC) bool { return false }

func (fakeNetwork) Advise(network.NIC, dhcp.Advice) error { return nil }

func (fakeNetwork) Traffic(string) (received, sent uint64, err error) { return 0, 0, nil }
