package rig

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

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/torpor/torpor/test/testenv"
)

// Ping sends numbered echo requests, each only once, and fails unless every answer arrives in order.
func (g *Guest) Ping(count int, gap time.Duration) error {
	conn, err := net.DialIP("ip4:icmp", nil, &net.IPAddr{IP: net.ParseIP(g.Pod.Status.PodIP)})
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
			if err := Same("the next answer", echo.Seq, next); err != nil {
				return err
			}
			next++
		}
	}
	return <-sent
}

// Dial connects to a port of the guest, until the test ends.
func (g *Guest) Dial(network string, port uint16) net.Conn {
	g.Helper()
	conn := testenv.Value(new(net.Dialer).DialContext(g.Ctx, network, netip.AddrPortFrom(netip.MustParseAddr(g.Pod.Status.PodIP), port).String()))(g)
	g.Cleanup(func() { _ = conn.Close() })
	testenv.Must(g, conn.SetDeadline(time.Now().Add(testenv.Patience)))
	return conn
}

// ReceiveLine listens on an address while do runs, and returns the first line that the first connection sends.
func (r *Rig) ReceiveLine(address string, do func()) string {
	listener := testenv.Value(new(net.ListenConfig).Listen(r.Ctx, "tcp", address))(r)
	said := make(chan string, 1)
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

// WithShell returns a pod edit that sets the memory limit and prepares the guest for Shell. The guest's files in /ram exist
// only in memory.
func WithShell(memory string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Resources = corev1.ResourceRequirements{
			Requests: corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("128Mi")},
			Limits:   corev1.ResourceList{corev1.ResourceMemory: resource.MustParse(memory)},
		}
		Script(`mkdir -p /ram && mount -t tmpfs -o size=90% ram /ram
			nc -ll -p 81 -e sh -c 'read -r line; eval "$line" 2>&1; echo "exit $?"' &
			exec serve-token`)(pod)
	}
}

// Shell runs a command that must succeed in a guest made WithShell, and returns its output. It connects to the guest's port
// 81, so neither kubectl nor the agent takes part. The function input, if not nil, writes the command's input.
func (g *Guest) Shell(line string, input func(io.Writer)) string {
	g.Helper()
	g.Page()
	conn := testenv.Value(new(net.Dialer).DialContext(g.Ctx, "tcp", g.Pod.Status.PodIP+":81"))(g).(*net.TCPConn)
	defer conn.Close()
	testenv.Value(fmt.Fprintln(conn, line))(g)
	if input != nil {
		input(conn)
	}
	testenv.Must(g, conn.CloseWrite())
	said, ok := strings.CutSuffix(string(testenv.Value(io.ReadAll(conn))(g)), "exit 0\n")
	if !ok {
		g.Fatalf("%s: %s", line, said)
	}
	return said
}
