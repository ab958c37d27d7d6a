package netpolicy

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/mdlayher/arp"
	"github.com/prometheus/procfs"
	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	"sigs.k8s.io/yaml"

	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/netwatch/policy"
	"github.com/torpor/torpor/test/testenv"
)

func TestMain(m *testing.M) { os.Exit(testenv.Main(m.Run)) }

// testPod plays a guest, by reading and writing the frames of its tap.
type testPod struct {
	corev1.Pod
	network.Guest
	tap *os.File
}

// world is a bridge with real rules, and the cluster that they come from.
type world struct {
	*testing.T
	*sets
	kernel     *network.Networks
	pods       []*testPod
	guests     map[string]*guest
	namespaces map[string]labels.Set
	policies   []*networkingv1.NetworkPolicy
	compiled   map[*networkingv1.NetworkPolicy]*compiled
	sourcePort uint16
}

// alwaysAdmit leaves the rules to the test.
type alwaysAdmit struct{}

func (alwaysAdmit) Resume([]network.Guest)          {}
func (alwaysAdmit) Admit(network.Guest, bool) error { return nil }
func (alwaysAdmit) Forget(string)                   {}

// newWorld makes pods that alternate between the namespaces a and b. Number is one that no other test has.
func newWorld(t *testing.T, number byte, pods int) *world {
	testenv.Isolated(t)
	if !bridge.Netfiltered() {
		testenv.Require(t, errors.New("missing: the kernel module br_netfilter"))
	}
	w := &world{T: t, guests: map[string]*guest{}, namespaces: map[string]labels.Set{"a": {"is": "a"}, "b": {"is": "b"}}, compiled: map[*networkingv1.NetworkPolicy]*compiled{}}
	w.sets = &sets{known: map[string]knownSet{}, namespaceLabels: func(name string) labels.Set { return w.namespaces[name] }, endpoints: func() (all []*Endpoint) {
		for _, g := range w.guests {
			all = append(all, g.pod)
		}
		return all
	}}
	gateway := netip.AddrFrom4([4]byte{10, number, 0, 1})
	w.kernel = &network.Networks{Bridge: testenv.Value(bridge.Open(fmt.Sprint("world", number), netip.PrefixFrom(gateway, 24)))(t)}
	w.kernel.Govern(alwaysAdmit{}, nil)
	t.Cleanup(w.kernel.Close)
	for n := range byte(pods) {
		p := &testPod{}
		p.Namespace = string('a' + n%2)
		p.Guest = network.Guest{
			NIC:     network.NIC{Owner: fmt.Sprint(number, "-", n), MAC: net.HardwareAddr{2, 0, 0, 0, number, n}, Pod: network.Pod{Namespace: p.Namespace}},
			Address: netip.AddrFrom4([4]byte{10, number, 0, 2 + n}),
		}
		name := testenv.Value(w.kernel.Plug(p.NIC, p.Address))(t)
		p.tap = testenv.Tap(t, name)
		testenv.Eventually(t, func() error {
			if state := testenv.Value(netlink.LinkByName(name))(t).Attrs().OperState; state != netlink.OperUp {
				return fmt.Errorf("%s is %s", name, state)
			}
			return nil
		})
		w.pods, w.guests[p.Owner] = append(w.pods, p), &guest{Guest: p.Guest}
		w.edited(p)
	}
	return w
}

func (w *world) edited(p *testPod) {
	g, now := w.guests[p.Owner], EndpointOf(&p.Pod)
	now.Address = p.Address
	w.podChanged(g.pod, now)
	g.pod = now
}

func (w *world) policiesIn(namespace string) (all []*compiled) {
	for _, p := range w.policies {
		if w.compiled[p] == nil {
			w.compiled[p] = compile(p)
		}
		if p.Namespace == namespace {
			all = append(all, w.compiled[p])
		}
	}
	return all
}

func (w *world) enforce() map[string]verdict {
	w.Helper()
	rules, verdicts := render(w, w.guests)
	testenv.Value(w.kernel.Enforce(rules))(w)
	return verdicts
}

// set makes the given specs the policies of the namespace a.
func (w *world) set(specs ...string) map[string]verdict {
	w.Helper()
	w.policies = nil
	for n, spec := range specs {
		p := &networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Namespace: "a", Name: fmt.Sprint("p", n)}}
		testenv.Must(w, yaml.UnmarshalStrict([]byte(spec), &p.Spec))
		w.policies = append(w.policies, p)
	}
	return w.enforce()
}

