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
		switch err := s.send(ctx, complete); {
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
	if s.digest == complete.Stamp.Digest {
		s.noteSecrets(complete)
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

func (s *supplier) send(ctx context.Context, config guest.PodConfig) error {
	if err := s.withdrawSecrets(ctx, config); err != nil {
		return err
	}
	return s.link.Tell(ctx, guest.Call{Supply: &config})
}
