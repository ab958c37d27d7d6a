package bridge

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/mdlayher/arp"
	"github.com/mdlayher/ethernet"
	"github.com/mdlayher/packet"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/test/testenv"
)

func inbound(ports [2]uint16, edits ...func([]byte) []byte) []byte {
	return frame(me, other, unix.ETH_P_IP, datagram(theirs, mine, ports, me, edits...))
}

func outbound(ports [2]uint16) []byte {
	return frame(other, me, unix.ETH_P_IP, datagram(mine, theirs, ports, me))
}

// as changes a datagram's frame to another IP protocol, and sets one byte of that protocol's header.
func as(protocol byte, at int, value byte, wire []byte) []byte {
	wire[ipProtocolAt], wire[ipEnd+at-payloadAt] = protocol, value
	return wire
}

func segment(flags byte, wire []byte) []byte { return as(unix.IPPROTO_TCP, tcpFlagsAt, flags, wire) }

// fakeGuest is a tap without a real guest, and a socket that sends into it.
type fakeGuest struct {
	*testing.T
	*Bridge
	tap     string
	towards *packet.Conn
}

func newFakeGuest(t *testing.T, tap string) *fakeGuest {
	testenv.Isolated(t)
	s := &fakeGuest{T: t, Bridge: testenv.Value(Open("sleepers", netip.MustParsePrefix("10.3.0.1/24")))(t), tap: tap}
	testenv.Must(t, errors.Join(s.Plug(tap), s.Confine(tap, me, mine)))
	s.towards = testenv.Value(sniff(tap, fromGuest))(t)
	t.Cleanup(func() { testenv.Must(t, errors.Join(s.towards.Close(), Unplug(tap))) })
	return s
}

func (s *fakeGuest) send(mark int, wire []byte) {
	testenv.Must(s, errors.Join(control(s.towards, func(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, mark) }), send(s.towards, wire)))
}

// waiting returns the frames in a tap's queue, without the blanks.
func (s *fakeGuest) waiting(tap *os.File) (frames [][]byte, blanks int) {
	_ = control(tap, func(fd int) error {
		for {
			buf := make([]byte, 2048)
			n, err := unix.Read(fd, buf)
			if err != nil {
				return err
			} else if wire := buf[virtioHeader:n]; binary.BigEndian.Uint16(wire[typeAt:]) != blankType {
				frames = append(frames, wire)
			} else if len(frames) == 0 {
				blanks++
			}
		}
	})
	return frames, blanks
}

// wantARPAnswered asks for an unrelated address and then for the guest's, and checks that only the
// second is answered.
func (s *fakeGuest) wantARPAnswered() {
	s.Helper()
	for _, target := range []netip.Addr{addressOf(9), mine} {
		s.send(0, testenv.Value(arpFrame(arp.OperationRequest, other, theirs, ethernet.Broadcast, target))(s))
	}
	buf := make([]byte, maxHeaders)
	testenv.Must(s, s.towards.SetReadDeadline(time.Now().Add(testenv.Patience)))
	n, _, err := s.towards.ReadFrom(buf)
	testenv.Must(s, err)
	if !bytes.Equal(buf[:n], testenv.Value(arpFrame(arp.OperationReply, me, mine, other, theirs))(s)) {
		s.Errorf("the answer is %x", buf[:n])
	}
}

var towardsAGuest = map[string]struct {
	wire []byte
	mark int
	is   string
}{
	"a datagram":       {inbound(web), 0, "UDP from 10.8.0.3 to port 80"},
	"a new connection": {segment(syn, inbound(web)), 0, "TCP from 10.8.0.3 to port 80"},
	"data":             {segment(ack, inbound(web)), 0x4000, "TCP from 10.8.0.3 to port 80"},
	"a ping":           {as(unix.IPPROTO_ICMP, icmpTypeAt, echoRequest, inbound(web)), 0, "ICMP from 10.8.0.3"},
	"a tunnel":         {as(unix.IPPROTO_GRE, payloadAt, 0, inbound(web)), 0, "IP protocol 47 from 10.8.0.3"},
	"a later fragment": {inbound([2]uint16{serverPort, clientPort}, func(header []byte) []byte { header[7] = 9; return header }), 0, "UDP from 10.8.0.3"},
	"a probe":          {segment(syn, inbound(web)), NoiseMark, ""},
	"a reset":          {segment(rst|ack, inbound(web)), 0, ""},
	"a lease":          {inbound([2]uint16{serverPort, clientPort}), 0, ""},
	"a broadcast":      {append(slices.Clone(ethernet.Broadcast), inbound(web)[fromAt:]...), 0, ""},
	"a multicast":      {append([]byte{1, 0, 0x5e, 0, 0, 0xfb}, inbound(web)[fromAt:]...), 0, ""},
	"IPv6":             {frame(me, other, unix.ETH_P_IPV6, append([]byte{0x60}, make([]byte, 47)...)), 0, ""},
	"ARP":              {frame(me, other, unix.ETH_P_ARP, make([]byte, 46)), 0, ""},
}