func checksum(data []byte, sum int) []byte {
	for pair := range slices.Chunk(data, 2) {
		sum += int(binary.BigEndian.Uint16(pair))
	}
	sum = sum>>16 + sum&0xffff
	return binary.BigEndian.AppendUint16(nil, ^uint16(sum+sum>>16))
}

// packet returns a UDP datagram or a TCP SYN.
func packet(protocol corev1.Protocol, from, to netip.AddrPort) []byte {
	body := binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(nil, from.Port()), to.Port())
	addresses := slices.Concat(from.Addr().AsSlice(), to.Addr().AsSlice())
	if protocol == corev1.ProtocolUDP {
		body = append(body, 0, 8, 0, 0)
	} else {
		body = append(body, 0, 0, 0, 1, 0, 0, 0, 0, 5<<4, 2, 1, 0, 0, 0, 0, 0)
		copy(body[16:], checksum(slices.Concat(addresses, body), unix.IPPROTO_TCP+len(body)))
	}
	header := append([]byte{0x45, 0, 0, byte(20 + len(body)), 0, 0, 0, 0, 64, protocols[protocol], 0, 0}, addresses...)
	copy(header[10:], checksum(header, 0))
	return append(header, body...)
}

// crosses reports whether a packet, sent to a MAC, reaches a pod. An ARP frame follows it, which no policy stops.
func (w *world) crosses(from, to *testPod, mac net.HardwareAddr, payload []byte) (crossed bool) {
	reply := testenv.Value(arp.NewPacket(arp.OperationReply, from.MAC, from.Address, to.MAC, to.Address))(w)
	wire := slices.Concat(mac, from.MAC, []byte{8, 0}, payload)
	marker := slices.Concat(to.MAC, from.MAC, []byte{8, 6}, testenv.Value(reply.MarshalBinary())(w))
	testenv.Value(from.tap.Write(wire))(w)
	testenv.Value(from.tap.Write(marker))(w)
	testenv.Must(w, to.tap.SetReadDeadline(time.Now().Add(testenv.Patience)))
	for buf := make([]byte, 2048); ; {
		got := buf[:testenv.Value(to.tap.Read(buf))(w)]
		if bytes.Equal(got, marker) {
			return crossed
		}
		crossed = crossed || bytes.Equal(got, wire)
	}
}

// opens reports whether a new connection's first packet arrives.
func (w *world) opens(from, to *testPod, protocol corev1.Protocol, port uint16) bool {
	w.sourcePort = max(w.sourcePort+1, 1000)
	return w.crosses(from, to, to.MAC, packet(protocol, netip.AddrPortFrom(from.Address, w.sourcePort), netip.AddrPortFrom(to.Address, port)))
}

func matches(selector *metav1.LabelSelector, have map[string]string) bool {
	parsed, _ := metav1.LabelSelectorAsSelector(selector)
	return selector == nil || parsed.Matches(labels.Set(have))
}

// allows reads Kubernetes' documentation of one direction as plainly as possible.
func (w *world) allows(kind networkingv1.PolicyType, own, other, server *testPod, protocol corev1.Protocol, port uint16) bool {
	isolated, allowed := false, false
	for _, p := range w.policies {
		if p.Namespace != own.Namespace || !matches(&p.Spec.PodSelector, own.Labels) || !slices.Contains(p.Spec.PolicyTypes, kind) {
			continue
		}
		isolated = true
		isOther := func(peer networkingv1.NetworkPolicyPeer) bool {
			if block := peer.IPBlock; block != nil {
				has := func(cidr string) bool { return netip.MustParsePrefix(cidr).Contains(other.Address) }
				return has(block.CIDR) && !slices.ContainsFunc(block.Except, has)
			}
			inNamespace := peer.NamespaceSelector == nil && other.Namespace == p.Namespace || peer.NamespaceSelector != nil && matches(peer.NamespaceSelector, w.namespaces[other.Namespace])
			return inNamespace && matches(peer.PodSelector, other.Labels)
		}
		isPort := func(one networkingv1.NetworkPolicyPort) bool {
			switch {
			case *one.Protocol != protocol:
				return false
			case one.Port == nil:
				return true
			case one.Port.Type == intstr.String:
				return len(server.Spec.Containers) > 0 &&
					slices.Contains(server.Spec.Containers[0].Ports, corev1.ContainerPort{Name: one.Port.StrVal, Protocol: protocol, ContainerPort: int32(port)})
			default:
				return one.Port.IntVal == int32(port) || one.EndPort != nil && one.Port.IntVal < int32(port) && int32(port) <= *one.EndPort
			}
		}
		rules := p.Spec.Ingress
		if kind == networkingv1.PolicyTypeEgress {
			rules = nil
			for _, r := range p.Spec.Egress {
				rules = append(rules, networkingv1.NetworkPolicyIngressRule{From: r.To, Ports: r.Ports})
			}
		}
		for _, r := range rules {
			allowed = allowed || (len(r.From) == 0 || slices.ContainsFunc(r.From, isOther)) && (len(r.Ports) == 0 || slices.ContainsFunc(r.Ports, isPort))
		}
	}
	return allowed || !isolated
}

