package monitor

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/torpor/torpor/internal/guest"
)

// A guest keeps the agent that it booted with. This file does for an older agent what a newer one does itself.

var errEnvironmentUnknown = errors.New("the node does not have the pod's environment yet; try again")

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

// noteSecrets remembers where the config that a guest now has puts Secrets and tokens.
func (s *supplier) noteSecrets(config guest.PodConfig) {
	if !s.managesSecrets(config) {
		return
	}
	var paths []string
	for _, m := range config.Mounts {
		if m.Secret {
			paths = append(paths, m.Path)
		}
	}
	s.update(func(status *Status) { status.secretMounts = paths })
}

// withdrawSecrets empties the Secrets and tokens of an earlier pod that the given config will not replace.
// The agent cannot empty one that is mounted with a subPath.
func (s *supplier) withdrawSecrets(ctx context.Context, next guest.PodConfig) error {
	// A config without a workload changes the files, but not what the command's next start mounts.
	emptied := guest.PodConfig{Stamp: guest.Stamp{Digest: "withdrawn"}, Hosts: next.Hosts, Resolver: next.Resolver}
	for _, path := range s.Status().secretMounts {
		if !slices.ContainsFunc(next.Mounts, func(m guest.Mount) bool { return m.Path == path && m.Medium == guest.OfFiles }) {
			emptied.Mounts = append(emptied.Mounts, guest.Mount{Path: path, Medium: guest.OfFiles})
		}
	}
	if len(emptied.Mounts) == 0 || !s.managesSecrets(next) {
		return nil
	}
	return s.link.Tell(ctx, guest.Call{Supply: &emptied})
}

// managesSecrets is false for a config without a workload, which may lack a mount only for now.
func (s *supplier) managesSecrets(config guest.PodConfig) bool {
	return s.version < guest.ContainersVersion && config.Workload != nil
}
