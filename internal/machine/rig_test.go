package machine_test

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/guest/bootfiles"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/events"
	"github.com/torpor/torpor/internal/machine/fork/templates"
	"github.com/torpor/torpor/internal/machine/gc"
	"github.com/torpor/torpor/internal/machine/monitor"
	"github.com/torpor/torpor/internal/machine/ownership/clustertest"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/internal/network/taptest"
	"github.com/torpor/torpor/metrics"
	"github.com/torpor/torpor/netwatch"
	"github.com/torpor/torpor/netwatch/dhcp"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmtest"
)

func TestMain(m *testing.M) { os.Exit(testenv.Main(m.Run)) }

type manager interface {
	Set(spec.Intent)
	Sweep(present []string)
	Accounts() []machine.Account
	Explain(which string) (machine.Account, error)
	Remove(ctx context.Context, which string, force bool) (machine.Account, error)
	Template(ctx context.Context, name string, p machine.Publication, use func(dir string) error) error
	Enter(ctx context.Context, uid string) (monitor.Guest, func(), error)
	Status(uid string) (machine.Status, bool)
}

// node is the real manager, lease pool and watcher around fake guests.
type node struct {
	*testing.T
	manager
	*dhcp.Pool
	config   machine.Config
	cluster  *clustertest.Cluster
	catalog  *clustertest.Catalog
	host     *vmtest.Fake
	fakeTaps *taptest.Fake
	gathered *prometheus.Registry
	stop     func()
	changes  atomic.Int64
	// meddle, if set, is called after each write of a record.
	meddle atomic.Pointer[func()]

	mu sync.Mutex
	// mute keeps guests from answering for their address.
	mute     bool
	imageErr error
	// missingImages has the error for each image of a further container that cannot be pulled.
	missingImages map[string]error
	boot          image.Boot
	// supplyErr is what the cluster lacks, and token when the pods' tokens expire.
	supplyErr error
	token     time.Time
	macs      map[string]net.HardwareAddr
	taps      map[string]bool
	events    []string
	// pods are all that it has heard of.
	pods []spec.Pod
	// others has the further containers of each pod.
	others map[string][]spec.Container
}

func (n *node) afterWrite(state.Record) {
	if meddle := n.meddle.Load(); meddle != nil {
		(*meddle)()
	}
}

// onFakeClock runs a test in which waiting takes no time.
func onFakeClock(t *testing.T, test func(*node), options ...func(*machine.Config)) {
	synctest.Test(t, func(t *testing.T) { test(newNode(t, options...)) })
}

// clusters and catalogs have those of each test, which its nodes share.
var clusters, catalogs sync.Map

// Set tells the cluster too, as if the node had the news from there.
func (n *node) Set(in spec.Intent) {
	n.change(func() {
		n.pods = append(n.pods, in.Pod)
		if n.others == nil {
			n.others = map[string][]spec.Container{}
		}
		n.others[in.Pod.UID] = in.Spec.Others
	})
	n.cluster.SetPod(in.Pod, !in.Want.Leaving())
	in.Checkpoints = n.catalog.Requests(in.Pod)
	n.manager.Set(in)
}

// Sweep removes the node's other pods from the cluster too.
func (n *node) Sweep(present []string) {
	n.change(func() {
		for _, pod := range n.pods {
			if !slices.Contains(present, pod.UID) {
				n.cluster.DeletePod(pod)
			}
		}
	})
	n.manager.Sweep(present)
}

func withRegistry(t *testing.T, registry *testenv.Registry) func(*machine.Config) {
	remote := testenv.Value(snapshot.OpenRemote(registry.Address+"/snapshots", snapshot.Options{}))(t)
	return func(c *machine.Config) { c.Remote = remote }
}