var (
	testProtocols = []corev1.Protocol{corev1.ProtocolTCP, corev1.ProtocolUDP}
	// The last port tells a comparison of bytes in the wrong order.
	testPorts = []uint16{80, 81, 336}
)

func pick[T any](random *rand.Rand, from ...T) T { return from[random.IntN(len(from))] }

func some[T any](random *rand.Rand, one func() T) (all []T) {
	for range random.IntN(3) {
		all = append(all, one())
	}
	return all
}

func randomPolicy(random *rand.Rand) *networkingv1.NetworkPolicy {
	selector := func() *metav1.LabelSelector {
		return pick(random, &metav1.LabelSelector{}, &metav1.LabelSelector{MatchLabels: map[string]string{"is": pick(random, "a", "b")}},
			&metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{{Key: "is", Operator: metav1.LabelSelectorOpNotIn, Values: []string{"a"}}}})
	}
	peer := func() networkingv1.NetworkPolicyPeer {
		block := func(cidr string, except ...string) networkingv1.NetworkPolicyPeer {
			return networkingv1.NetworkPolicyPeer{IPBlock: &networkingv1.IPBlock{CIDR: cidr, Except: except}}
		}
		return pick(random, networkingv1.NetworkPolicyPeer{PodSelector: selector()}, networkingv1.NetworkPolicyPeer{NamespaceSelector: selector()},
			networkingv1.NetworkPolicyPeer{PodSelector: selector(), NamespaceSelector: selector()},
			pick(random, block("0.0.0.0/0", "10.1.0.2/31"), block("10.1.0.3/32"), block("10.1.0.0/24", "10.1.0.4/32", "10.1.0.0/30"), block("::/0"), block("0.0.0.0/0")))
	}
	port := func() networkingv1.NetworkPolicyPort {
		p := pick(random, networkingv1.NetworkPolicyPort{}, networkingv1.NetworkPolicyPort{Port: new(intstr.FromString("web"))},
			networkingv1.NetworkPolicyPort{Port: new(intstr.FromInt32(80))}, networkingv1.NetworkPolicyPort{Port: new(intstr.FromInt32(81)), EndPort: new(pick[int32](random, 300, 400))})
		p.Protocol = new(pick(random, testProtocols...))
		return p
	}
	return &networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Namespace: pick(random, "a", "b"), Name: fmt.Sprint(random.Int())}, Spec: networkingv1.NetworkPolicySpec{
		PodSelector: *selector(),
		PolicyTypes: pick(random, []networkingv1.PolicyType{"Ingress"}, []networkingv1.PolicyType{"Egress"}, []networkingv1.PolicyType{"Ingress", "Egress"}),
		Ingress: some(random, func() networkingv1.NetworkPolicyIngressRule {
			return networkingv1.NetworkPolicyIngressRule{From: some(random, peer), Ports: some(random, port)}
		}),
		Egress: some(random, func() networkingv1.NetworkPolicyEgressRule {
			return networkingv1.NetworkPolicyEgressRule{To: some(random, peer), Ports: some(random, port)}
		}),
	}}
}

