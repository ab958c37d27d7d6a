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
	// forgetAfter ends a connection whose close was missed, in a guest whose firewall sends no reset.
	forgetAfter = 24 * time.Hour
	// sampleBytes is all the room for copies of traffic. The kernel drops the rest at no cost to the node.
	sampleBytes = 16 << 10
	// These bound the reads and writes that a guest or its callers can cause.
	drainPause, maxDrain, maxChallenges = 20 * time.Millisecond, 512, 256
)

// A challenge starts a TIME-WAIT over, so in the end they are further apart than that lasts.
var challengeAgain = backoff.Policy{First: time.Second, Max: 10 * time.Minute}

// Activity follows what a running guest does on its tap, without standing in the way.
//
// Broadcasts, multicasts, ARP, DHCP, and what has NoiseMark or answers it, are not activity.
type Activity struct {
	host, guest    net.HardwareAddr
	address        netip.Addr
	samples, edges *packet.Conn
	closed         chan struct{}

	mu     sync.Mutex
	latest string
	open   map[Connection]*standing
}

type standing struct {
	opened, seen, challengeAt time.Time
	challenges                int
}

// Observe begins with the connections that were known before. It learns others as they
// open, or carry data.
func (b *Bridge) Observe(tap string, guest net.HardwareAddr, address netip.Addr, known []Connection) (*Activity, error) {
	a := &Activity{host: b.link.Attrs().HardwareAddr, guest: guest, address: address, closed: make(chan struct{}), open: map[Connection]*standing{}}
	for _, c := range known {
		a.note(c)
	}
	var err error
	if a.samples, err = sniff(tap, all(when(toGuest, calling), beginning)); err != nil {
		return nil, err
	}
	if a.edges, err = sniff(tap, opensOrEnds); err != nil {
		return nil, errors.Join(err, a.samples.Close())
	}
	go a.follow()
	err = control(a.samples, func(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, sampleBytes) })
	if err != nil {
		return nil, errors.Join(err, a.Close())
	}
	return a, nil
}

// follow keeps room for the next connection. Traffic alone never wakes it.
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

// drain needs the lock. Data comes first, since it was sent before the close that follows it.
func (a *Activity) drain() {
	a.read(a.samples, func(h heading) {
		if a.latest = h.String(); h.flags&psh != 0 || a.open[h.Connection] != nil && h.flags != 0 {
			a.note(h.Connection)
		}
	})
	a.read(a.edges, func(h heading) {
		if h.flags&(fin|rst) != 0 {
			delete(a.open, h.Connection)
		} else if h.flags != 0 {
			a.note(h.Connection)
		}
	})
}

// read does not wait.
func (a *Activity) read(from *packet.Conn, take func(heading)) {
	var frame [maxHeaders]byte
	_ = control(from, func(fd int) error { // An error is the end of what there is.
		for range maxDrain {
			n, err := unix.Read(fd, frame[:])
			if err != nil {
				return err
			}
			take(headingOf(frame[:n], a.guest))
		}
		return nil
	})
}

func (a *Activity) note(c Connection) {
	s := standing{opened: time.Now(), seen: time.Now(), challengeAt: time.Now().Add(challengeAgain.First)}
	if known := a.open[c]; known != nil {
		s.opened = known.opened
	} else if len(a.open) >= maxConnections {
		return
	}
	a.open[c] = &s
}

// Traffic describes a packet that has passed since the last call, and is empty if none has.
// It has seen every frame that a hypervisor has read.
func (a *Activity) Traffic() (latest string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.drain()
	latest, a.latest = a.latest, ""
	return latest
}

// Connections lists those that are open, the oldest first.
func (a *Activity) Connections() []Connection {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.drain()
	maps.DeleteFunc(a.open, func(_ Connection, s *standing) bool { return time.Since(s.seen) > forgetAfter })
	return slices.SortedFunc(maps.Keys(a.open), func(one, other Connection) int { return a.open[one].opened.Compare(a.open[other].opened) })
}

// Challenge asks the guest about connections that have been silent, each less and less
// often. One that it no longer has then leaves Connections.
func (a *Activity) Challenge() {
	a.mu.Lock()
	defer a.mu.Unlock()
	left := maxChallenges
	for c, s := range a.open {
		if left > 0 && time.Now().After(s.challengeAt) {
			left, s.challenges = left-1, s.challenges+1
			s.challengeAt = time.Now().Add(challengeAgain.Delay(s.challenges))
			// A socket gets no copy of its own frames, so this is no traffic.
			_ = send(a.samples, challenge(c, a.host, a.guest, a.address))
		}
	}
}

// Close stops following.
func (a *Activity) Close() error {
	err := errors.Join(a.edges.Close(), a.samples.Close())
	<-a.closed
	return err
}