func TestOnlyTrafficThatMattersIsActivity(t *testing.T) {
	s := newFakeGuest(t, "awake")
	guest := testenv.Tap(t, s.tap)
	awaitLink(t, s.tap)
	a := testenv.Value(s.Observe(s.tap, me, mine, nil, func() bool { return false }))(t)
	defer a.Close()
	for name, c := range towardsAGuest {
		s.send(c.mark, c.wire)
		if a.Traffic() != c.is {
			t.Errorf("hearing %s is not %q", name, c.is)
		}
	}
	for name, c := range map[string]struct {
		wire []byte
		is   string
	}{
		"a datagram":           {outbound(web), "UDP to 10.8.0.3:80"},
		"a new connection":     {segment(syn, outbound(web)), "TCP to 10.8.0.3:80"},
		"a ping":               {as(unix.IPPROTO_ICMP, icmpTypeAt, echoRequest, outbound(web)), "ICMP to 10.8.0.3"},
		"an answer to a probe": {segment(psh|ack|fin, outbound(web)), ""},
		"a complaint":          {as(unix.IPPROTO_ICMP, icmpTypeAt, 3, outbound(web)), ""},
		"a renewal":            {outbound([2]uint16{clientPort, serverPort}), ""},
		"a broadcast":          {append(slices.Clone(ethernet.Broadcast), outbound(web)[fromAt:]...), ""},
	} {
		testenv.Value(guest.Write(c.wire))(t)
		if a.Traffic() != c.is {
			t.Errorf("sending %s is not %q", name, c.is)
		}
	}

	// A client that has finished sending still waits for the reply, but a probe does not.
	for mark, want := range map[int]int{0: 1, NoiseMark: 0} {
		s.send(0, segment(rst, inbound(web)))
		testenv.Value(guest.Write(segment(syn|ack, outbound([2]uint16{web[1], web[0]}))))(t)
		s.send(mark, segment(fin|ack, inbound(web)))
		if len(a.Connections()) != want {
			t.Errorf("after a FIN with the mark %d, the connections are %v", mark, a.Connections())
		}
	}

	// A guest may send malformed frames, and open any number of connections.
	random := rand.New(rand.NewPCG(1, 2))
	for n := range 2 * maxConnections {
		opening, garbled := segment(syn|ack, outbound([2]uint16{80, uint16(n)})), segment(syn|ack, outbound(web))
		garbled[payloadAt+random.IntN(tcpEnd)] = byte(random.Uint32())
		testenv.Value(guest.Write(opening))(t)
		testenv.Value(guest.Write(garbled[:payloadAt+random.IntN(len(garbled)-payloadAt)]))(t)
		a.Traffic()
	}
	if open := a.Connections(); len(open) != maxConnections {
		t.Errorf("%d connections", len(open))
	}
}

func TestAHoldKeepsOnlyCallsInOrderAndAnswersARP(t *testing.T) {
	s, calls := newFakeGuest(t, "asleep"), make(chan string, 2000)
	open := func() *Hold {
		return testenv.Value(s.Hold(s.tap, nil, me, mine, func(by string) { calls <- by }))(t)
	}
	// The first holder dies, and leaves its filter on the tap.
	dead := open()
	testenv.Must(t, errors.Join(dead.calls.Close(), dead.arpRequests.Close(), dead.tap.Close()))
	h := open()
	awaitLink(t, s.tap)

	var want [][]byte
	for name, c := range towardsAGuest {
		s.send(c.mark, c.wire)
		if c.is != "" {
			want = append(want, c.wire)
			if <-calls != c.is {
				t.Errorf("%s is not a call by %s", name, c.is)
			}
		}
	}
	s.wantARPAnswered()
	if len(calls) > 0 {
		t.Errorf("%d calls are too many", len(calls))
	}

	room := testenv.Value(netlink.LinkByName(s.tap))(t).Attrs().TxQLen - blanks
	for n := range room + 100 {
		wire := inbound([2]uint16{uint16(n), 80})
		s.send(0, wire)
		if len(want) < room {
			want = append(want, wire)
		}
	}
	if got, padding := s.waiting(h.tap); padding != blanks || room != 984 || !slices.EqualFunc(got, want, bytes.Equal) {
		t.Errorf("%d blanks and %d frames wait, in room for %d, or not in order", padding, len(got), room)
	}

	// The filter must be gone for a hypervisor, whether it shares the tap or opens it.
	tap, noise := testenv.Value(h.Tap())(t), towardsAGuest["a broadcast"].wire
	s.send(0, noise)
	if got, _ := s.waiting(tap); !slices.ContainsFunc(got, func(wire []byte) bool { return bytes.Equal(wire, noise) }) {
		t.Error("the tap is still shut")
	}
	testenv.Must(t, errors.Join(h.Shut(), h.Close()))
	testenv.Tap(t, s.tap)
}

func TestCallsThatPileUpKeepNoAnswerFromARP(t *testing.T) {
	s, goOn := newFakeGuest(t, "flooded"), make(chan struct{})
	h := testenv.Value(s.Hold(s.tap, nil, me, mine, func(string) { <-goOn }))(t)
	defer h.Close()
	defer close(goOn)
	awaitLink(t, s.tap)
	for range 2000 {
		s.send(0, inbound(web))
	}
	s.wantARPAnswered()

	// The node's own ARP check is answered too, so a guest that is slow to save stays confirmed.
	port := testenv.Value(s.Listen(s.tap, me))(t)
	defer port.Close()
	testenv.Must(t, port.Ask(mine))
	if answer := <-port.Answers(); answer != mine {
		t.Errorf("the answer is for %s", answer)
	}
}