// change makes one random change to the cluster.
func (w *world) change(random *rand.Rand) {
	switch p, label := pick(random, w.pods...), (labels.Set{"is": pick(random, "a", "b")}); random.IntN(6) {
	case 0:
		p.Labels = label
		w.edited(p)
	case 1:
		p.Spec.Containers = []corev1.Container{{Ports: []corev1.ContainerPort{{Name: "web", Protocol: pick(random, testProtocols...), ContainerPort: int32(pick(random, testPorts...))}}}}
		w.edited(p)
	case 2:
		w.namespaceChanged(w.namespaces[p.Namespace], label)
		w.namespaces[p.Namespace] = label
	default:
		w.policies = append(w.policies[random.IntN(len(w.policies)+1)/2:], randomPolicy(random))
	}
}

func TestTheKernelPassesExactlyWhatRandomPoliciesAllow(t *testing.T) {
	w, random := newWorld(t, 1, 4), rand.New(rand.NewPCG(1, 1))
	outcomes := map[bool]int{}
	for round := range 200 {
		w.change(random)
		if round%20 == 0 {
			w.kernel.Close() // The next rules then replace those of an earlier daemon.
		}
		w.enforce()
		for _, from := range w.pods {
			for _, to := range slices.DeleteFunc(slices.Clone(w.pods), func(p *testPod) bool { return p == from }) {
				for n := range len(testProtocols) * len(testPorts) {
					protocol, port := testProtocols[n%2], testPorts[n/2]
					want := w.allows(networkingv1.PolicyTypeEgress, from, to, to, protocol, port) && w.allows(networkingv1.PolicyTypeIngress, to, from, to, protocol, port)
					if outcomes[want]++; w.opens(from, to, protocol, port) != want {
						t.Fatalf("round %d: %s to %s on %s %d should pass: %t\n%s\n%s", round, from.Address, to.Address, protocol, port, want, testenv.Value(yaml.Marshal(w.policies))(t), w.nft("list", "ruleset"))
					}
				}
			}
		}
	}
	if min(outcomes[true], outcomes[false]) < 1000 {
		t.Errorf("the policies are lopsided: %v", outcomes)
	}
	// What earlier rules have left must not pile up.
	w.set("{policyTypes: [Ingress]}")
	if table := w.nft("list", "table", "ip", w.table()); strings.Count(table, "chain x") != 1 || strings.Count(table, "set x") != 2 {
		t.Errorf("the table is:\n%s", table)
	}
}

func (w *world) nft(args ...string) string {
	said, err := exec.CommandContext(w.Context(), "nft", args...).CombinedOutput()
	if err != nil {
		w.Fatalf("nft %q: %v\n%s", args, err, said)
	}
	return string(said)
}

// table returns the name of the bridge's only policy table.
func (w *world) table() string {
	w.Helper()
	names := regexp.MustCompile(`torpor-policy-`+w.kernel.Bridge.Name()+`\.\d+`).FindAllString(w.nft("list", "tables"), -1)
	if len(names) != 1 {
		w.Fatalf("the policy tables are %q", names)
	}
	return names[0]
}

// killKeeper kills the process that protects the table.
func (w *world) killKeeper() {
	table := w.table()
	for _, process := range testenv.Value(procfs.AllProcs())(w) {
		if line, _ := process.CmdLine(); slices.Contains(line, table) {
			testenv.Must(w, unix.Kill(process.PID, unix.SIGKILL))
			return
		}
	}
	w.Fatal("the table has no keeper")
}

func TestTheRulesOutlastTheDaemonAndAReloadOfTheFirewall(t *testing.T) {
	w := newWorld(t, 7, 2)
	want := func(when string, port uint16) {
		t.Helper()
		for _, tried := range []uint16{80, 81} {
			if w.opens(w.pods[1], w.pods[0], corev1.ProtocolTCP, tried) != (tried == port) {
				t.Errorf("%s, port %d has the wrong verdict", when, tried)
			}
		}
	}
	w.set("{policyTypes: [Ingress], ingress: [{ports: [{port: 80}]}]}")
	w.kernel.Close()
	w.nft("flush", "ruleset")
	want("after a reload without a daemon", 80)

	w.set("{policyTypes: [Ingress], ingress: [{ports: [{port: 81}]}]}")
	want("under the next daemon", 81)
	w.killKeeper()
	testenv.Eventually(t, func() error {
		if w.kernel.Enforcing() {
			return errors.New("the loss of the keeper is not noticed")
		}
		return nil
	})
	w.enforce()
	w.kernel.Close()
	w.nft("flush", "ruleset")
	want("with a new keeper", 81)
}