func newNode(t *testing.T, options ...func(*machine.Config)) *node {
	dir := t.TempDir()
	n := &node{T: t, host: vmtest.NewFake(), macs: map[string]net.HardwareAddr{}, taps: map[string]bool{}}
	n.Pool = testenv.Value(dhcp.OpenPool(filepath.Join(dir, "leases.json"), netip.MustParsePrefix("10.9.0.0/29")))(t)
	n.fakeTaps = &taptest.Fake{Lookup: n.Lookup}
	cluster, _ := clusters.LoadOrStore(t, new(clustertest.Cluster))
	catalog, _ := catalogs.LoadOrStore(t, new(clustertest.Catalog))
	t.Cleanup(func() { clusters.Delete(t); catalogs.Delete(t) })
	n.cluster, n.catalog = cluster.(*clustertest.Cluster), catalog.(*clustertest.Catalog)
	kernel := filepath.Join(dir, "kernel")
	testenv.Must(t, os.WriteFile(kernel, []byte("kernel"), 0o600))
	n.config = machine.Config{
		Dir: filepath.Join(dir, "vms"), Driver: func(string) vm.Driver { return n.host }, Boot: bootfiles.Files{Kernel: kernel, Initramfs: kernel}, Network: n, Images: n,
		Node: "node-" + filepath.Base(dir), Cluster: n.cluster, Checkpoints: n.catalog, Hypervisors: n.hypervisors,
		Log: slog.New(slog.DiscardHandler), Hooks: state.Hooks{AfterWrite: n.afterWrite}, AddressWarning: 45 * time.Second, Budget: 1 << 40, Reserve: sparse.Reserve, Taps: n.fakeTaps, IdleMilliCPU: 100,
	}
	for _, option := range options {
		option(&n.config)
	}
	testenv.Must(t, n.start())
	t.Cleanup(func() { n.stop() })
	return n
}

func (n *node) hypervisors(string) (all []gc.Hypervisor, err error) {
	for pid, dir := range n.host.Dirs() {
		all = append(all, gc.Hypervisor{Machine: filepath.Base(filepath.Dir(dir)), PID: pid, Kill: func(ctx context.Context) error {
			instance, err := n.host.Adopt(ctx, dir)
			if err != nil {
				return nil //nolint:nilerr // It has ended.
			}
			return instance.Stop(ctx)
		}})
	}
	return all, nil
}

func (n *node) start() error {
	n.gathered = prometheus.NewRegistry()
	n.config.Metrics = metrics.New(n.gathered, "fake", lifecycle.Reasons())
	n.config.Templates = testenv.Value(templates.Open(filepath.Join(filepath.Dir(n.config.Dir), "templates")))(n)
	manager, err := machine.Open(n.config)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { manager.Run(ctx, n, n) })
	n.manager, n.stop = manager, func() { cancel(); running.Wait() }
	return nil
}

func (n *node) restart() {
	n.stop()
	testenv.Must(n, n.start())
}

func (n *node) change(do func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	do()
}

func (n *node) Changed(spec.Pod) { n.changes.Add(1) }

func (n *node) Removed(spec.Name) {}

func (n *node) Ended(spec.Pod, machine.Status) {}

func (n *node) Event(_ spec.Pod, e events.Event) {
	if e.Reason != "Pulled" && e.Reason != "Started" {
		n.change(func() { n.events = append(n.events, e.Reason) })
	}
}

func (n *node) wantEvents(want ...string) {
	n.Helper()
	n.change(func() {
		if !slices.Equal(n.events, want) {
			n.Errorf("events %q, want %q", n.events, want)
		}
	})
}

func (n *node) Make(_ context.Context, r image.Request) (config image.Config, err error) {
	n.change(func() {
		config, err = image.Config{Digest: "digest of " + r.Reference, Cmd: []string{"serve"}, Boot: n.boot}, n.imageErr
	})
	if err == nil {
		err = r.Accept(config)
	}
	for _, path := range map[image.Boot][]string{"": {r.Disk}, image.Firmware: {r.Disk}, image.Kernel: {r.Disk, r.Kernel, r.Initramfs}}[config.Boot] {
		if err == nil {
			err = os.WriteFile(path, []byte(r.Reference), 0o600)
		}
	}
	return config, err
}

