// Package agent is the program inside a guest that answers the node.
//
// When it runs as the guest's init, it also mounts the root disk, gets an address and runs the pod's
// containers. It retries the network without limit, and reports problems to the node instead of exiting.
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

	"github.com/torpor/torpor/internal/guest"
)

type agent struct {
	// sending is held while a status is sent, so that statuses arrive in order.
	sending sync.Mutex
	// random is /dev/urandom. It is opened once, and used at every wake.
	random int
	sleep  sleepRequests

	mu sync.Mutex
	// status is all of the status that is not about containers.
	status guest.Status
	// podUID names the pod that the guest runs for, as of the last Setup.
	podUID  string
	changed chan struct{}
	stream  atomic.Pointer[os.File]

	// setups holds the latest Setup until the DHCP client reads it.
	setups   chan guest.Setup
	children *children
	// pod is nil in a full-OS guest, which has its own init.
	pod *pod
}

// Init runs the agent as the guest's init, with rootDevice as its root. It returns only if it cannot
// reach the node. If rootDevice is empty, the agent only answers the protocol.
func Init(rootDevice string) error {
	if err := PrepareKernel(); err != nil {
		return err
	}
	// The agent stays in the initramfs. A container can leave that behind only if it is not the kernel's first mount.
	if err := SwitchRoot("/", "", unix.MS_BIND, ""); err != nil {
		return err
	}
	a, connect, err := open(guest.Starting)
	if err != nil {
		return err
	}
	if rootDevice != "" {
		a.pod = newPod(a)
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
	calmSysmon()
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
	sleep, err := openSleepRequests(sleepDir)
	if err != nil {
		return nil, nil, err
	}
	return &agent{
		random:   random,
		sleep:    sleep,
		status:   guest.Status{Version: guest.Version, BootID: rand.Text(), ContainerStatus: guest.ContainerStatus{Command: state}},
		changed:  make(chan struct{}, 1),
		setups:   make(chan guest.Setup, 1),
		children: reap(),
	}, connect, nil
}

func (a *agent) boot(rootDevice string) error {
	if err := errors.Join(prepareGuest(rootDevice), a.pod.files.open()); err != nil {
		return err
	}
	client, err := newLeaseClient(a)
	if err != nil {
		return err
	}
	go client.run(false)
	// Containers wait for an address, because they expect a working network when they start.
	<-client.online
	a.pod.change(func() { a.pod.online = true })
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
	for a.stream.Load() == stream {
		request, err := guest.Receive[guest.Request](reader, guest.MaxRequest, calls, nil)
		// Both a new request and a read error mean that the node which opened the current calls is
		// gone.
		calls.Reset()
		if err != nil {
			if !awaitNode(stream, time.Second) {
				return
			}
			continue
		}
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
	a.podUID = cmp.Or(setup.Pod, setup.Identity.Pod, a.podUID)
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
func (a *agent) runsFor(uid string) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.podUID == "" || a.podUID == uid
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
	if a.pod != nil {
		a.pod.describe(&status)
	}
	if stream := a.stream.Load(); stream != nil {
		// A node that misses a status asks for it again.
		_ = guest.Send(stream, status)
	}
}

// summary shortens an error so that its status fits in one line.
func summary(err error) string { return fmt.Sprintf("%.512s", err) }
