package bridge

import (
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/mdlayher/arp"
	"github.com/mdlayher/ethernet"
	"github.com/mdlayher/packet"

	"github.com/torpor/torpor/test/testenv"
)

func TestMain(m *testing.M) { os.Exit(testenv.Main(m.Run)) }

func claim(t *testing.T, mac net.HardwareAddr, address string) []byte {
	reply := testenv.Value(arp.NewPacket(arp.OperationReply, mac, netip.MustParseAddr(address), gatewayMAC, netip.MustParseAddr("10.9.0.1")))(t)
	frame := ethernet.Frame{Destination: ethernet.Broadcast, Source: mac, EtherType: ethernet.EtherTypeARP, Payload: testenv.Value(reply.MarshalBinary())(t)}
	return testenv.Value(frame.MarshalBinary())(t)
}

func TestOnlyTheGuestItselfIsHeard(t *testing.T) {
	testenv.Isolated(t)
	mac := net.HardwareAddr{2, 0, 0, 0, 0, 1}
	var b *Bridge
	for range 2 {
		b = testenv.Value(Open("guests", netip.MustParsePrefix("10.9.0.1/24")))(t)
		testenv.Must(t, b.Plug("desk"))
	}
	guest, port := testenv.Tap(t, "desk"), testenv.Value(b.Listen("desk", mac))(t)

	// A frame that a neighbour forged would reach the guest from the host's side of the tap.
	towards := testenv.Value(packet.Listen(testenv.Value(net.InterfaceByName("desk"))(t), packet.Raw, 0, nil))(t)
	defer towards.Close()
	testenv.Eventually(t, func() error {
		_, err := towards.WriteTo(claim(t, mac, "10.9.0.66"), &packet.Addr{HardwareAddr: ethernet.Broadcast})
		return err
	})
	for _, frame := range [][]byte{claim(t, net.HardwareAddr{2, 0, 0, 0, 0, 2}, "10.9.0.67"), claim(t, mac, "10.9.0.68")[:20], claim(t, mac, "10.9.0.2")} {
		testenv.Value(guest.Write(frame))(t)
	}
	select {
	case heard := <-port.Answers():
		if heard.String() != "10.9.0.2" {
			t.Errorf("heard %s", heard)
		}
	case <-time.After(testenv.Patience):
		t.Error("heard nothing")
	}

	for range 2 {
		testenv.Must(t, Unplug("desk"))
	}
	testenv.Refused(t, port.Ask(netip.MustParseAddr("10.9.0.2")), "ARP")
	testenv.Must(t, port.Close())
}

func TestOpenLeavesOtherNetworksAlone(t *testing.T) {
	testenv.Isolated(t)
	testenv.Value(Open("office", netip.MustParsePrefix("10.7.0.1/16")))(t)
	_, err := Open("second", netip.MustParsePrefix("10.7.5.1/24"))
	testenv.Refused(t, err, "overlaps 10.7.0.1/16 on office")
	_, err = Open("lo", netip.MustParsePrefix("10.6.0.1/24"))
	testenv.Refused(t, err, "not a bridge")
}
