package peers

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/torpor/torpor/provider/internal/netpolicy"
	"github.com/torpor/torpor/test/testenv"
)

// nodeOf describes a Node that was made in the given year. Without a subnet it is a kubelet's.
func nodeOf(t *testing.T, name string, year int, podCIDR, subnet string) *node {
	var n corev1.Node
	testenv.Must(t, yaml.Unmarshal(fmt.Appendf(nil, `{metadata: {name: %s, creationTimestamp: "%d-01-01T00:00:00Z"}, spec: {podCIDRs: ["fd00::/64", %q]},
		status: {addresses: [{type: InternalIP, address: 192.168.0.%d}]}}`, name, year, podCIDR, year%100), &n))
	if subnet != "" {
		n.Annotations = map[string]string{"torpor.vm/host": name, "torpor.vm/subnet": subnet}
	}
	return trim(&n)
}

func TestANodeWaitsOnlyIfItsAddressesMayBeAnothers(t *testing.T) {
	const fallback, given = "10.213.0.0/20", "10.244.1.0/24"
	for name, c := range map[string]struct {
		podCIDR, subnet string
		other           *node
		pod, says       string
	}{
		"an older node has the subnet":     {"", fallback, nodeOf(t, "other", 2001, "", fallback), "", "of the Node other"},
		"a younger node has the subnet":    {"", fallback, nodeOf(t, "other", 2003, "", fallback), "", ""},
		"and has handed some of it out":    {"", fallback, nodeOf(t, "other", 2003, "", fallback), "10.213.3.4", "pods of the Node other"},
		"a younger kubelet was given it":   {"", "10.244.0.0/16", nodeOf(t, "other", 2003, given, ""), "", "of the Node other"},
		"an older node has chosen ours":    {given, given, nodeOf(t, "other", 2001, "", given), "", ""},
		"a podCIDR that is not in use":     {"", given, nodeOf(t, "other", 2001, given, fallback), "", ""},
		"the cluster follows podCIDRs":     {given, given, nodeOf(t, "other", 2001, "10.244.2.0/24", ""), "10.244.2.9", ""},
		"the cluster ignores podCIDRs":     {given, given, nodeOf(t, "other", 2001, "10.244.2.0/24", ""), "10.244.77.9", "pods of the Node other"},
		"its pods are in a separate range": {given, given, nodeOf(t, "other", 2001, "10.244.2.0/24", ""), "172.31.0.9", ""},
	} {
		own := nodeOf(t, "own", 2002, c.podCIDR, c.subnet)
		nodes := slices.SortedFunc(slices.Values([]*node{own, c.other}), byClaim)
		address, _ := netip.ParseAddr(c.pod)
		err := conflictOf(nodes, slices.Index(nodes, own), []*netpolicy.Endpoint{{Node: "other", Address: address}})
		if (err == nil) != (c.says == "") || !strings.Contains(fmt.Sprint(err), c.says) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestEachSubnetIsRoutedToTheNodeWithTheBestClaim(t *testing.T) {
	calico := nodeOf(t, "calico", 2005, "10.244.5.0/24", "")
	calico.calico = true
	nodes := []*node{
		nodeOf(t, "own", 2001, "", "10.213.0.0/24"), nodeOf(t, "peer", 2002, "10.244.9.0/24", "10.213.1.0/24"), nodeOf(t, "kubelet", 2003, "10.244.3.0/24", ""),
		nodeOf(t, "copy", 2004, "", "10.213.1.0/25"), calico, nodeOf(t, "greedy", 2006, "", "0.0.0.0/1"), nodeOf(t, "ours-too", 2007, "", "10.213.0.0/25"),
	}
	slices.SortFunc(nodes, byClaim)
	const want = "[{{10.244.3.0/24 192.168.0.3} false} {{10.213.1.0/24 192.168.0.2} true}]"
	if got := fmt.Sprint(peersOf(nodes, "own", netip.MustParsePrefix("10.213.0.0/24"))); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
