package agent

import (
	"cmp"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/guest"
)

const (
	// cannotStart is the exit code that container runtimes report for this.
	cannotStart = 128
	// healthyRun is how long a command must run for its restart back-off to be reset, as on a kubelet.
	healthyRun = 10 * time.Minute
)

// restartDelay is the back-off between restarts. The first restart is immediate.
var restartDelay = backoff.Policy{First: 10 * time.Second, Max: 5 * time.Minute}

var (
	errNotRunning       = errors.New("the command is not running")
	errNotSupplied      = errors.New("the guest does not have its pod's environment yet")
	errTargetNotRunning = errors.New("its target container is not running")
)

// supervisor runs one container under its restart policy.
type supervisor struct {
	pod     *pod
	name    string
	role    guest.Role
	journal *journal
	// firstRun is the number of the supervisor's first run.
	firstRun uint32
	// receiving is held while the container's images are written or removed.
	receiving *sync.Mutex
	// final is closed once the container may not start again, and done once it has ended for good.
	final, done chan struct{}
	// replaced signals that the container has another image, which ends its back-off.
	replaced chan struct{}

	// The pod's lock guards the rest.

	status guest.ContainerStatus
	// config is the last that was complete, and configPod is the UID of the pod that it belongs to.
	config    guest.Container
	configPod string
	// images are those that the container has on the disk. The map is nil until the first config has come.
	images  map[guest.ImageUse]storedImage
	current *run
	// hooked is true once the postStart hook of the current run has succeeded.
	hooked bool
	// released is true once the containers that come after this one need not wait for it.
	released bool
	// dropped is true if the guest now runs for a pod that lacks this container.
	dropped bool
	// stopCurrent is set together with final. It stops the current run.
	stopCurrent func()
}

// newSupervisor starts a supervisor, which waits for the container's turn. The caller must hold the pod's lock.
func (p *pod) newSupervisor(wanted guest.Container) *supervisor {
	c := p.idleSupervisor(wanted.Name, wanted.Role)
	go c.supervise()
	return c
}

func (p *pod) idleSupervisor(name string, role guest.Role) *supervisor {
	return &supervisor{
		pod: p, name: name, role: role, receiving: new(sync.Mutex), final: make(chan struct{}), done: make(chan struct{}), replaced: make(chan struct{}, 1),
		journal: &journal{moved: make(chan struct{}), onUnread: func() { signal(p.agent.changed) }},
		status:  guest.ContainerStatus{Name: name, Command: guest.Starting},
	}
}

// configure takes a config for the next start. Done is true if the container ended for good before this boot.
// The caller must hold the pod's lock.
func (c *supervisor) configure(wanted guest.Container, pod string, done bool) {
	if c.images == nil {
		c.images = loadImages(c.name)
	}
	if wanted.Workload == nil {
		return
	}
	c.config, c.configPod = wanted, pod
	if done && c.status.Started.IsZero() && wanted.Workload.Restart != guest.Always {
		c.end(0, nil)
	}
	c.followConfig()
}

// ownWorkload returns the settings of the pod that the guest now runs for, in a root of the given image.
// The caller must hold the pod's lock.
func (c *supervisor) ownWorkload(root guest.ImageUse) (guest.Workload, error) {
	if c.config.Workload == nil || !c.pod.agent.runsFor(c.configPod) {
		return guest.Workload{}, errNotSupplied
	}
	return c.config.Workload.WithImage(c.images[root].Image), nil
}

// startable reports whether the container has all that it needs but its turn. The caller must hold the pod's lock.
func (c *supervisor) startable() bool {
	w, err := c.ownWorkload(c.config.Root())
	return err == nil && c.hasImages() && w.CheckNonRoot() == nil
}

// sessionWorkload returns the settings for an exec or a hook. After a fork, a clone or a replacement, the running
// command was started for another pod, and that pod's environment must not be used. The caller must hold the pod's lock.
func (c *supervisor) sessionWorkload() (guest.Workload, error) {
	if c.pod.agent.runsFor(c.current.pod) {
		return c.current.workload, nil
	}
	return c.ownWorkload(guest.ImageUse{Reference: c.status.Root.Reference})
}

// running returns the current run if its command is running, and the settings for a program beside that.
func (c *supervisor) running() (*run, guest.Workload, error) {
	c.pod.mu.Lock()
	defer c.pod.mu.Unlock()
	if c.current == nil || !c.current.running() {
		return nil, guest.Workload{}, errNotRunning
	}
	as, err := c.sessionWorkload()
	return c.current, as, err
}

func (c *supervisor) failed() bool {
	c.pod.mu.Lock()
	defer c.pod.mu.Unlock()
	return c.status.ExitCode != 0
}

// stopRun ends one run, after which the restart policy applies.
func (c *supervisor) stopRun(stop guest.Stop) {
	c.pod.mu.Lock()
	defer c.pod.mu.Unlock()
	if c.current != nil && c.current.number == stop.Run {
		c.terminate(stop.Grace, nil)
	}
}

// end stops the container for good. Its stop signal waits for the channels in after. The caller must hold the pod's lock.
func (c *supervisor) end(grace time.Duration, after []<-chan struct{}) {
	c.endWith(func() { c.terminate(grace, after) })
}

// endWith is end with another way to stop the current run.
func (c *supervisor) endWith(stop func()) {
	if !closed(c.final) {
		close(c.final)
	}
	c.stopCurrent = stop
	if c.current != nil {
		c.stopCurrent()
	}
}

func (c *supervisor) terminate(grace time.Duration, after []<-chan struct{}) {
	// If the current pod's config has not arrived, no preStop hook is run.
	own, _ := c.sessionWorkload()
	c.current.terminate(own, grace, after)
}

