package rig

import (
	"errors"
	"io"
	"net"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

// Page waits for the pod to be ready, and returns what its guest serves on port 80. The lab's image serves a random token
// that exists only in memory, so an unchanged page proves that the memory was kept.
func (g *Guest) Page() (page string) {
	g.Helper()
	g.Await("ready", "")
	testenv.Eventually(g, func() (err error) {
		page, err = lab.Get(g.Ctx, "http://"+g.Pod.Status.PodIP+"/")
		if err != nil {
			g.Await("ready", "")
		}
		return err
	})
	if page == "" {
		g.Fatal("the guest serves an empty page")
	}
	return page
}

// WantPage checks the result of Page.
func (g *Guest) WantPage(want string) {
	g.Helper()
	if got := g.Page(); got != want {
		g.Fatalf("the guest answers %q, want %q", got, want)
	}
}

// Remember makes the guest serve a text that only its memory holds, and returns that text.
func (g *Guest) Remember(text string) string {
	g.Helper()
	g.Await("ready", "")
	g.Sh("printf " + text + " >/dev/shm/www/index.html")
	return text
}

// WantFirstTry is WantPage with no waiting and no second attempt.
func (g *Guest) WantFirstTry(want string) {
	g.Helper()
	g.WantPageAt(g.Pod.Status.PodIP+":80", want)
}

// WantPageAt checks the page at a host:port, in one attempt.
func (r *Rig) WantPageAt(address, want string) {
	r.Helper()
	page, _, err := r.fetch(address)
	testenv.Must(r, errors.Join(err, Same("the page", page, want)))
}

// fetch makes one attempt to get a page. It also returns how many TCP segments were sent twice.
func (r *Rig) fetch(address string) (page string, resent uint32, err error) {
	conn, err := (&net.Dialer{Timeout: testenv.Patience}).DialContext(r.Ctx, "tcp", address)
	if err != nil {
		return "", 0, err
	}
	defer conn.Close()
	_, err = io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n")
	deadlineErr := conn.SetDeadline(time.Now().Add(testenv.Patience))
	answer, readErr := io.ReadAll(conn)
	_, page, _ = strings.Cut(string(answer), "\r\n\r\n")
	raw, rawErr := conn.(*net.TCPConn).SyscallConn()
	err = errors.Join(err, deadlineErr, readErr, rawErr)
	if err != nil {
		return "", 0, err
	}
	err = raw.Control(func(fd uintptr) {
		if info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
			resent = info.Total_retrans
		}
	})
	return page, resent, err
}
