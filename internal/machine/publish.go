package machine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/fork"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot"
)

// Publication says who may clone a template, and what it may hold.
type Publication struct {
	// Namespaces is empty if every namespace may.
	Namespaces []string
	// WithSecrets allows a VM that was given a Secret or a token.
	WithSecrets bool
}

func (p Publication) check(source state.Machine, given []string) error {
	if len(source.Disks) > 0 {
		return fmt.Errorf("the VM has the claim %s, and a copy of a VM never shares a volume with it; publish a VM without claims", source.Disks[0].Claim)
	}
	if source, _ = source.WithSecrets(given); len(source.Secrets) > 0 && !p.WithSecrets {
		return fmt.Errorf("the VM was given %s, which every clone could read; publish a VM whose pods have had no Secret and automountServiceAccountToken: false, or add --with-secrets",
			strings.Join(source.Secrets, ", "))
	}
	return nil
}

// noteSecrets records what a running guest is given, before any step that could copy it.
func (w *worker) noteSecrets(in spec.Intent) {
	r := w.record()
	if machine, changed := r.Machine.WithSecrets(in.Spec.Secrets); changed && r.Stage == lifecycle.Live && r.Pod == in.Pod {
		r.Machine = machine
		w.store.Note(r)
	}
}

// checkNewest refuses a hibernated VM whose newest state is not this node's copy.
func (n *node) checkNewest(ctx context.Context, v *view) error {
	if !v.record.Hibernated() {
		return nil
	}
	lease, err := n.Cluster.ReadLease(ctx, v.name.Namespace, v.name.VM)
	if err == nil && lease.StandingOf(v.record).Outdated() {
		return errors.New(describeOutdated(v.name))
	}
	return err
}

// Template calls use with a directory that holds the named VM as it is now, as a template.
func (m *Manager) Template(ctx context.Context, which string, p Publication, use func(dir string) error) error {
	n := m.node
	v, _, err := n.lookUp(which, true)
	if err != nil {
		return err
	}
	if err := n.checkNewest(ctx, v); err != nil {
		return err
	}
	// The snapshot of a VM that an earlier release has saved lists no secrets, so those of its pod count too.
	given := v.record.Machine.Secrets
	if pod := v.owningPod(); pod != nil {
		given = slices.Concat(given, pod.Spec.Secrets)
	}
	if err := p.check(v.record.Machine, given); err != nil {
		return err
	}
	dir, err := n.Templates.Scratch()
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	err = n.forks.FromParent(ctx, v.name, fork.Request{
		Remote: n.Remote,
		Pull: func(work func(*snapshot.Remote) error) (snapshot.Progress, error) {
			return snapshot.Progress{}, work(n.Remote)
		},
		Waiting:   errors.New,
		NotBefore: time.Now(),
		Accept:    func(source state.Machine) error { return p.check(source, given) },
		Use: func(source fork.Source) error {
			source.Machine, _ = source.Machine.WithSecrets(given)
			return source.Publish(dir, p.Namespaces)
		},
	})
	if err != nil {
		return err
	}
	return use(dir)
}
