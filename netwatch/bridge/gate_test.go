package bridge

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	hosttap "github.com/torpor/torpor/internal/host/tap"
	"github.com/torpor/torpor/test/testenv"
)

// openAsHypervisor opens the tap as a hypervisor would, and waits until frames reach it.
func (s *fakeGuest) openAsHypervisor() *os.File {
	tap := testenv.Value(hosttap.Open(s.tap))(s)
	s.Cleanup(func() { _ = tap.Close() })
	awaitLink(s.T, s.tap)
	testenv.Eventually(s, func() error {
		s.send(0, inbound(web))
		if len(s.datagrams(tap)) == 0 {
			return errors.New("the tap passes no frames yet")
		}
		return nil
	})
	return tap
}

// datagrams returns the source ports of the datagrams in the tap's queue.
func (s *fakeGuest) datagrams(tap *os.File) (ports []int) {
	frames, _ := s.waiting(tap)
	for _, wire := range frames {
		if h := parseHeaders(wire, me); h.inbound && h.protocol == unix.IPPROTO_UDP {
			ports = append(ports, int(h.Peer.Port()))
		}
	}
	return ports
}

func (s *fakeGuest) sendNumbered(from, to int) {
	for n := from; n < to; n++ {
		s.send(0, inbound([2]uint16{uint16(1000 + n), 80}))
	}
}

func (s *fakeGuest) wantNumbered(tap *os.File, count int) {
	s.Helper()
	var got []int
	testenv.Eventually(s, func() error {
		got = append(got, s.datagrams(tap)...)
		if len(got) < count {
			return fmt.Errorf("%d of %d frames have come", len(got), count)
		}
		return nil
	})
	for n, port := range got {
		if port != 1000+n || n >= count {
			s.Fatalf("frame %d has the number %d", n, port-1000)
		}
	}
}

func TestAGateHoldsBackEveryFrameAndKeepsTheirOrder(t *testing.T) {
	s := newFakeGuest(t, "gated")
	tap := s.openAsHypervisor()
	// Frames that wait at the gate count against the send buffer of a sender on the same host.
	testenv.Must(t, control(s.towards, func(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, 1<<20) }))
	for range 20 {
		s.sendNumbered(0, 500)
		// Keep sending frames while the gate closes and while it opens.
		var sender sync.WaitGroup
		sender.Go(func() { s.sendNumbered(500, 600) })
		gate := testenv.Value(CloseGate(s.tap, tap))(t)
		sender.Wait()
		// The node calls Plug again whenever it adopts a guest.
		testenv.Must(t, s.Plug(s.tap))
		s.sendNumbered(600, 650)
		if early := s.datagrams(tap); len(early) > 0 {
			t.Fatalf("%d frames have passed a closed gate", len(early))
		}
		sender.Go(func() { s.sendNumbered(650, 750) })
		testenv.Must(t, gate.Open())
		sender.Wait()
		s.wantNumbered(tap, 750)
	}
}

func TestAGateThatWasLeftClosedIsOpenedByName(t *testing.T) {
	s := newFakeGuest(t, "left")
	testenv.Must(t, OpenGate(s.tap)) // No hypervisor has the tap yet.
	tap := s.openAsHypervisor()
	testenv.Must(t, testenv.Value(CloseGate(s.tap, nil))(t).conn.Close())
	s.sendNumbered(0, 10)
	if early := s.datagrams(tap); len(early) > 0 {
		t.Fatalf("%d frames have passed a closed gate", len(early))
	}
	testenv.Must(t, OpenGate(s.tap))
	s.wantNumbered(tap, 10)

	_, err := CloseGate("absent", nil)
	testenv.Refused(t, err, "find tap absent")
}

func TestAGateKeepsAFrameThatIsStillToBeSegmented(t *testing.T) {
	const hypervisorHeader, needsChecksum, tcpv4, segmentSize = 12, 1, 1, 1400
	s := newFakeGuest(t, "offloaded")
	tap := s.openAsHypervisor()
	testenv.Must(t, control(tap, func(fd int) error {
		return errors.Join(unix.IoctlSetPointerInt(fd, unix.TUNSETVNETHDRSZ, hypervisorHeader), unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, unix.TUN_F_CSUM|unix.TUN_F_TSO4))
	}))
	wire := append(challenge(Connection{Peer: parseHeaders(inbound(web), me).Peer, Port: 80}, other, me, mine), bytes.Repeat([]byte("data"), 10_000)...)
	binary.BigEndian.PutUint16(wire[payloadAt+2:], uint16(len(wire)-payloadAt))
	header := testenv.Value(binary.Append([]byte{needsChecksum, tcpv4}, binary.NativeEndian, [4]uint16{ipEnd + 20, segmentSize, ipEnd, 16}))(t)
	sender := testenv.Value(findGate(s.tap))(t)
	defer sender.conn.Close()
	testenv.Must(t, sender.send(slices.Concat(header, wire)))

	gate := testenv.Value(CloseGate(s.tap, tap))(t)
	if !slices.ContainsFunc(gate.taken, func(frame []byte) bool { return bytes.HasSuffix(frame, wire) }) {
		t.Fatal("the frame was not taken from the tap's queue")
	}
	testenv.Must(t, gate.Open())
	after := new(Gate)
	testenv.Must(t, control(tap, after.take))
	if !slices.ContainsFunc(after.taken, func(frame []byte) bool {
		return bytes.Equal(frame[virtioHeader:], wire) && bytes.Equal(frame[:2], header[:2]) && bytes.Equal(frame[4:virtioHeader], header[4:])
	}) {
		t.Error("the frame is lost, or no longer says how to segment it")
	}
}
