package agent

import (
	"cmp"
	"errors"
	"log/slog"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/guest/container"
)

// pod runs the containers of a pod config, and starts and stops them in the order that a kubelet keeps. It needs no node for that.
type pod struct {
	agent *agent
	files *files
	// supplying is held while a pod config is applied.
	supplying sync.Mutex
	// pause is process 1 of the PID namespace that containers share, if they do. pausing guards it.
	pause   *program
	pausing sync.Mutex

	// mu guards the rest, and the state of every supervisor. Nothing that waits for a container holds it.
	mu sync.Mutex
	// changed is broadcast after each change.
	changed sync.Cond
	// config is the latest pod config, and supplied is what the node is told of it.
	config   guest.PodConfig
	supplied guest.Stamp
	// containers are in the order in which they start. Those that the pod no longer has come last, until they have ended.
	containers []*supervisor
	online     bool
	// ending is true once no container may start again.
	ending  bool
	evicted string
	restart podRestart
}

func newPod(a *agent) *pod {
	p := &pod{agent: a, files: newFiles()}
	p.changed.L = &p.mu
	p.files.onExceeded = func(message string) {
		p.change(func() {
			p.evicted = cmp.Or(p.evicted, message)
			p.end(leastGrace)
		})
	}
	p.change(func() { p.containers = []*supervisor{p.newSupervisor(guest.Container{Name: guest.Main})} })
	return p
}

// change calls apply with the lock held, and then tells the supervisors and the node.
func (p *pod) change(apply func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	apply()
	p.changed.Broadcast()
	signal(p.agent.changed)
}

// describe adds the pod's part to a status.
func (p *pod) describe(status *guest.Status) {
	p.mu.Lock()
	defer p.mu.Unlock()
	status.Supplied, status.Evicted = p.supplied, p.evicted
	for _, c := range p.containers {
		one := c.status
		one.Logged = c.journal.length()
		if c.name == guest.Main {
			one.Problem = cmp.Or(status.Problem, one.Problem)
			status.ContainerStatus = one
		} else if !c.dropped {
			status.Others = append(status.Others, one)
		}
	}
}

// find returns nil if the pod has no such container.
func (p *pod) find(name string) *supervisor {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c := p.named(name); c != nil && !c.dropped {
		return c
	}
	return nil
}

// named also finds a container that has been dropped. The caller must hold mu.
func (p *pod) named(name string) *supervisor {
	if n := slices.IndexFunc(p.containers, func(c *supervisor) bool { return c.name == name }); n >= 0 {
		return p.containers[n]
	}
	return nil
}

// currentRun returns nil if the container has not started.
func (p *pod) currentRun(name string) *run {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c := p.named(name); c != nil {
		return c.current
	}
	return nil
}

func (p *pod) supply(config guest.PodConfig) error {
	<-p.files.opened
	p.supplying.Lock()
	defer p.supplying.Unlock()
	err := p.files.refresh(config)
	for _, wanted := range config.InOrder() {
		if r := p.currentRun(wanted.Name); r != nil && r.running() {
			err = errors.Join(err, p.files.mountFor(config.Stamp.Pod, r, wanted))
		}
	}
	p.change(func() {
		p.config = config
		p.reconcile()
		if err != nil {
			return
		}
		// An incomplete pod config keeps the pod of any earlier one, and its expiry unless it brings its own.
		if !config.Complete() {
			config.Stamp.Pod = cmp.Or(p.supplied.Pod, config.Stamp.Pod)
			config.Stamp.Expires = cmp.Or(config.Stamp.Expires, p.supplied.Expires)
		}
		p.supplied = config.Stamp
	})
	return err
}

// reconcile makes the containers those of the config, which may be that of another pod than before. The caller must hold mu.
func (p *pod) reconcile() {
	var kept, dropped []*supervisor
	for _, wanted := range p.config.InOrder() {
		c := p.named(wanted.Name)
		switch {
		case c != nil && !c.dropped && c.role == wanted.Role:
		case p.ending, c != nil && !closed(c.done):
			// A container that makes way for another of its name is replaced once it has ended.
			continue
		default:
			c = p.newSupervisor(wanted)
		}
		c.configure(wanted, p.config.Stamp.Pod, slices.Contains(p.config.Done, wanted.Name))
		kept = append(kept, c)
	}
	for _, c := range p.containers {
		if !slices.Contains(kept, c) && !closed(c.done) {
			c.dropped = true
			c.end(p.config.Grace, nil)
			dropped = append(dropped, c)
		}
	}
	p.containers = slices.Concat(kept, dropped)
}

