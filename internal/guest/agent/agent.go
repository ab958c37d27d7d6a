// Package agent is the program inside a guest that answers the node.
//
// When it runs as the guest's init, it also mounts the root disk, gets an address and runs the pod's
// command. It retries the network without limit, and reports problems to the node instead of exiting.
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

// reread is the back-off for reading a serial port that has no node connected. It starts short,
// because a hibernation follows soon after the node disconnects.
var reread = backoff.Policy{First: 2 * time.Millisecond, Max: 50 * time.Millisecond}

type agent struct {
	// sending is held while a status is sent, so that statuses arrive in order.
	sending sync.Mutex
	// random is /dev/urandom. It is opened once, before the root is switched, and used at every wake.
	random int

	mu     sync.Mutex
	status guest.Status
	// pod is the UID of the pod that the guest runs for, as of the last Setup.
	pod     string
	changed chan struct{}
	stream  atomic.Pointer[os.File]

	// setups holds the latest Setup until the DHCP client reads it.
	setups   chan guest.Setup
	children *children
	// command is nil in a full-OS guest, which has its own init.
	command *supervisor
}

// Init runs the agent as the guest's init, with rootDevice as its root. It returns only if it cannot
// reach the node. If rootDevice is empty, the agent only answers the protocol.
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

// Serve runs the agent as a service of a full-OS guest.
func Serve() error {
	a, connect, err := open(guest.Running)
	if err != nil {
		return err
	}
	// A full-OS guest has its own DHCP client, so the agent's stays idle until the guest is forked or
	// cloned.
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
	// The inode tables are holes in the disk file and already read as zeros, so ext4 need not
	// initialise them.
	if err := SwitchRoot(rootDevice, "ext4", 0, "noinit_itable"); err != nil {
		return err
	}
	if err := errors.Join(a.command.files.open(), a.command.proxyInit()); err != nil {
		return err
	}
	client, err := newLeaseClient(a)
	if err != nil {
		return err
	}
	go client.run(false)
	// The command waits for an address, because a container expects a working network when it starts.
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
		// The node keeps only one stream open, so any earlier one is dead.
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
		// Errors are ignored here. The Setup that follows reports a failure to set the clock, and also
		// makes up for a lost reply.
		if setClock(now) == nil {
			_ = guest.SendClock(stream, now)
		}
	}
	reader := bufio.NewReaderSize(stream, guest.MaxPayload)
	failedReads := 0
	for a.stream.Load() == stream {
		request, err := guest.Receive[guest.Request](reader, guest.MaxRequest, calls, nil)
		// Both a new request and a read error mean that the node which opened the current calls is
		// gone.
		calls.Reset()
		if err != nil {
			// A serial port returns EOF for as long as no node is connected.
			time.Sleep(reread.Delay(failedReads))
			failedReads++
			continue
		}
		failedReads = 0
		unset := ""
		if request.Setup != nil {
			unset = a.apply(*request.Setup)
		}
		a.mu.Lock()
		a.status.Seq, a.status.Unset = request.Seq, unset
		a.mu.Unlock()
		// Send the status from this goroutine, because a wake is waiting for it.
		a.send()
	}
}

// apply sets the clock, reseeds the random number generator and passes setup on to the DHCP client. It
// returns the value for Status.Unset.
func (a *agent) apply(setup guest.Setup) (unset string) {
	// Reseed before the DHCP client sees the Setup, so that forks do not pick the same transaction
	// ids.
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

// runsFor reports whether the guest runs for the pod with the given UID. It is true for every pod
// until the node has named one.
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
		// A node that misses a status asks for it again.
		_ = guest.Send(stream, status)
	}
}

// summary shortens an error so that its status fits in one line.
func summary(err error) string { return fmt.Sprintf("%.512s", err) }
