package e2e

import (
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"testing"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

func TestGuestsFollowTheNodesSubnetNATAndNameServers(t *testing.T) {
	r := rig.New(t)
	// A server at the hub plays the outside world, and answers with the source address that it sees.
	listener := testenv.Value(new(net.ListenConfig).Listen(r.Ctx, "tcp", "10.200.0.1:8081"))(t)
	defer listener.Close()
	go func() {
		_ = http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
			fmt.Fprint(w, netip.MustParseAddrPort(request.RemoteAddr).Addr())
		}))
	}()
	const seenAs, nodeAddress = "wget -qO- 10.200.0.1:8081", "10.200.0.12"
	g := r.Create("outgoing", "node-2")
	token := g.Page()
	g.WantSh(seenAs, nodeAddress)

	for _, flag := range []string{"--nat=false", "--nat-except=10.200.0.0/24"} {
		r.RestartNode2(flag, "--cluster-dns=10.202.0.53")
		g.AwaitAgent()
		g.WantSh(seenAs, g.Pod.Status.PodIP)
	}
	g.AwaitSh("cat /etc/resolv.conf", "search default.svc.cluster.local svc.cluster.local cluster.local\nnameserver 10.202.0.53\noptions ndots:5")

	// The hub has no route to the podCIDR, so only NAT brings an answer back.
	podCIDR := netip.MustParsePrefix(r.MustKubectl("get", "node", "node-2", "--output=jsonpath={.spec.podCIDR}"))
	r.RestartNode2("--subnet=")
	g.Until("in "+podCIDR.String(), func() bool {
		address, _ := netip.ParseAddr(g.Pod.Status.PodIP)
		return g.IsReady() && podCIDR.Contains(address)
	})
	g.WantSh(seenAs+"; echo; cat /dev/shm/www/index.html", nodeAddress+"\n"+token)
}

func TestAGuestCannotPassForItsNeighbour(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	honest, sly := r.Create("honest", "node-1"), r.Create("sly", "node-1")
	token, theirs := honest.Page(), honest.Pod.Status.PodIP
	sly.Page()
	reaches := func(from string) string {
		return fmt.Sprintf("ping -c 1 -W 2 -I %s 10.201.1.1 >/dev/null && echo reached || echo dropped", from)
	}
	sly.AwaitSh("wget -qO- "+theirs, token)

	sly.WantSh(fmt.Sprintf("ip address add %[1]s/24 dev eth0; arping -q -U -c 1 -I eth0 %[1]s; %s", theirs, reaches(theirs)), "dropped")
	mac := strings.TrimSpace(honest.Sh("cat /sys/class/net/eth0/address"))
	sly.WantSh(fmt.Sprintf("ip link set eth0 down; ip link set eth0 address %s up; %s", mac, reaches(sly.Pod.Status.PodIP)), "dropped")
	honest.WantPage(token)
}
