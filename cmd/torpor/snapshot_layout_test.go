package main

import (
	"testing"

	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/testenv"
)

func TestSnapshotCommandsFindVMsInASingleRepository(t *testing.T) {
	s := newStore(t)
	remote := testenv.Value(snapshot.OpenRemote(s.server.Address+"/vms", snapshot.Options{Layout: snapshot.SingleRepository}))(t)
	testenv.Value(remote.Push(t.Context(), "lamp", s.path("data"), snapshot.Lineage{}))(t)
	s.want("inspect lamp", false, "no snapshot of lamp")
	s.want("ls --registry-layout=flat", false, "TORPOR_REGISTRY_LAYOUT", "per-vm, single")

	t.Setenv("TORPOR_REGISTRY_LAYOUT", "single")
	s.want("ls", true, "lamp", "(stored)")
	s.want("inspect lamp", true, "/vms:lamp..hibernate")
	s.want("verify lamp", true, "ok")
	s.want("rm lamp --force", false, "the cluster cannot be asked")

	testenv.Value(remote.Push(t.Context(), "desk", s.path("data"), snapshot.Lineage{}))(t)
	s.want("rm desk --force", true, "desk registry", "removed")
	s.want("inspect desk", false, "no snapshot of desk")
}