func TestARuleCoversRepliesAndItsEndCutsOpenConnections(t *testing.T) {
	w := newWorld(t, 2, 2)
	server, client := w.pods[0], w.pods[1]
	near, far := netip.AddrPortFrom(client.Address, 5000), netip.AddrPortFrom(server.Address, 53)
	exchange := func() [2]bool {
		return [2]bool{w.crosses(client, server, server.MAC, packet(corev1.ProtocolUDP, near, far)), w.crosses(server, client, client.MAC, packet(corev1.ProtocolUDP, far, near))}
	}
	w.set("{policyTypes: [Ingress, Egress], ingress: [{ports: [{port: 53, protocol: UDP}]}]}")
	if got := exchange(); got != [2]bool{true, true} || w.opens(server, client, corev1.ProtocolUDP, 5000) {
		t.Errorf("with the rule, the request and its reply pass: %v", got)
	}
	w.set("{policyTypes: [Ingress]}")
	if got := exchange(); got != [2]bool{} {
		t.Errorf("without the rule, the request and its reply pass: %v", got)
	}
}

func TestNoFrameGetsAroundAPolicy(t *testing.T) {
	w := newWorld(t, 3, 4)
	closed, sender, open := w.pods[0], w.pods[1], w.pods[3]
	w.set("{policyTypes: [Ingress]}")
	from := netip.AddrPortFrom(sender.Address, 5000)
	to := func(address string) []byte {
		return packet(corev1.ProtocolUDP, from, netip.AddrPortFrom(netip.MustParseAddr(address), 80))
	}
	everyone, invalid := net.HardwareAddr{255, 255, 255, 255, 255, 255}, packet(corev1.ProtocolTCP, from, netip.AddrPortFrom(closed.Address, 80))
	invalid[33] = 0x3f // No connection begins with all of these flags.
	for name, crossed := range map[string]bool{
		"a broadcast":                        w.crosses(sender, closed, everyone, to("255.255.255.255")),
		"a multicast":                        w.crosses(sender, closed, net.HardwareAddr{1, 0, 0x5e, 0, 0, 1}, to("224.0.0.1")),
		"a broadcast in a frame for one MAC": w.crosses(sender, closed, closed.MAC, to("10.3.0.255")),
		"another guest's address":            w.crosses(sender, closed, closed.MAC, to(open.Address.String())),
		"an allowed packet for every MAC":    w.crosses(sender, closed, everyone, to(open.Address.String())),
		"a packet without a connection":      w.crosses(sender, closed, closed.MAC, invalid),
	} {
		if crossed {
			t.Errorf("%s reaches the guest", name)
		}
	}
}

func TestRemovingTheTableOpensNothing(t *testing.T) {
	w := newWorld(t, 4, 2)
	closed, other := w.pods[0], w.pods[1]
	host := testenv.Value(net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(10, 4, 0, 1), Port: 9}))(t)
	defer host.Close()
	gateway := testenv.Value(net.InterfaceByName("world4"))(t).HardwareAddr
	toHost := func(from *testPod) {
		w.crosses(from, w.pods[1-slices.Index(w.pods, from)], gateway, packet(corev1.ProtocolUDP, netip.AddrPortFrom(from.Address, 5000), netip.MustParseAddrPort("10.4.0.1:9")))
	}
	w.set("{policyTypes: [Ingress, Egress]}")
	toHost(closed)
	table := w.table()
	w.kernel.Close()
	w.killKeeper()
	testenv.Eventually(t, func() error {
		if w.nft("flush", "ruleset"); strings.Contains(w.nft("list", "tables"), table) {
			return errors.New("the table is still protected")
		}
		return nil
	})
	toHost(closed)
	if w.kernel.Enforcing() || w.opens(closed, other, corev1.ProtocolTCP, 80) || w.opens(other, closed, corev1.ProtocolTCP, 80) {
		t.Error("the loss is not noticed, or has let a packet through")
	}

	w.enforce()
	toHost(other)
	testenv.Must(t, host.SetReadDeadline(time.Now().Add(testenv.Patience)))
	if _, first, err := host.ReadFromUDPAddrPort(make([]byte, 8)); first.Addr() != other.Address || !w.kernel.Enforcing() {
		t.Errorf("the host's first packet is from %s (%v)", first, err)
	}
	w.set()
	if !w.opens(closed, other, corev1.ProtocolTCP, 80) || strings.Contains(w.nft("list", "tables"), "world4") {
		t.Error("something is left of the last policy")
	}
}

