package test

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

const (
	sleeps, interruptedSleeps = `torpor_sleeps_total{outcome="slept"}`, `torpor_sleeps_total{outcome="needed"}`
	wakesFromSleep            = `torpor_wake_duration_seconds_count{source="sleep"}`
)

var sleepy = annotated(lab.SleepAnnotation, "1s")

func (g *guest) awaitSleep() {
	g.Helper()
	g.until("asleep", func() bool { return lab.Asleep(g.pod) == corev1.ConditionTrue })
}

// awaitFreshSleep is for a guest that has been needed since it had slept so often, which its pod may not show yet.
func (g *guest) awaitFreshSleep(before float64) {
	g.Helper()
	node := g.pod.Spec.NodeName
	testenv.Eventually(g, func() error {
		if g.metricOf(node, sleeps) == before {
			return errors.New("it has not fallen asleep again")
		}
		return same("asleep", g.metricOf(node, fmt.Sprintf("torpor_vm_asleep{namespace=%q,pod=%q,vm=%q}", g.pod.Namespace, g.pod.Name, g.vmName())), 1)
	})
}

// wakes has do need a guest that sleeps, and waits until it does so again.
func (g *guest) wakes(do func()) {
	g.Helper()
	before := g.metricOf(g.pod.Spec.NodeName, sleeps)
	do()
	g.awaitFreshSleep(before)
}

// forgetNeighbours has the node ask by ARP before its next packet to a guest.
func (r *rig) forgetNeighbours(node string) {
	links := r.links(node)
	for _, known := range testenv.Value(links.NeighList(0, netlink.FAMILY_V4))(r) {
		_ = links.NeighDel(&known) // It may have just expired.
	}
}

// ping sends numbered requests, each only once, and wants every answer in order.
func (g *guest) ping(count int, gap time.Duration) error {
	conn, err := net.DialIP("ip4:icmp", nil, &net.IPAddr{IP: net.ParseIP(g.pod.Status.PodIP)})
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := errors.Join(conn.SetDeadline(time.Now().Add(testenv.Patience)), conn.SetReadBuffer(4<<20)); err != nil {
		return err
	}
	id, sent := rand.IntN(1<<16), make(chan error, 1)
	go func() {
		var err error
		for n := 0; n < count && err == nil; n++ {
			request, _ := (&icmp.Message{Type: ipv4.ICMPTypeEcho, Body: &icmp.Echo{ID: id, Seq: n}}).Marshal(nil)
			_, err = conn.Write(request)
			time.Sleep(gap)
		}
		sent <- err
	}()
	for next, buf := 0, make([]byte, 128); next < count; {
		n, _, err := conn.ReadFrom(buf)
		if err != nil {
			return fmt.Errorf("await answer %d: %w", next, err)
		}
		answer, err := icmp.ParseMessage(unix.IPPROTO_ICMP, buf[:n])
		if err != nil {
			return err
		}
		if echo, is := answer.Body.(*icmp.Echo); is && echo.ID == id {
			if err := same("the next answer", echo.Seq, next); err != nil {
				return err
			}
			next++
		}
	}
	return <-sent
}

func (g *guest) dial(network string, port uint16) net.Conn {
	g.Helper()
	conn := testenv.Value(new(net.Dialer).DialContext(g.ctx, network, netip.AddrPortFrom(netip.MustParseAddr(g.pod.Status.PodIP), port).String()))(g)
	g.Cleanup(func() { _ = conn.Close() })
	testenv.Must(g, conn.SetDeadline(time.Now().Add(testenv.Patience)))
	return conn
}

// fetch makes one attempt to get a guest's page, and also returns how many segments were sent twice.
func (r *rig) fetch(address string) (page string, resent uint32, err error) {
	conn, err := (&net.Dialer{Timeout: testenv.Patience}).DialContext(r.ctx, "tcp", address)
	if err != nil {
		return "", 0, err
	}
	defer conn.Close()
	_, err = io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n")
	deadlineErr := conn.SetDeadline(time.Now().Add(testenv.Patience))
	answer, readErr := io.ReadAll(conn)
	_, page, _ = strings.Cut(string(answer), "\r\n\r\n")
	raw, rawErr := conn.(*net.TCPConn).SyscallConn()
	if err = errors.Join(err, deadlineErr, readErr, rawErr); err != nil {
		return "", 0, err
	}
	err = raw.Control(func(fd uintptr) {
		if info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
			resent = info.Total_retrans
		}
	})
	return page, resent, err
}

// wantFirstTry is wantPage with no second attempt.
func (g *guest) wantFirstTry(want string) {
	g.Helper()
	g.wantPageAt(g.pod.Status.PodIP+":80", want)
}

func (r *rig) wantPageAt(address, want string) {
	r.Helper()
	page, _, err := r.fetch(address)
	testenv.Must(r, errors.Join(err, same("the page", page, want)))
}

// race makes requests at about the moment when a sleepy guest falls asleep. Every other is a single
// ping, whose loss nothing would make good.
func (g *guest) race(token string, requests int, random *rand.Rand) (took samples, resent uint32, failures []error) {
	for n := range requests {
		time.Sleep(950*time.Millisecond + time.Duration(random.Int64N(int64(400*time.Millisecond))))
		began, err := time.Now(), error(nil)
		if n%2 == 0 {
			err = g.ping(1, 0)
		} else {
			page, again, fetchErr := g.fetch(g.pod.Status.PodIP + ":80")
			resent, err = resent+again, errors.Join(fetchErr, same("the page", page, token))
		}
		if took = append(took, time.Since(began).Seconds()); err != nil {
			failures = append(failures, err)
		}
	}
	return took, resent, failures
}

// overhear returns what the first connection to an address says while do runs.
func (r *rig) overhear(address string, do func()) string {
	listener, said := testenv.Value(new(net.ListenConfig).Listen(r.ctx, "tcp", address))(r), make(chan string, 1)
	go func() {
		defer close(said)
		if conn, err := listener.Accept(); err == nil {
			line, _ := bufio.NewReader(conn).ReadString('\n')
			said <- line
			_ = conn.Close()
		}
	}()
	func() {
		defer listener.Close()
		do()
	}()
	return <-said
}
