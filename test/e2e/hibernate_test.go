package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// One guest goes through every step, and must keep its token and its address throughout.
func TestAGuestKeepsItsMemoryAndAddress(t *testing.T) {
	top := rig.New(t)
	g := top.Create("desk", "node-1", rig.Annotated(rig.GenerationAnnotation, "1"))
	token := g.Page()
	address, files := g.Pod.Status.PodIP, g.VMDir()

	step := func(name string, do func(r *rig.Rig, g *rig.Guest)) {
		if !t.Run(name, func(t *testing.T) {
			r := rig.New(t)
			g := r.GuestOf(g.Pod)
			do(r, g)
			g.WantPage(token)
			if g.Pod.Status.PodIP != address || r.Hypervisors() != 1 {
				t.Fatalf("the address is %s, not %s, or %d hypervisors run", g.Pod.Status.PodIP, address, r.Hypervisors())
			}
		}) {
			t.FailNow()
		}
	}
	// rises returns a check that each series has gone up by one.
	rises := func(r *rig.Rig, series ...string) func() {
		before := map[string]float64{}
		for _, one := range series {
			before[one] = r.Metric(one)
		}
		return func() {
			for one, was := range before {
				testenv.Eventually(r, func() error { return rig.Same(one, r.Metric(one), was+1) })
			}
		}
	}

	step("waking from the local copy, with no DHCP", func(r *rig.Rig, g *rig.Guest) {
		defer rises(r, `cocoon_vk_snapshot_save_duration_seconds_count{namespace="default"}`,
			`cocoon_vk_snapshot_push_duration_seconds_count{namespace="default"}`, `torpor_wake_duration_seconds_count{source="local"}`)()
		g.Hibernate()
		if !g.Tagged() || r.Hypervisors() != 0 {
			r.Fatal("the snapshot is not in the registry, or the hypervisor still holds its memory")
		}
		r.WantMetric(`torpor_vms{state="hibernated"}`, 1)
		g.Annotate(rig.GenerationAnnotation, "2")
		g.Until("at generation 2", func() bool { return g.Pod.Annotations[rig.ObservedAnnotation] == "2" })
		r.Fault("dhcp")
		g.Wake()
	})
	step("waking from the registry", func(r *rig.Rig, g *rig.Guest) {
		defer rises(r, "cocoon_vk_snapshot_pull_duration_seconds_count", `torpor_wake_duration_seconds_count{source="registry"}`)()
		g.Hibernate()
		testenv.Must(r, os.RemoveAll(filepath.Join(files, "data")))
		g.Wake()
	})
	step("a failed mark from someone else", func(_ *rig.Rig, g *rig.Guest) {
		g.Annotate(lab.StateAnnotation, "failed")
		g.AwaitEvent(corev1.EventTypeNormal, "Recovered")
	})
	step("the registry is down", func(r *rig.Rig, g *rig.Guest) {
		restore := r.Fault("registry")
		g.Annotate(lab.HibernateAnnotation, "true")
		g.Await("hibernating", "retrying after")
		if r.Hypervisors() != 0 || r.Metric(`torpor_failures_total{reason="RegistryError"}`) == 0 {
			r.Fatal("the memory is not freed, or the failure is not counted")
		}
		g.Wake()
		g.WantPage(token)
		g.Annotate(lab.HibernateAnnotation, "true")
		g.Await("hibernating", "retrying after")
		restore()
		g.Await("hibernated", "")
		g.Wake()
	})
	step("the daemon is killed", func(r *rig.Rig, g *rig.Guest) {
		g.Await("ready", "")
		version := g.Pod.ResourceVersion
		r.Run("torpor-lab", "node", "kill", "node-1")
		g.WantPage(token)
		r.Run("torpor-lab", "node", "start", "node-1")
		testenv.Eventually(r, func() error { return rig.Same("ready VMs", r.Metric(`torpor_vms{state="ready"}`), 1) })
		testenv.Must(r, g.Refresh())
		if g.Pod.ResourceVersion != version {
			r.Errorf("the pod changed: %v", g.Pod.Status.String())
		}
	})
	step("intent arrives while the daemon is dead", func(r *rig.Rig, g *rig.Guest) {
		r.Run("torpor-lab", "node", "kill", "node-1")
		g.Annotate(lab.HibernateAnnotation, "true")
		r.Run("torpor-lab", "node", "start", "node-1")
		g.Await("hibernated", "")
		r.Run("torpor-lab", "node", "kill", "node-1")
		g.Wake()
		r.Run("torpor-lab", "node", "start", "node-1")
	})
	step("the daemon starts while the API server is out of reach", func(r *rig.Rig, g *rig.Guest) {
		r.Run("torpor-lab", "node", "stop", "node-1")
		restore := r.Fault("apiserver")
		r.Run("torpor-lab", "node", "start", "node-1")
		_, err := lab.Get(r.Ctx, strings.Replace(os.Getenv("LAB_METRICS_URL"), "metrics", "readyz", 1))
		testenv.Refused(r, err, "503")
		g.WantPage(token)
		g.Annotate(lab.HibernateAnnotation, "true")
		restore()
		g.Await("hibernated", "")
		g.Wake()
	})

	g.Remove()
	leases := testenv.Value(os.ReadFile(filepath.Join(top.Lab.StateDir("node-1"), "leases.json")))(t)
	links := top.Run("nsenter", "--net="+top.NetNS("node-1"), "cat", "/proc/self/net/dev")
	if _, err := os.Stat(files); err == nil || g.Tagged() || top.Hypervisors() != 0 || strings.Contains(string(leases), address) || strings.Contains(links, "tp") {
		t.Errorf("deleting the pod left its files, tag, hypervisor, lease or tap:\n%s\n%s", leases, links)
	}
}

func TestAGuestMovesBetweenNodes(t *testing.T) {
	r := rig.New(t)
	first := r.Create("mover", "node-1")
	token := first.Page()
	// The pod is deleted before its hibernation can have finished.
	first.Annotate(lab.HibernateAnnotation, "true")
	first.Remove()

	second := r.Create("mover", "node-2", rig.Annotated(rig.RestoreAnnotation, "true"))
	second.WantPage(token)
	if !strings.HasPrefix(second.Pod.Status.PodIP, "10.201.2.") {
		t.Errorf("the address %s is not of the new node", second.Pod.Status.PodIP)
	}

	// An eviction keeps the VM for the next pod of the same name.
	second.Evict()
	second.AwaitGone()
	r.Create("mover", "node-1").WantPage(token)
}

func TestHibernationIsLocalWithoutARegistry(t *testing.T) {
	r := rig.New(t)
	r.RestartNode2("--oci-registry=")
	g := r.Create("local", "node-2")
	token := g.Page()
	g.Hibernate()
	if g.Tagged() || r.Hypervisors() != 0 {
		t.Error("the snapshot was pushed, or the hypervisor still runs")
	}
	g.Wake()
	g.WantPage(token)
}
