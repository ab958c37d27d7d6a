package clustertest

import (
	"errors"
	"reflect"
	"strings"
	"testing"

	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/test/testenv"
)

// Administrator changes what a cluster has. Its methods end the test if they fail.
type Administrator interface {
	RenewNamespace(name string) ownership.Namespace
	GrantHandOver(to ownership.Namespace, from string)
	AddPod(namespace, name string) spec.Pod
	DeletePod(spec.Pod)
	AddController(namespace, controller, above string)
	AddSet(namespace, name string) (uid string)
	DeleteSet(namespace, name string)
	SetReason(namespace, name, reason string)
	SetOutOfService(node string, out bool)
}

// Conformance checks what machines rely on, in a namespace that it makes.
func Conformance(t *testing.T, cluster ownership.Cluster, admin Administrator) {
	const name = "conformance"
	ctx, earlier := t.Context(), admin.RenewNamespace(name)
	namespace := admin.RenewNamespace(name)

	t.Run("a namespace is its UID, and is handed state only by that", func(t *testing.T) {
		if got := testenv.Value(cluster.Namespace(ctx, name))(t); got.UID != namespace.UID || got.UID == earlier.UID || got.Created.Before(earlier.Created) || got.Created.IsZero() {
			t.Errorf("got %+v after %+v", got, earlier)
		}
		admin.GrantHandOver(earlier, "")
		if got := testenv.Value(cluster.HandOver(ctx, namespace))(t); got.Granted || !strings.Contains(got.Command, namespace.UID) {
			t.Errorf("without a grant: %+v", got)
		}
		admin.GrantHandOver(namespace, earlier.UID)
		if got := testenv.Value(cluster.HandOver(ctx, namespace))(t); !got.Granted || got.From != earlier.UID {
			t.Errorf("with a grant: %+v", got)
		}
	})
	t.Run("a Lease is written only at its version", func(t *testing.T) { compareAndSwap(t, cluster, name) })
	t.Run("a pod exists until its deletion begins", func(t *testing.T) {
		pod := admin.AddPod(name, "desk")
		exists := func(pod spec.Pod) bool { return testenv.Value(cluster.PodExists(ctx, pod))(t) }
		if !exists(pod) || exists(spec.Pod{UID: "other", Namespace: name, Name: "desk"}) || exists(spec.Pod{UID: "other", Namespace: name, Name: "none"}) {
			t.Error("a pod is not its UID")
		}
		admin.DeletePod(pod)
		if exists(pod) {
			t.Error("a deleted pod exists")
		}
	})
	t.Run("a node is out of service only while an administrator says so", func(t *testing.T) {
		for _, out := range []bool{true, false} {
			admin.SetOutOfService("lost", out)
			if testenv.Value(cluster.OutOfService(ctx, "lost"))(t) != out || testenv.Value(cluster.OutOfService(ctx, "deleted"))(t) {
				t.Errorf("wrong when it is %t", out)
			}
		}
	})
	t.Run("the top controller is above a ReplicaSet or a Job", func(t *testing.T) {
		admin.AddController(name, "ReplicaSet/web-1", "Deployment/web")
		admin.AddController(name, "Job/nightly-1", "CronJob/nightly")
		for controller, want := range map[string]string{
			"ReplicaSet/web-1": "Deployment/web", "Job/nightly-1": "CronJob/nightly", "ReplicaSet/gone": "ReplicaSet/gone", "StatefulSet/db": "StatefulSet/db", "": "",
		} {
			if got := testenv.Value(cluster.TopController(ctx, name, spec.Controller{Name: controller}))(t); got.Name != want || (got.UID != "") != (want != controller) {
				t.Errorf("%q is below %q, want %q", controller, got, want)
			}
		}
		earlier := spec.Controller{Name: "ReplicaSet/web-1", UID: "of-an-earlier-one"}
		if got := testenv.Value(cluster.TopController(ctx, name, earlier))(t); got != earlier {
			t.Errorf("a ReplicaSet that has been replaced is below %+v", got)
		}
	})
	t.Run("only a CocoonSet counts as deleted", func(t *testing.T) {
		deleted := func(controller, uid string) bool {
			return testenv.Value(cluster.SetDeleted(ctx, name, controller, uid))(t)
		}
		if !deleted("CocoonSet/seat", "any") || deleted("StatefulSet/seat", "any") {
			t.Error("wrong before there is any set")
		}
		uid := admin.AddSet(name, "seat")
		if deleted("CocoonSet/seat", uid) || !deleted("CocoonSet/seat", "earlier") {
			t.Error("a set is not its UID")
		}
		admin.DeleteSet(name, "seat")
		if !deleted("CocoonSet/seat", uid) {
			t.Error("a deleted set exists")
		}
	})
	t.Run("a lifetime is over only if the API server says so", func(t *testing.T) { lifetimes(t, cluster, admin, name) })
}

