// Package agent is the first process of a guest. It mounts the root disk, gets
// an address, runs the workload and answers the node.
//
// It never gives up on the network, and reports a problem instead of dying of it.
package agent

import (
	"bufio"
	"crypto/rand"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/backoff"
	"github.com/torpor/torpor/internal/guest"
)

// reread starts short, because a hibernation follows closely on the node's hanging up.
var reread = backoff.Policy{First: 2 * time.Millisecond, Max: 50 * time.Millisecond}

type agent struct {
	// sending keeps statuses in order.
	sending sync.Mutex
	// random stays open, through the switch of the root and for every wake.
	random int

	mu      sync.Mutex
	status  guest.Status
	changed chan struct{}
	stream  atomic.Pointer[os.File]

	workload chan guest.Workload // Receives the first one only.
	reserved chan netip.Addr     // Holds the latest.
	once     sync.Once
}

// Run boots the guest on rootDevice and returns only if it cannot reach the
// node. With no device it does nothing but answer.
func Run(rootDevice string) error {
	if err := PrepareKernel(); err != nil {
		return err
	}
	connect, err := findTransport()
	if err != nil {
		return err
	}
	random, err := unix.Open("/dev/urandom", unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open /dev/urandom: %w", err)
	}
	a := &agent{
		random:   random,
		status:   guest.Status{Version: guest.Version, BootID: rand.Text(), Command: guest.Starting},
		changed:  make(chan struct{}, 1),
		workload: make(chan guest.Workload, 1),
		reserved: make(chan netip.Addr, 1),
	}
	go a.sendStatuses()
	if rootDevice != "" {
		go func() {
			if err := a.boot(rootDevice); err != nil {
				slog.Error("boot failed", "error", err)
				a.update(func(s *guest.Status) { s.Problem = summary(err) })
			}
		}()
	}
	for {
		stream, err := connect()
		if err != nil {
			return err
		}
		// A node has one stream at a time, so an earlier one is dead.
		if earlier := a.stream.Swap(stream); earlier != nil {
			_ = earlier.Close()
		}
		a.update(func(*guest.Status) {})
		go a.serve(stream)
	}
}

func (a *agent) boot(rootDevice string) error {
	if err := awaitDevice(rootDevice, func() bool { _, err := os.Stat(rootDevice); return err == nil }); err != nil {
		return err
	}
	// The inode tables are holes, which already read as zeros.
	if err := SwitchRoot(rootDevice, "ext4", 0, "noinit_itable"); err != nil {
		return err
	}
	workload := <-a.workload
	if err := setHostname(workload.Hostname); err != nil {
		return err
	}
	client, err := newLeaseClient(workload.Hostname, a.reserved)
	if err != nil {
		return err
	}
	go client.run()
	// A container's command expects its network from the first instruction.
	<-client.online
	a.supervise(workload)
	return nil
}

func (a *agent) serve(stream *os.File) {
	for lines, ended := bufio.NewReader(stream), 0; a.stream.Load() == stream; {
		request, err := guest.Receive[guest.Request](lines, guest.MaxRequest)
		if err != nil {
			// A serial port reads as ended for as long as no node is connected.
			time.Sleep(reread.Delay(ended))
			ended++
			continue
		}
		if ended = 0; request.Setup != nil {
			a.apply(*request.Setup)
		}
		a.mu.Lock()
		a.status.Seq = request.Seq
		a.mu.Unlock()
		a.send() // A wake waits for this, so it is not left to another goroutine.
	}
}

func (a *agent) apply(setup guest.Setup) {
	if err := setClock(setup.Time); err != nil {
		slog.Error("cannot set the clock", "error", err)
	}
	if err := reseed(a.random, setup.Entropy); err != nil {
		slog.Error("cannot reseed the random generator", "error", err)
	}
	select {
	case <-a.reserved:
	default:
	}
	a.reserved <- setup.Address
	a.once.Do(func() { a.workload <- setup.Workload })
}

func (a *agent) update(change func(*guest.Status)) {
	a.mu.Lock()
	change(&a.status)
	a.mu.Unlock()
	select {
	case a.changed <- struct{}{}:
	default:
	}
}

func (a *agent) sendStatuses() {
	for range a.changed {
		a.send()
	}
}

func (a *agent) send() {
	a.sending.Lock()
	defer a.sending.Unlock()
	a.mu.Lock()
	status := a.status
	a.mu.Unlock()
	if stream := a.stream.Load(); stream != nil {
		_ = guest.Send(stream, status) // A node that missed this one asks again.
	}
}

// summary shortens an error so that its status fits in one line.
func summary(err error) string { return fmt.Sprintf("%.512s", err) }