func (c *supervisor) markProbed(number uint32) {
	c.pod.change(func() {
		if c.current != nil && c.current.number == number {
			c.status.Probed = true
			c.releaseIfStarted()
		}
	})
}

// releaseIfStarted lets later containers start, if they only wait for this one to have started. The caller must hold the pod's lock.
func (c *supervisor) releaseIfStarted() {
	if c.role == guest.Sidecar && c.hooked && (c.status.Probed || !c.current.workload.StartupProbe) || c.role == guest.Ordinary && c.hooked {
		c.released = true
	}
}

// supervise starts the container when it is its turn, and restarts it until no further run is due.
func (c *supervisor) supervise() {
	defer c.pod.finish(c)
	for number, failures := c.firstRun, 0; ; number, failures = number+1, failures+1 {
		began := time.Now()
		if again := c.runOnce(number); !again {
			return
		}
		if time.Since(began) > healthyRun {
			failures = 0
		}
		if failures > 0 {
			select {
			case <-time.After(restartDelay.Delay(failures - 1)):
			case <-c.final:
			case <-c.replaced:
			}
		}
	}
}

// awaitStart returns the config for a run, or false if there is to be none. Only the first run waits for its turn.
func (c *supervisor) awaitStart(number uint32) (config guest.Container, pod string, ok bool) {
	p := c.pod
	p.mu.Lock()
	defer p.mu.Unlock()
	for hasVolumes := false; !closed(c.final); {
		w, err := c.ownWorkload(c.config.Root())
		if err != nil || !c.hasImages() || !p.online || number == c.firstRun && !p.hasTurn(c) {
			p.changed.Wait()
			continue
		}
		signal(p.agent.changed)
		if err := w.CheckNonRoot(); err != nil {
			c.status.Problem = summary(err)
			p.changed.Wait()
			continue
		}
		if !hasVolumes {
			hasVolumes = c.tryVolumes()
			continue
		}
		c.status.Command, c.status.Problem, c.status.Probed = guest.Starting, "", false
		c.status.Restarts, c.status.Started = number, time.Now()
		c.current, c.hooked = nil, false
		c.noteUse()
		select {
		case <-c.replaced:
		default:
		}
		config = c.config
		config.Workload = &w
		return config, c.configPod, true
	}
	return config, "", false
}

// tryVolumes reports whether the container can have its volumes, and otherwise says why and waits a while. As on a
// kubelet, that does not count as a run. The caller must hold the pod's lock, which is released meanwhile.
func (c *supervisor) tryVolumes() bool {
	const retryAfter = 5 * time.Second
	config := c.config
	c.pod.mu.Unlock()
	defer c.pod.mu.Lock()
	err := c.pod.files.checkVolumes(config)
	if err != nil {
		c.pod.change(func() { c.status.Problem = summary(err) })
		select {
		case <-time.After(retryAfter):
		case <-c.final:
		}
	}
	return err == nil
}

func (c *supervisor) runOnce(number uint32) (again bool) {
	config, pod, ok := c.awaitStart(number)
	if !ok {
		return false
	}
	r := &run{children: c.pod.agent.children, journal: c.journal, number: number, pod: pod}
	code, exit := uint8(cannotStart), guest.Exit{StartError: true}
	err := c.start(r, config)
	if err == nil {
		exit.StartError = false
		exit.OutOfMemory, err = r.await(
			func() { c.pod.change(func() { c.hooked = true; c.releaseIfStarted() }) },
			func() { c.pod.change(func() { c.status.Command = guest.Running }) })
		code, exit.Message = r.code, r.terminationMessage(messageFile(c.name), c.messageLimit())
	}
	problem := ""
	if err != nil {
		slog.Error("cannot start a container", "container", c.name, "error", err)
		problem = summary(err)
	}
	// A command that was stopped for failing a probe counts as failed, whatever its exit code.
	w := config.Workload
	again = w.Restarts(code) || r.stopping.Load() && w.Restart != guest.Never
	c.pod.change(func() {
		replaced := r.outdated.Load()
		if rule, _ := w.RuleFor(code); rule.All && !replaced && !closed(c.final) {
			c.pod.restartAll()
		}
		again = (again || replaced) && !closed(c.final)
		exit.Started, exit.Ended, exit.Message = c.status.Started, time.Now(), cmp.Or(exit.Message, problem)
		c.status.ExitCode, c.status.Last, c.status.Problem = code, exit, problem
		c.released = c.released || c.role == guest.Ordinary
		if again {
			c.status.Command = guest.BackingOff
		}
	})
	return again
}

func (c *supervisor) start(r *run, config guest.Container) error {
	if err := c.removeEarlierImages(config); err != nil {
		slog.Error("cannot remove a container's earlier images", "container", c.name, "error", err)
	}
	spec, err := c.pod.files.prepare(config)
	if err != nil {
		return err
	}
	spec.SharePIDs, err = c.pod.sharedPIDs(config)
	if err != nil {
		return err
	}
	if err := r.start(spec, config.Mounts); err != nil {
		return err
	}
	c.pod.change(func() {
		c.current = r
		if c.stopCurrent != nil {
			c.stopCurrent()
		} else {
			c.followConfig()
		}
	})
	return nil
}

// messageLimit returns the container's share of the room for termination messages.
func (c *supervisor) messageLimit() int {
	c.pod.mu.Lock()
	defer c.pod.mu.Unlock()
	return min(guest.MaxMessage, guest.MaxMessages/len(c.pod.containers))
}
