package monitor

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
)

var errEnvironmentUnknown = errors.New("the node does not have the pod's environment yet; try again")

// supplyPodConfig keeps a container guest's commands, environments and volumes up to date.
func (m *Monitor) supplyPodConfig(in spec.Intent, now Status) {
	wanted := now.AgentAnswered() && !m.fullOS && m.config.Address.IsValid()
	mainRoot := m.config.Record.Machine.MainRootFor(in.Spec)
	task, digest := taskName{kind: podConfigTask}, now.Agent.Supplied.Digest
	if m.tasks[task].key != "" {
		digest = "" // The task that makes way may have sent a config of which the status does not tell yet.
	}
	supplier := &supplier{Monitor: m, pod: in.Pod, mainRoot: mainRoot, digest: digest, version: now.Agent.Version, booted: now.Agent.Supplied.Digest == ""}
	m.ensure(task, keyIf(wanted, now.Agent.BootID, mainRoot), supplier.follow)
}

// supplier sends each new config to a guest.
type supplier struct {
	*Monitor
	pod spec.Pod
	// digest is that of the config which the guest is known to have.
	mainRoot, digest string
	// version is that of the guest's agent, and booted is true if that had no config when the supplier began.
	version  int
	booted   bool
	failures int
}

func (s *supplier) follow(ctx context.Context) {
	for ctx.Err() == nil {
		var changed <-chan struct{}
		var retry <-chan time.Time
		wait.Apart(func() { changed, retry = s.supply(ctx) })
		select {
		case <-changed:
		case <-retry:
		case <-ctx.Done():
		}
	}
}

// supply returns what says when to do so again.
func (s *supplier) supply(ctx context.Context) (changed <-chan struct{}, retry <-chan time.Time) {
	config, problem := s.config.PodConfig.Supply(ctx, s.pod, s.config.Address)
	if s.version < guest.ContainersVersion {
		config.Others = nil
	}
	config.FirstImage = s.config.Record.Machine.ImageRoot
	complete := config.WithMainRoot(s.mainRoot, s.config.Record.Machine.Config)
	if complete.Workload != nil {
		s.workload.Store(complete.Workload)
	}
	if complete.Stamp.Pod != "" && complete.Stamp.Digest != s.digest {
		// Only a guest that has just booted does not know this itself.
		if s.booted {
			complete.Done = s.config.Record.DoneContainers()
		}
		switch err := s.link.Tell(ctx, guest.Call{Supply: &complete}); {
		case errors.Is(err, guest.ErrClosed), errors.Is(err, guest.ErrNoAgent):
			// The guest is either ending, or will answer again.
			return nil, time.After(lifecycle.RetryDelay.First)
		case err != nil:
			problem = errors.Join(problem, fmt.Errorf("give the guest its files: %w", err))
		default:
			s.digest = complete.Stamp.Digest
		}
	}
	if ctx.Err() != nil {
		return nil, nil
	}
	s.update(func(status *Status) {
		for _, c := range config.InOrder() {
			status.note(c.Name, func(f *findings) { f.config = config.Problems[c.Name] })
		}
	})
	if problem == nil {
		s.failures = 0
		s.update(func(status *Status) { status.configProblem = "" })
		return config.Changed, nil
	}
	if s.failures == 0 {
		s.config.Events.Warning(s.pod, string(lifecycle.MissingConfig), "%v", problem)
	}
	s.update(func(status *Status) { status.configProblem = problem.Error() })
	s.failures++
	return config.Changed, time.After(lifecycle.RetryDelay.Delay(s.failures - 1))
}

// withOwnEnvironment returns a call whose program gets the environment of the VM's present pod.
//
// The command of a fork, a clone or a replacement pod was started for another pod, and has that pod's
// environment. An agent of guest.OwnEnvironmentVersion keeps that from other programs. For an older one, the node does.
func (m *Monitor) withOwnEnvironment(ctx context.Context, call guest.Exec) (guest.Exec, error) {
	now, r, own := m.Status(), m.config.Record, m.workload.Load()
	// Earlier releases did not record with which run a fork or clone began.
	copied := r.Machine.Memory.FirstMAC != "" && now.Agent.Started.Before(r.Launched)
	inherited := copied || now.configuredForAnother(r.Pod) || now.inheritedRun == now.run(guest.Main)
	switch {
	case m.fullOS:
		return call, nil
	case !now.AgentAnswered():
		return call, guest.ErrNoAgent
	case now.Agent.Version >= guest.OwnEnvironmentVersion, !inherited:
		return call, nil
	case own == nil:
		return call, errEnvironmentUnknown
	default:
		return m.link.WithEnvironment(ctx, call, *own)
	}
}

// checkKnown fails for a container that the agent does not have. An older agent would take a call about that for one about its only container.
func (m *Monitor) checkKnown(container string) error {
	now := m.Status()
	switch problem := now.problem(container); {
	case container == guest.Main, !m.fullOS && now.Agent.Container(container).Command != "":
		return nil
	case problem.Message != "":
		return errors.New(problem.Message)
	default:
		return fmt.Errorf("the guest does not have the container %s yet; try again", container)
	}
}
