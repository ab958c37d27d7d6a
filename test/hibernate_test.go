package test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

// One guest lives through every step, and must end with the token it began with.
func TestAGuestKeepsItsMemoryAndAddress(t *testing.T) {
	top := newRig(t)
	g := top.create("desk", "node-1", annotated(generationAnnotation, "1"))
	token := g.page()
	address, files := g.pod.Status.PodIP, g.files()

	step := func(name string, do func(r *rig, g *guest)) {
		if !t.Run(name, func(t *testing.T) {
			r := newRig(t)
			g := &guest{r, g.pod}
			do(r, g)
			g.wantPage(token)
			if g.pod.Status.PodIP != address || r.hypervisors() != 1 {
				t.Fatalf("the address is %s, not %s, or %d hypervisors run", g.pod.Status.PodIP, address, r.hypervisors())
			}
		}) {
			t.FailNow()
		}
	}
	// rises returns a check that each series has gone up by one.
	rises := func(r *rig, series ...string) func() {
		before := map[string]float64{}
		for _, one := range series {
			before[one] = r.metric(one)
		}
		return func() {
			for one, was := range before {
				testenv.Eventually(r, func() error { return same(one, r.metric(one), was+1) })
			}
		}
	}

	step("waking from the local copy, with no DHCP", func(r *rig, g *guest) {
		defer rises(r, `cocoon_vk_snapshot_save_duration_seconds_count{namespace="default"}`,
			`cocoon_vk_snapshot_push_duration_seconds_count{namespace="default"}`, `torpor_wake_duration_seconds_count{source="local"}`)()
		g.hibernate()
		if !g.tagged() || r.hypervisors() != 0 {
			r.Fatal("the snapshot is not in the registry, or the hypervisor still holds its memory")
		}
		r.wantMetric(`torpor_vms{state="hibernated"}`, 1)
		g.annotate(generationAnnotation, "2")
		g.until("at generation 2", func() bool { return g.pod.Annotations[observedAnnotation] == "2" })
		r.fault("dhcp")
		g.wake()
	})
	step("waking from the registry", func(r *rig, g *guest) {
		defer rises(r, "cocoon_vk_snapshot_pull_duration_seconds_count", `torpor_wake_duration_seconds_count{source="registry"}`)()
		g.hibernate()
		testenv.Must(r, os.RemoveAll(filepath.Join(files, "data")))
		g.wake()
	})
	step("a failed mark from someone else", func(_ *rig, g *guest) {
		g.annotate(lab.StateAnnotation, "failed")
		g.awaitEvent(corev1.EventTypeNormal, "Recovered")
	})
	step("the registry is down", func(r *rig, g *guest) {
		restore := r.fault("registry")
		g.annotate(lab.HibernateAnnotation, "true")
		g.await("hibernating", "retrying after")
		if r.hypervisors() != 0 || r.metric(`torpor_failures_total{reason="RegistryError"}`) == 0 {
			r.Fatal("the memory is not freed, or the failure is not counted")
		}
		g.wake()
		g.wantPage(token)
		g.annotate(lab.HibernateAnnotation, "true")
		g.await("hibernating", "retrying after")
		restore()
		g.await("hibernated", "")
		g.wake()
	})
	step("the daemon is killed", func(r *rig, g *guest) {
		g.await("ready", "")
		version := g.pod.ResourceVersion
		r.run("torpor-lab", "node", "kill", "node-1")
		g.wantPage(token)
		r.run("torpor-lab", "node", "start", "node-1")
		testenv.Eventually(r, func() error { return same("ready VMs", r.metric(`torpor_vms{state="ready"}`), 1) })
		if testenv.Must(r, g.refresh()); g.pod.ResourceVersion != version {
			r.Errorf("the pod changed: %v", g.pod.Status.String())
		}
	})
	step("intent arrives while the daemon is dead", func(r *rig, g *guest) {
		r.run("torpor-lab", "node", "kill", "node-1")
		g.annotate(lab.HibernateAnnotation, "true")
		r.run("torpor-lab", "node", "start", "node-1")
		g.await("hibernated", "")
		r.run("torpor-lab", "node", "kill", "node-1")
		g.wake()
		r.run("torpor-lab", "node", "start", "node-1")
	})
	step("the daemon starts while the API server is out of reach", func(r *rig, g *guest) {
		r.run("torpor-lab", "node", "stop", "node-1")
		restore := r.fault("apiserver")
		r.run("torpor-lab", "node", "start", "node-1")
		_, err := lab.Get(r.ctx, strings.Replace(os.Getenv("LAB_METRICS_URL"), "metrics", "readyz", 1))
		testenv.Refused(r, err, "503")
		g.wantPage(token)
		g.annotate(lab.HibernateAnnotation, "true")
		restore()
		g.await("hibernated", "")
		g.wake()
	})

	g.remove()
	leases := testenv.Value(os.ReadFile(filepath.Join(top.dir.StateDir("node-1"), "leases.json")))(t)
	links := top.run("nsenter", "--net="+top.space("node-1"), "cat", "/proc/self/net/dev")
	if _, err := os.Stat(files); err == nil || g.tagged() || top.hypervisors() != 0 || strings.Contains(string(leases), address) || strings.Contains(links, "tp") {
		t.Errorf("deleting the pod left its files, tag, hypervisor, lease or tap:\n%s\n%s", leases, links)
	}
}

func TestAGuestMovesBetweenNodes(t *testing.T) {
	r := newRig(t)
	first := r.create("mover", "node-1")
	token := first.page()
	// The pod goes before its hibernation can have finished.
	first.annotate(lab.HibernateAnnotation, "true")
	first.remove()

	second := r.create("mover", "node-2", annotated(restoreAnnotation, "true"))
	second.wantPage(token)
	if !strings.HasPrefix(second.pod.Status.PodIP, "10.201.2.") {
		t.Errorf("the address %s is not of the new node", second.pod.Status.PodIP)
	}

	// An eviction is no one's wish to lose the VM.
	second.evict()
	second.awaitGone()
	r.create("mover", "node-1").wantPage(token)
}

func TestHibernationIsLocalWithoutARegistry(t *testing.T) {
	r := newRig(t)
	r.reconfigure("--oci-registry=")
	g := r.create("local", "node-2")
	token := g.page()
	g.hibernate()
	if g.tagged() || r.hypervisors() != 0 {
		t.Error("the snapshot was pushed, or the hypervisor still runs")
	}
	g.wake()
	g.wantPage(token)
}
