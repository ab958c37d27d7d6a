// Package agent answers the node from inside a guest.
//
// As the guest's first process it also mounts the root disk, gets an address and
// runs the workload. It never gives up on the network, and reports a problem
// instead of dying of it.
package agent

import (
	"bufio"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/guest"
)

// reread starts short, because a hibernation follows closely on the node's hanging up.
var reread = backoff.Policy{First: 2 * time.Millisecond, Max: 50 * time.Millisecond}

type agent struct {
	// sending keeps statuses in order.
	sending sync.Mutex
	// random stays open, through the switch of the root and for every wake.
	random int

	mu     sync.Mutex
	status guest.Status
	// pod is the UID of the one that the guest runs for, as of the last setup.
	pod     string
	changed chan struct{}
	stream  atomic.Pointer[os.File]

	setups   chan guest.Setup // Holds the latest.
	children *children
	// command is nil in a system that has its own init.
	command *supervisor
}

// Init boots the guest on rootDevice and returns only if it cannot reach the
// node. With no device it does nothing but answer.
func Init(rootDevice string) error {
	if err := PrepareKernel(); err != nil {
		return err
	}
	a, connect, err := open(guest.Starting)
	if err != nil {
		return err
	}
	if rootDevice != "" {
		a.command = newSupervisor(a)
		go func() {
			if err := a.boot(rootDevice); err != nil {
				slog.Error("boot failed", "error", err)
				a.update(func(s *guest.Status) { s.Problem = summary(err) })
			}
		}()
	}
	return a.listen(connect)
}

// Serve answers as a service of a system that boots by itself.
func Serve() error {
	a, connect, err := open(guest.Running)
	if err != nil {
		return err
	}
	// The system has its own DHCP client, so this one waits until the guest is a copy.
	go (&leaseClient{agent: a, online: make(chan struct{})}).run(true)
	return a.listen(connect)
}

func open(state guest.CommandState) (*agent, connector, error) {
	connect, err := findTransport()
	if err != nil {
		return nil, nil, err
	}
	random, err := unix.Open("/dev/urandom", unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, nil, fmt.Errorf("open /dev/urandom: %w", err)
	}
	return &agent{
		random:   random,
		status:   guest.Status{Version: guest.Version, BootID: rand.Text(), Command: state},
		changed:  make(chan struct{}, 1),
		setups:   make(chan guest.Setup, 1),
		children: reap(),
	}, connect, nil
}

func (a *agent) boot(rootDevice string) error {
	if err := awaitDevice(rootDevice, func() bool { _, err := os.Stat(rootDevice); return err == nil }); err != nil {
		return err
	}
	// The inode tables are holes, which already read as zeros.
	if err := SwitchRoot(rootDevice, "ext4", 0, "noinit_itable"); err != nil {
		return err
	}
	if err := errors.Join(a.command.files.open(), a.command.standIn()); err != nil {
		return err
	}
	client, err := newLeaseClient(a)
	if err != nil {
		return err
	}
	go client.run(false)
	// A container's command expects its network from the first instruction.
	a.command.supervise(client.online)
	return nil
}

func (a *agent) listen(connect connector) error {
	go a.sendStatuses()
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

func (a *agent) serve(stream *os.File) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	calls := guest.NewMux(ctx, stream, a.answer)
	calls.OnClock = func(now time.Time) {
		// The Setup that follows reports a failure, and makes up for a lost answer.
		if setClock(now) == nil {
			_ = guest.SendClock(stream, now)
		}
	}
	for lines, ended := bufio.NewReaderSize(stream, guest.MaxPayload), 0; a.stream.Load() == stream; {
		request, err := guest.Receive[guest.Request](lines, guest.MaxRequest, calls, nil)
		// Either means that whoever made the calls so far is gone.
		calls.Reset()
		if err != nil {
			// A serial port reads as ended for as long as no node is connected.
			time.Sleep(reread.Delay(ended))
			ended++
			continue
		}
		unset := ""
		if ended = 0; request.Setup != nil {
			unset = a.apply(*request.Setup)
		}
		a.mu.Lock()
		a.status.Seq, a.status.Unset = request.Seq, unset
		a.mu.Unlock()
		a.send() // A wake waits for this, so it is not left to another goroutine.
	}
}

func (a *agent) apply(setup guest.Setup) (unset string) {
	// The generator comes first, since a copy's DHCP client draws on it.
	if err := errors.Join(setClock(setup.Time), reseed(a.random, setup.Entropy)); err != nil {
		unset = summary(err)
	}
	a.mu.Lock()
	a.pod = cmp.Or(setup.Pod, setup.Identity.Pod, a.pod)
	a.mu.Unlock()
	select {
	case <-a.setups:
	default:
	}
	a.setups <- setup
	return unset
}

func reseed(random int, entropy []byte) error {
	_, err := unix.Write(random, entropy)
	if err == nil {
		err = unix.IoctlSetInt(random, unix.RNDRESEEDCRNG, 0)
	}
	return os.NewSyscallError("reseed the random generator", err)
}

// runsFor reports whether the guest runs for the pod with the given UID. Any will do until the node has named one.
func (a *agent) runsFor(pod string) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.pod == "" || a.pod == pod
}

func (a *agent) update(change func(*guest.Status)) {
	a.mu.Lock()
	change(&a.status)
	a.mu.Unlock()
	signal(a.changed)
}

func signal(slot chan<- struct{}) {
	select {
	case slot <- struct{}{}:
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
	if a.command != nil {
		status.Logged = a.command.journal.length()
	}
	if stream := a.stream.Load(); stream != nil {
		_ = guest.Send(stream, status) // A node that missed this one asks again.
	}
}

// summary shortens an error so that its status fits in one line.
func summary(err error) string { return fmt.Sprintf("%.512s", err) }