func TestRulesThatCannotBeWrittenCutOffOnlyTheGuestsThatTheyIsolate(t *testing.T) {
	w := newWorld(t, 6, 4)
	w.set("{policyTypes: [Egress]}")
	rules, _ := render(w, w.guests)
	// The kernel refuses a set whose ranges overlap.
	overlapping := netipx.MustParseIPRange("10.0.0.0-10.0.0.9")
	rules.Sets = map[string]*policy.Set{"bad": {Kind: policy.Networks, Ranges: []netipx.IPRange{overlapping, netipx.MustParseIPRange("10.0.0.5-10.0.0.20")}}}
	_, err := w.kernel.Enforce(rules)
	testenv.Refused(t, err, "write the nftables table")
	if w.opens(w.pods[0], w.pods[1], corev1.ProtocolTCP, 80) || !w.opens(w.pods[1], w.pods[3], corev1.ProtocolTCP, 80) {
		t.Error("the wrong guests are cut off")
	}
}

func TestWhatCannotBeFollowedAllowsNothingAndSaysWhy(t *testing.T) {
	w := newWorld(t, 5, 2)
	selected, other := w.pods[0], w.pods[1]
	list := func(count int, format string) string {
		var all []string
		for n := range count {
			all = append(all, fmt.Sprintf(format, n+1))
		}
		return strings.Join(all, ",")
	}
	// Each of these would allow everything if its fault were overlooked.
	manyRules := slices.Repeat([]string{"{policyTypes: [Ingress], ingress: [{}, {ports: [" + list(4000, "{port: %d}") + "]}]}"}, 26)
	for says, specs := range map[string][]string{
		"p0 allows nothing, because it has more than 4096": {"{policyTypes: [Ingress], ingress: [{}, {from: [" + list(10_000, "{podSelector: {matchLabels: {n: 'x%d'}}}") + "]}]}"},
		`"010.0.0.0/8" is not a plain network`:             {"{policyTypes: [Ingress], ingress: [{from: [{ipBlock: {cidr: 0.0.0.0/0, except: [010.0.0.0/8]}}]}]}"},
		"a peer of an unknown kind":                        {"{policyTypes: [Ingress], ingress: [{from: [{}]}]}"},
		"0 to 0 is not a range":                            {"{policyTypes: [Ingress], ingress: [{ports: [{port: 0}]}]}"},
		"not a valid label selector operator":              {"{podSelector: {matchExpressions: [{key: a, operator: Near}]}, policyTypes: [Ingress], ingress: [{}]}"},
		"more than 100000 rules":                           manyRules,
	} {
		testenv.Refused(t, w.set(specs...)[selected.Owner].problem, says)
		if w.opens(other, selected, corev1.ProtocolTCP, 80) {
			t.Errorf("%s: the guest is open", says)
		}
	}
	if w.set(manyRules[0]); !w.opens(other, selected, corev1.ProtocolTCP, 80) {
		t.Error("a policy within the limits is not followed")
	}

	w.guests[selected.Owner].Unenforceable = "of its bridge"
	testenv.Refused(t, w.set("{policyTypes: [Ingress], ingress: [{}]}")[selected.Owner].blocked, "p0 selects the pod", "of its bridge")
	if w.opens(other, selected, corev1.ProtocolTCP, 80) || w.opens(selected, other, corev1.ProtocolUDP, 80) {
		t.Error("a guest whose policy cannot be enforced is open")
	}
}

func TestABandwidthIsReadAsByAKubelet(t *testing.T) {
	for text, want := range map[string]uint64{"10M": 10e6, "\t1Gi\n": 1 << 30, "1k": 1000, "1P": 1e15, "999": 0, "2P": 0, "-5M": 0, "fast": 0, "": 0, "10Mbit": 0, "1e999999999": 0} {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{"kubernetes.io/egress-bandwidth": text}}}
		if got, err := bandwidthOf(pod); got != (bridge.Bandwidth{Egress: want}) || (err == nil) != (want > 0) {
			t.Errorf("%q gives %+v (%v)", text, got, err)
		}
	}
}
