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
	m.ensure(task, keyIf(wanted, now.Agent.BootID, mainRoot), func(ctx context.Context) {
		m.followPodConfig(ctx, in.Pod, mainRoot, digest, now.Agent)
	})
}

// followPodConfig sends each new config to the guest, whose agent has begun with the given status
// and is known to have the config with the given digest.
func (m *Monitor) followPodConfig(ctx context.Context, pod spec.Pod, mainRoot, digest string, agent guest.Status) {
	for failures := 0; ctx.Err() == nil; {
		config, problem := m.config.PodConfig.Supply(ctx, pod, m.config.Address)
		if agent.Version < guest.ContainersVersion {
			config.Others = nil
		}
		config.FirstImage = m.config.Record.Machine.ImageRoot
		complete := config.WithMainRoot(mainRoot, m.config.Record.Machine.Config)
		if complete.Workload != nil {
			m.workload.Store(complete.Workload)
		}
		if complete.Stamp.Pod != "" && complete.Stamp.Digest != digest {
			// Only a guest that has just booted does not know this itself.
			if agent.Supplied.Digest == "" {
				complete.Done = m.config.Record.DoneContainers()
			}
			switch err := m.link.Tell(ctx, guest.Call{Supply: &complete}); {
			case errors.Is(err, guest.ErrClosed), errors.Is(err, guest.ErrNoAgent):
				// The guest is either ending, or will answer again.
				wait.For(ctx, lifecycle.RetryDelay.First)
				continue
			case err != nil:
				problem = errors.Join(problem, fmt.Errorf("give the guest its files: %w", err))
			default:
				digest = complete.Stamp.Digest
			}
		}
		if ctx.Err() != nil {
			return
		}
		m.update(func(s *Status) {
			for _, c := range config.InOrder() {
				s.note(c.Name, func(f *findings) { f.config = config.Problems[c.Name] })
			}
		})
		var retry <-chan time.Time
		if problem == nil {
			failures = 0
			m.update(func(s *Status) { s.configProblem = "" })
		} else {
			if failures == 0 {
				m.config.Events.Warning(pod, string(lifecycle.MissingConfig), "%v", problem)
			}
			m.update(func(s *Status) { s.configProblem = problem.Error() })
			retry = time.After(lifecycle.RetryDelay.Delay(failures))
			failures++
		}
		select {
		case <-config.Changed:
		case <-retry:
		case <-ctx.Done():
		}
	}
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
