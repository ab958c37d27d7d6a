package machine_test

import (
	"context"
	"os"
	"sync/atomic"
	"testing"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/testenv"
)

// readOnly is a cluster in which no Lease can be written while on is true.
type readOnly struct {
	ownership.Cluster
	on *atomic.Bool
}

func (c readOnly) WriteLease(ctx context.Context, lease ownership.Lease) (ownership.Lease, error) {
	if c.on.Load() {
		return ownership.Lease{}, errBroken
	}
	return c.Cluster.WriteLease(ctx, lease)
}

func TestTheLeaseHearsOfARepairThoughTheNodeHasDroppedItsCopy(t *testing.T) {
	t.Parallel()
	var refusing atomic.Bool
	registry := testenv.NewRegistry(t)
	n := newNode(t, withRegistry(t, registry), func(c *machine.Config) { c.Cluster = readOnly{c.Cluster, &refusing} })
	memory := n.run("a")
	disk := n.work("a", mib)
	n.hibernate("a")
	testenv.Flip(t, registry.Largest(), 5000)

	refusing.Store(true)
	n.config.Budget = 0
	n.restart()
	n.Set(pod("a", lifecycle.Hibernate))
	n.awaitEvent("LocalCopyDropped")
	n.stop()
	refusing.Store(false)
	n.restart()
	n.hibernate("a")
	whole := testenv.Value(n.config.Remote.TagDigest(t.Context(), "desk"))(t)
	if named := n.cluster.Leases()[0].Entries[0].Digest; named != whole {
		t.Errorf("the Lease names %s, and the whole push is %s", named, whole)
	}
	n.resume("a", memory)
	n.wantDisk("a", disk)
}

func TestAWakeUsesARepairThatTheLeaseHasNotHeardOf(t *testing.T) {
	registry, n, _ := twoNodes(t)
	memory := n.run("a")
	disk := n.work("a", mib)
	data := n.data(n.hibernate("a"), "")
	testenv.Flip(t, registry.Largest(), 5000)

	// A node with a spare copy does this, and may be lost before it writes the Lease.
	n.stop()
	testenv.Must(t, snapshot.Forget(data))
	damaged := testenv.Value(n.config.Remote.Lookup(t.Context(), "desk", ""))(t)
	testenv.Value(n.config.Remote.Push(t.Context(), "desk", data, snapshot.Lineage{Parent: damaged.ID}))(t)
	testenv.Must(t, os.RemoveAll(data))

	n.restart()
	n.resume("a", memory)
	n.wantDisk("a", disk)
}