func lifetimes(t *testing.T, cluster ownership.Cluster, admin Administrator, namespace string) {
	// The version is one that is no longer served.
	own := spec.Controller{APIVersion: "cocoonset.cocoonstack.io/v0", Name: "CocoonSet/box", UID: admin.AddSet(namespace, "box")}
	earlier := own
	earlier.UID = "earlier"
	want := func(c spec.Controller, reason string, over bool) {
		t.Helper()
		if testenv.Value(cluster.LifetimeOver(t.Context(), namespace, spec.Lifetime{Controller: c, EndReason: reason}))(t) != over {
			t.Errorf("%+v with the reason %q is over: %t", c, reason, !over)
		}
	}
	want(own, "Expired", false)
	want(earlier, "", true)
	admin.SetReason(namespace, "box", "Expired")
	want(own, "Expired", true)
	want(own, "Exp", false)
	want(own, "", false)
	admin.DeleteSet(namespace, "box")
	want(own, "", true)
	for _, unserved := range []spec.Controller{{APIVersion: "torpor.test/v1", Name: "Box/a"}, {APIVersion: "apps/v1", Name: "Box/a"}, {APIVersion: "../../api/v1", Name: "Box/a"}} {
		if over, err := cluster.LifetimeOver(t.Context(), namespace, spec.Lifetime{Controller: unserved}); over || err == nil {
			t.Errorf("%+v is over: %t, %v", unserved, over, err)
		}
	}
}

func compareAndSwap(t *testing.T, cluster ownership.Cluster, namespace string) {
	ctx := t.Context()
	read := func() ownership.Lease { return testenv.Value(cluster.ReadLease(ctx, namespace, "desk"))(t) }
	wantStale := func(lease ownership.Lease) {
		t.Helper()
		if _, err := cluster.WriteLease(ctx, lease); !errors.Is(err, ownership.ErrLeaseChanged) {
			t.Errorf("a stale write gives %v", err)
		}
	}
	none := read()
	none.Entries = []ownership.Entry{{NamespaceUID: "n", Node: "holds.it", Machine: "m", Snapshot: "S", Copies: []ownership.NodeCopy{{Node: "had-it", Machine: "l"}}}}
	first := testenv.Value(cluster.WriteLease(ctx, none))(t)
	if got := read(); !reflect.DeepEqual(got, first) || first.Version == "" {
		t.Errorf("wrote %+v, and read %+v", first, got)
	}
	wantStale(none)
	for filter, want := range map[ownership.LeaseFilter]int{{Node: "holds.it"}: 1, {Node: "had-it", Name: "desk"}: 1, {Node: "holds.it", Name: "other"}: 0, {Node: "third"}: 0} {
		if got := testenv.Value(cluster.ListLeases(ctx, filter))(t); len(got) != want || want > 0 && !reflect.DeepEqual(got[0], first) {
			t.Errorf("%+v lists %+v", filter, got)
		}
	}

	changed := first
	changed.Entries = []ownership.Entry{{NamespaceUID: "n", Node: "other", Machine: "o"}}
	second := testenv.Value(cluster.WriteLease(ctx, changed))(t)
	wantStale(first)
	first.Entries = nil
	wantStale(first)

	emptied := second
	emptied.Entries = nil
	testenv.Value(cluster.WriteLease(ctx, emptied))(t)
	wantStale(second)
	if got := read(); got.Version != "" || got.Entries != nil {
		t.Errorf("a Lease with no entries stays: %+v", got)
	}
}