func (n *node) MakeEmpty(_ context.Context, disk string, _ int64) error {
	return os.WriteFile(disk, []byte("empty"), 0o600)
}

func (n *node) Export(_ context.Context, r image.Request, send func(image.Archive) error) (err error) {
	n.change(func() { err = n.missingImages[r.Reference] })
	if err != nil {
		return err
	}
	return send(image.Archive{Config: image.Config{Digest: "digest of " + r.Reference}, Pack: func(io.Writer) error { return nil }})
}

func (n *node) Supply(_ context.Context, pod spec.Pod, _ netip.Addr) (s spec.PodConfig, err error) {
	n.change(func() { s.Stamp, err = guest.Stamp{Pod: pod.UID, Expires: n.token}, n.supplyErr })
	if err != nil {
		return spec.PodConfig{}, err
	}
	s.Workload = &guest.Workload{Hostname: pod.Name, Env: []string{"POD=" + pod.UID}}
	n.change(func() {
		for _, c := range n.others[pod.UID] {
			s.Others = append(s.Others, guest.Container{Name: c.Name, Role: c.Role, Image: c.Image, Workload: s.Workload})
		}
	})
	return s, nil
}

func (n *node) Reserve(card network.NIC, prefer netip.Addr) (netip.Addr, error) {
	n.change(func() { n.macs[card.Owner] = card.MAC })
	return n.Pool.Reserve(card.Owner, card.MAC, prefer)
}

func (n *node) Release(id string) error {
	return n.Retain(func(owner string) bool { return owner != id })
}

func (n *node) ExternalDHCP(network.NIC) bool { return false }

func (n *node) MTU(network.NIC) int { return 0 }

func (n *node) Advise(card network.NIC, advice dhcp.Advice) error {
	return n.Pool.Advise(card.MAC, advice)
}

func (n *node) Check(card network.NIC) (port network.TapCondition) {
	n.change(func() { port.Missing = !n.taps[card.Owner] })
	return port
}

func (n *node) Traffic(string) (received, sent uint64, err error) { return 0, 0, nil }

func (n *node) Plug(card network.NIC, _ netip.Addr) (string, error) {
	n.change(func() { n.taps[card.Owner] = true })
	return card.Owner, nil
}

func (n *node) Unplug(id string) error {
	n.change(func() { delete(n.taps, id) })
	return nil
}

func (n *node) Watch(ctx context.Context, card network.NIC, report func(netwatch.Evidence)) {
	netwatch.Watch(ctx, card.MAC, n.Pool, port{n, card, make(chan netip.Addr, 1)}, report)
}

type port struct {
	node    *node
	card    network.NIC
	answers chan netip.Addr
}

func (p port) Answers() <-chan netip.Addr { return p.answers }

func (p port) Ask(address netip.Addr) error {
	_, running := p.node.host.Guest(p.card.MAC)
	held := p.node.fakeTaps.Held(p.card.Owner)
	p.node.change(func() {
		if (held || running && !p.node.mute) && len(p.answers) == 0 {
			p.answers <- address
		}
	})
	return nil
}

// podsCreated is after every namespace was.
var podsCreated = time.Date(2100, 1, 1, 0, 0, 0, 0, time.UTC)

// pod returns the intent of a pod called desk.
func pod(uid string, want lifecycle.Want, edits ...func(*spec.Intent)) spec.Intent {
	in := spec.Intent{
		Pod: spec.Pod{UID: uid, Namespace: "team", Name: "desk"}, Want: want,
		Spec: spec.VM{Name: "desk", Created: podsCreated, Image: "desktop:1", Backends: []string{"fake"}, Size: spec.Size{CPUs: 1, MemoryBytes: spec.MinMemory, DiskBytes: spec.MinDisk}},
	}
	for _, edit := range edits {
		edit(&in)
	}
	return in
}

