package bridge

import (
	"errors"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/mdlayher/packet"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/backoff"
)

const (
	maxConnections = 4096
	// forgetAfter is when a silent connection is dropped. It covers a missed close in a guest whose
	// firewall sends no reset.
	forgetAfter = 24 * time.Hour
	// sampleBytes is the size of the socket buffer for copies of traffic. The kernel drops what does
	// not fit, at no cost to the daemon.
	sampleBytes = 16 << 10
	// These limit the reads and writes that a guest or its peers can make the daemon do.
	drainPause, maxDrain, maxChallenges = 20 * time.Millisecond, 512, 256
)

// challengeAgain is the back-off between challenges. Each one restarts a connection's TIME-WAIT, so
// the delay must grow longer than that state lasts.
var challengeAgain = backoff.Policy{First: time.Second, Max: 10 * time.Minute}

// Activity tracks a running guest's traffic and TCP connections from copies of the frames on its tap.
//
// Broadcasts, multicasts, ARP, DHCP, packets with NoiseMark and the replies to those do not count as
// activity.
type Activity struct {
	host, guest net.HardwareAddr
	address     netip.Addr
	// filtered reports whether a policy may drop what the guest sends.
	filtered func() bool
	// samples receives some of the traffic, and edges every packet that opens or closes a connection.
	samples, edges *packet.Conn
	closed         chan struct{}

	mu     sync.Mutex
	latest string
	open   map[Connection]*connState
}

type connState struct {
	opened, seen, challengeAt time.Time
	challenges                int
}

// Observe starts to track a guest, beginning with the known connections. It learns of others when they
// open or carry data. While filtered returns true, a packet of the guest's counts only if the host has not dropped it.
func (b *Bridge) Observe(tap string, guest net.HardwareAddr, address netip.Addr, known []Connection, filtered func() bool) (*Activity, error) {
	a := &Activity{host: b.link.Attrs().HardwareAddr, guest: guest, address: address, filtered: filtered, closed: make(chan struct{}), open: map[Connection]*connState{}}
	for _, c := range known {
		a.note(c)
	}
	var err error
	a.samples, err = sniff(tap, all(when(toGuest, wantsReply), guestInitiated))
	if err != nil {
		return nil, err
	}
	a.edges, err = sniff(tap, opensOrEnds)
	if err != nil {
		return nil, errors.Join(err, a.samples.Close())
	}
	go a.follow()
	err = control(a.samples, func(fd int) error {
		// With the mark, a challenge passes a sealed tap.
		return errors.Join(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, sampleBytes), unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, PolicyMark))
	})
	if err != nil {
		return nil, errors.Join(err, a.Close())
	}
	return a, nil
}

// follow drains the sockets whenever a connection opens or closes, so that no such packet is dropped.
// Other traffic never wakes it.
func (a *Activity) follow() {
	defer close(a.closed)
	raw, err := a.edges.SyscallConn()
	for ; err == nil; time.Sleep(drainPause) {
		err = raw.Read(func(fd uintptr) bool {
			_, _, err := unix.Recvfrom(int(fd), []byte{0}, unix.MSG_PEEK)
			return !errors.Is(err, unix.EAGAIN)
		})
		a.mu.Lock()
		a.drain()
		a.mu.Unlock()
	}
}

// drain reads both sockets. It reads data first, so that a connection's earlier data cannot reopen it
// after its close. The caller must hold mu.
func (a *Activity) drain() {
	a.read(a.samples, func(h packetInfo) {
		if !h.inbound && a.filtered() && (a.latest != "" || wasDropped(h, a.address)) {
			return
		}
		a.latest = h.String()
		if h.flags&psh != 0 || a.open[h.Connection] != nil && h.flags != 0 {
			a.note(h.Connection)
		}
	})
	a.read(a.edges, func(h packetInfo) {
		if h.flags&(fin|rst) != 0 {
			delete(a.open, h.Connection)
		} else if h.flags != 0 {
			a.note(h.Connection)
		}
	})
}

// read passes the frames queued on a socket to take, without blocking.
func (a *Activity) read(from *packet.Conn, take func(packetInfo)) {
	var frame [maxHeaders]byte
	// An error means that the queue is empty.
	_ = control(from, func(fd int) error {
		for range maxDrain {
			n, err := unix.Read(fd, frame[:])
			if err != nil {
				return err
			}
			take(parseHeaders(frame[:n], a.guest))
		}
		return nil
	})
}

func (a *Activity) note(c Connection) {
	s := connState{opened: time.Now(), seen: time.Now(), challengeAt: time.Now().Add(challengeAgain.First)}
	if known := a.open[c]; known != nil {
		s.opened = known.opened
	} else if len(a.open) >= maxConnections {
		return
	}
	a.open[c] = &s
}

// Traffic describes a packet that has passed since the last call, or returns "" if none has. It covers
// every frame that the hypervisor has read so far.
func (a *Activity) Traffic() (latest string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.drain()
	latest, a.latest = a.latest, ""
	return latest
}

// Connections returns the open connections, oldest first.
func (a *Activity) Connections() []Connection {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.drain()
	maps.DeleteFunc(a.open, func(_ Connection, s *connState) bool { return time.Since(s.seen) > forgetAfter })
	return slices.SortedFunc(maps.Keys(a.open), func(one, other Connection) int { return a.open[one].opened.Compare(a.open[other].opened) })
}

// Challenge asks the guest about silent connections, with a back-off for each. If the guest no longer
// has one, its reset removes that from Connections. So does a policy that drops the guest's answer, or a close
// that the host's connection tracking has seen.
func (a *Activity) Challenge() {
	a.mu.Lock()
	defer a.mu.Unlock()
	left := maxChallenges
	for c, s := range a.open {
		if left > 0 && time.Now().After(s.challengeAt) {
			left--
			// The kernel has also seen what happened while no daemon ran. A connection that it does not track is challenged.
			entry, _ := lookUpConntrack(packetInfo{Connection: c, protocol: unix.IPPROTO_TCP}, a.address)
			if entry.closed() || a.filtered() && entry.cut() {
				delete(a.open, c)
				continue
			}
			s.challenges++
			s.challengeAt = time.Now().Add(challengeAgain.Delay(s.challenges))
			// A packet socket gets no copy of its own frames, so the challenge does not count as
			// traffic.
			_ = send(a.samples, challenge(c, a.host, a.guest, a.address))
		}
	}
}

// Close stops the tracking.
func (a *Activity) Close() error {
	err := errors.Join(a.edges.Close(), a.samples.Close())
	<-a.closed
	return err
}
