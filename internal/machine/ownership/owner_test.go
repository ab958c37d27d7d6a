package ownership_test

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"testing"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/events"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/ownership/clustertest"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/testenv"
)

// node is one node's Owner of the VM name desk, without a registry.
type node struct {
	*ownership.Owner
	t  *testing.T
	in spec.Intent
}

func newNode(t *testing.T, cluster *clustertest.Cluster, name string) *node {
	log := slog.New(slog.DiscardHandler)
	return &node{
		t:  t,
		in: spec.Intent{Pod: cluster.AddPod("team", "on-"+name), Want: lifecycle.Run, Spec: spec.VM{Name: "desk", Created: time.Now()}},
		Owner: &ownership.Owner{
			Name: spec.Name{Namespace: "team", VM: "desk"}, Node: name, Cluster: cluster, Log: log,
			Store:          &state.Store{Root: state.Root(t.TempDir()), Log: log},
			Remote:         func(spec.Intent) *snapshot.Remote { return nil },
			HypervisorGone: func() bool { return true },
			Events:         events.NewRecorder("desk", log, func(spec.Pod, events.Event) {}),
		},
	}
}

func (*node) Recover(ownership.Entry) error  { return nil }
func (*node) DescribeMissing(string) string  { return "is missing" }
func (*node) OtherNamespaceUses(string) bool { return false }

func (*node) Newest(_ context.Context, _ spec.Intent, _ ownership.Entry, tagged ownership.Tag) (ownership.Tag, error) {
	return tagged, nil
}

func (n *node) claim() error {
	claim, err := n.Resolve(n.t.Context(), n.in, n)
	if err != nil {
		return err
	}
	testenv.Must(n.t, os.Mkdir(string(n.Store.Root.Dir(claim.Record.ID)), 0o700))
	return claim.Commit(n.t.Context(), n.Store.Create)
}

// run leaves the node with a disk that a guest has used.
func (n *node) run() {
	testenv.Must(n.t, n.claim())
	testenv.Must(n.t, n.Take(n.t.Context(), n.in))
	r := n.Store.Record()
	r.Launched = time.Now()
	testenv.Must(n.t, n.Store.Advance(r, lifecycle.Cold))
}

func (n *node) wantVerdict(err error, want ownership.Verdict) {
	n.t.Helper()
	if got := n.Status().Verdict; !errors.Is(err, lifecycle.ErrStartOver) || got != want || n.Status().MayRun(n.Store.Record()) {
		n.t.Errorf("the verdict is %d with %v, want %d and no right to run", got, err, want)
	}
}

func TestOfTwoBlankVMsOnlyTheFirstToBootGetsTheName(t *testing.T) {
	cluster := new(clustertest.Cluster)
	one, two := newNode(t, cluster, "one"), newNode(t, cluster, "two")
	testenv.Must(t, two.claim())
	one.run()
	two.wantVerdict(two.Take(t.Context(), two.in), ownership.NameTaken)
}

func TestAPodWaitsForStateOnAnotherNodeUntilItGivesThatUp(t *testing.T) {
	cluster := new(clustertest.Cluster)
	one, two := newNode(t, cluster, "one"), newNode(t, cluster, "two")
	one.run()
	if err := two.claim(); lifecycle.ReasonOf(err) != lifecycle.NameInUse {
		t.Errorf("while the first pod exists: %v", err)
	}
	cluster.DeletePod(one.in.Pod)
	if err := two.claim(); lifecycle.ReasonOf(err) != lifecycle.StateElsewhere {
		t.Errorf("while its node has the state: %v", err)
	}
	two.in.Spec.Loss = spec.DeclareLost
	two.run()

	one.in.Want = lifecycle.Keep
	_, err := one.Sync(t.Context(), one.in)
	one.wantVerdict(err, ownership.NameLost)
}

func TestALeaseGoesOnceItsStateIsDiscardedAndEveryNodeKnows(t *testing.T) {
	cluster := new(clustertest.Cluster)
	n := newNode(t, cluster, "one")
	n.run()
	n.in.Want = lifecycle.Keep
	recorded := testenv.Value(ownership.AllRecorded(t.Context(), cluster))(t)[0]
	testenv.Must(t, recorded.Discard(t.Context(), cluster))

	_, err := n.Sync(t.Context(), n.in)
	n.wantVerdict(err, ownership.DiscardedElsewhere)
	testenv.Must(t, n.Leave(t.Context(), n.in))
	if left := cluster.Leases(); len(left) > 0 {
		t.Errorf("%+v is left", left)
	}
}