func (n *node) until(uid, what string, holds func(status machine.Status, known bool) bool) (status machine.Status) {
	n.Helper()
	testenv.Eventually(n, func() error {
		var known bool
		status, known = n.Status(uid)
		if !holds(status, known) {
			return fmt.Errorf("pod %s is not %s: %+v", uid, what, status)
		}
		return nil
	})
	return status
}

func (n *node) await(uid string, state lifecycle.State, says string) machine.Status {
	n.Helper()
	return n.until(uid, fmt.Sprintf("%s with %q", state, says), func(s machine.Status, _ bool) bool {
		return s.State == state && !s.Withheld && strings.Contains(s.Message, says)
	})
}

// run asks for a guest, and returns the boot id that only its memory holds.
func (n *node) run(uid string, edits ...func(*spec.Intent)) (bootID string) {
	n.Helper()
	n.Set(pod(uid, lifecycle.Run, edits...))
	status := n.await(uid, lifecycle.Ready, "")
	n.change(func() { bootID, _ = n.host.Guest(n.macs[status.ID]) })
	if bootID == "" {
		n.Fatal("a pod is ready without a running guest")
	}
	return bootID
}

func (n *node) resume(uid, bootID string) {
	n.Helper()
	if n.run(uid) != bootID {
		n.Fatal("the guest lost its memory")
	}
}

func (n *node) hibernate(uid string) machine.Status {
	n.Helper()
	n.Set(pod(uid, lifecycle.Hibernate))
	return n.await(uid, lifecycle.Hibernated, "")
}

// leave waits until the pod could be removed.
func (n *node) leave(uid string, want lifecycle.Want, edits ...func(*spec.Intent)) {
	n.Helper()
	n.Set(pod(uid, want, edits...))
	n.until(uid, "gone", func(s machine.Status, known bool) bool { return !known || s.Gone })
}

func (n *node) awaitEmpty() {
	n.Helper()
	testenv.Eventually(n, func() (err error) {
		left, _ := os.ReadDir(n.config.Dir)
		n.change(func() {
			leased := false
			for _, mac := range n.macs {
				_, has := n.Lookup(mac)
				leased = leased || has
			}
			if len(left)+len(n.taps)+len(n.host.Dirs())+n.fakeTaps.Listeners() > 0 || leased {
				err = fmt.Errorf("left behind: files %v, taps %v, VMs %v, a lease: %t", left, n.taps, n.host.Dirs(), leased)
			}
		})
		return err
	})
}

func (n *node) killVM() {
	testenv.Must(n, testenv.Value(n.host.Adopt(n.Context(), n.host.Dirs()[0]))(n).Stop(n.Context()))
}

func (n *node) data(status machine.Status, name string) string {
	return filepath.Join(n.config.Dir, status.ID, "data", name)
}

func (n *node) wantMetric(name, label string, want float64) {
	n.Helper()
	if got := n.metric(name, label); got != want {
		n.Errorf("%s{%s} is %v, want %v", name, label, got, want)
	}
}

// metric returns the series of the given name whose first label, if any, has the given value.
func (n *node) metric(name, label string) float64 {
	n.Helper()
	for _, family := range testenv.Value(n.gathered.Gather())(n) {
		for _, m := range family.GetMetric() {
			if family.GetName() == name && (label == "" || m.GetLabel()[0].GetValue() == label) {
				return m.GetGauge().GetValue() + m.GetCounter().GetValue() + float64(m.GetHistogram().GetSampleCount())
			}
		}
	}
	n.Fatalf("there is no %s{%s}", name, label)
	return 0
}

func named(name string) func(*spec.Intent) {
	return func(in *spec.Intent) { in.Pod.Name, in.Spec.Name = name, name }
}