// hasTurn reports whether all containers that must start before c have. The caller must hold mu.
func (p *pod) hasTurn(c *supervisor) bool {
	if c.role == guest.Ephemeral {
		return true
	}
	for _, earlier := range p.containers[:slices.Index(p.containers, c)] {
		// An ordinary container holds up the next only with its postStart hook, and not if it lacks its image or config.
		if !earlier.released && (earlier.role.Initializes() || earlier.startable()) {
			return false
		}
	}
	return true
}

// finish notes that a container will not run again, and ends the pod if that depended on it.
func (p *pod) finish(c *supervisor) {
	// The node may end the VM as soon as it learns that the last container has exited.
	if c.role != guest.Init || c.failed() {
		unix.Sync()
	}
	if c.role == guest.Ephemeral {
		c.receiving.Lock()
		defer c.receiving.Unlock()
		if err := os.RemoveAll(containerDir(c.name)); err != nil {
			slog.Error("cannot remove a container's root", "container", c.name, "error", err)
		}
	}
	p.change(func() {
		close(c.done)
		c.status.Command, c.status.Needs = guest.Exited, guest.ImageUse{}
		if c.role == guest.Ephemeral {
			clear(c.images)
		} else if p.restart.underway && !p.ending && !c.dropped {
			c.status.Command = c.waiting()
			return
		}
		c.released = c.role != guest.Init || c.status.ExitCode == 0
		if c.dropped {
			p.containers = slices.DeleteFunc(p.containers, func(other *supervisor) bool { return other == c })
			p.reconcile()
		}
		works := func(other *supervisor) bool { return other.role == guest.Ordinary && !closed(other.done) }
		if !p.ending && !p.restart.underway && (!c.released && !c.dropped || !slices.ContainsFunc(p.containers, works)) {
			p.end(p.config.Grace)
		}
	})
}

// end stops every container for good. Sidecars go last, in reverse order. The caller must hold mu.
func (p *pod) end(grace time.Duration) {
	p.ending = true
	var earlier []<-chan struct{}
	for _, c := range p.containers {
		// A container may have ended for a restart of the pod, which now does not come.
		if closed(c.done) {
			c.status.Command = guest.Exited
		}
		if c.role != guest.Sidecar {
			c.end(grace, nil)
			earlier = append(earlier, c.done)
		}
	}
	for _, c := range slices.Backward(p.containers) {
		if c.role == guest.Sidecar {
			c.end(grace, slices.Clone(earlier))
			earlier = append(earlier, c.done)
		}
	}
}

// sharedPIDs returns a process whose PID namespace a container is to join, or zero if it gets its own.
func (p *pod) sharedPIDs(c guest.Container) (pid int, err error) {
	p.mu.Lock()
	share := p.config.ShareProcesses
	p.mu.Unlock()
	if share {
		return p.ensurePause()
	}
	if c.Target == nil {
		return 0, nil
	}
	if target := p.find(*c.Target); target != nil {
		if current, _, _ := target.running(); current != nil {
			return current.pid, nil
		}
	}
	return 0, errTargetNotRunning
}

// ensurePause starts the pause process, also if an earlier one has been killed, and returns its id.
func (p *pod) ensurePause() (pid int, err error) {
	p.pausing.Lock()
	defer p.pausing.Unlock()
	if p.pause == nil || !p.pause.running() {
		pause := &program{exited: make(chan struct{})}
		if err := container.StartPause(p.agent.children.forkFor(pause)); err != nil {
			return 0, err
		}
		p.pause = pause
	}
	return p.pause.pid, nil
}

func (p *pod) usage() map[string]guest.Usage {
	cgroups := map[string]container.Cgroup{}
	p.mu.Lock()
	for _, c := range p.containers {
		if c.current != nil && c.current.running() {
			cgroups[c.name] = c.current.cgroup
		}
	}
	p.mu.Unlock()
	usage := map[string]guest.Usage{}
	for name, cgroup := range cgroups {
		usage[name] = cgroup.Usage()
	}
	return usage
}
