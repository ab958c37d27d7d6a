package agent

import (
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/guest"
)

// podRestart is the state of the rule RestartAllContainers.
type podRestart struct {
	// underway is true from the exit that matched the rule until the pod begins again.
	underway bool
	// failures counts the restarts since the pod last ran for healthyRun, and began is when it last began again.
	failures int
	began    time.Time
}

// restartAll kills every container but the ephemeral ones, without hooks or grace, and then has the pod begin again
// with its first init container. Volumes and roots stay. The caller must hold mu.
func (p *pod) restartAll() {
	if p.ending || p.restart.underway {
		return
	}
	p.restart.underway = true
	var ended []<-chan struct{}
	for _, c := range p.containers {
		if c.role != guest.Ephemeral {
			c.endWith(func() { c.current.signal(unix.SIGKILL) })
			ended = append(ended, c.done)
			if c.status.Command == guest.Exited {
				c.status.Command = c.waiting()
			}
		}
	}
	if time.Since(p.restart.began) > healthyRun {
		p.restart.failures = 0
	}
	failures := p.restart.failures
	go func() {
		for _, done := range ended {
			<-done
		}
		if failures > 0 {
			time.Sleep(restartDelay.Delay(failures - 1))
		}
		p.change(p.beginAgain)
	}()
}

// beginAgain gives each container that has ended for the restart a new supervisor. The caller must hold mu.
func (p *pod) beginAgain() {
	if p.ending {
		return
	}
	p.restart = podRestart{failures: p.restart.failures + 1, began: time.Now()}
	p.containers = slices.Clone(p.containers)
	for n, earlier := range p.containers {
		if earlier.role != guest.Ephemeral && closed(earlier.done) {
			p.containers[n] = earlier.continued()
		}
	}
	p.reconcile()
}

// continued starts a supervisor that goes on with the container's log, status, config and images. The caller must hold the pod's lock.
func (c *supervisor) continued() *supervisor {
	next := c.pod.idleSupervisor(c.name, c.role)
	next.journal, next.status, next.images = c.journal, c.status, c.images
	next.receiving, next.config, next.configPod = c.receiving, c.config, c.configPod
	if next.config.Workload != nil {
		next.followConfig()
	}
	if !c.status.Started.IsZero() {
		next.firstRun = c.status.Restarts + 1
	}
	go next.supervise()
	return next
}

// waiting returns the state of a container whose pod is about to begin again. The caller must hold the pod's lock.
func (c *supervisor) waiting() guest.CommandState {
	if c.status.Started.IsZero() {
		return guest.Starting
	}
	return guest.BackingOff
}
