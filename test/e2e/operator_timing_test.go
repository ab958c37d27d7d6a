package e2e

import (
	"fmt"
	"os"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// These tests do to pods what cocoon-operator does at the worst moment. The history
// of each pod is also checked against the rules in Rig.Record.

var suspended, restoring = rig.Annotated(lab.HibernateAnnotation, "true"), rig.Annotated(rig.RestoreAnnotation, "true")

func TestNothingThatMayPassIsReportedAsFailed(t *testing.T) {
	r := rig.New(t)
	r.PublishTemplate()
	r.NeverFailed("patient")
	restoreRegistry, restoreDHCP := r.Fault("registry"), r.Fault("dhcp")
	g := r.CreateManaged("patient", "node-1", r.WithContainer("envFrom: [{configMapRef: {name: patient}}]"))
	g.Await("creating", "retrying after")
	restoreRegistry()
	g.Await("creating", `"patient"`)
	r.Apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: patient}}")
	g.Await("creating", "DHCP lease")
	restoreDHCP()
	g.WantPage(rig.TemplatePage)
}

func TestASubAgentThatIsSuspendedEarlyStillGetsItsSnapshot(t *testing.T) {
	r := rig.New(t)
	r.NeverFailed("early-1")
	main := r.CreateManaged("early-0", "node-1")
	memory := main.Remember("main")
	main.Hibernate()
	// The sub-agent's parent is hibernated and only in the registry, which is down.
	r.Run("torpor", "snapshot", "rm", "--local", "--state-dir="+r.Lab.StateDir("node-1"), main.VMName())
	restore := r.Fault("registry")
	sub := r.CreateManaged("early-1", "node-1", rig.ForkOf(main), suspended)
	sub.Await("hibernating", "retrying after")
	restore()
	sub.Await("hibernated", "")
	if !sub.Tagged() {
		t.Fatal("it has no snapshot")
	}
	for _, g := range []*rig.Guest{sub, main} {
		g.Wake()
		g.WantPage(memory)
	}
	r.WantDistinct(main, sub)
}

func TestAHibernatedPodNeverLooksWoken(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	seen := r.NeverFailed("suspended")
	g := r.CreateManaged("suspended", "node-1")
	g.WantPage(rig.TemplatePage)
	for range 3 {
		g.Hibernate()
		g.Wake()
		g.WantPage(rig.TemplatePage)
	}
	seen.WantNever(r, "live", func(p *corev1.Pod) bool { return p.Annotations[lab.StateAnnotation] == "hibernated" && rig.IsLive(p) })
}

func TestAPodIsLiveOnlyOnceItNeedsTheRegistryNoMore(t *testing.T) {
	r := rig.New(t)
	r.NeverFailed("arriving")
	g := r.CreateManaged("arriving", "node-1")
	memory := g.Remember("moved")
	g.Hibernate()
	g.Remove()

	g = r.CreateManaged("arriving", "node-2", restoring, suspended)
	g.Await("hibernated", "")
	restore := r.Fault("registry")
	g.Wake()
	g.Await("creating", "pulling the snapshot from the registry, since")
	if rig.IsLive(g.Pod) || g.Pod.Annotations[rig.IDAnnotation] != "" {
		t.Fatal("it is live without its snapshot")
	}
	restore()
	g.Until("live", func() bool { return rig.IsLive(g.Pod) })
	r.DeleteTag("arriving")
	r.CollectGarbage()
	g.WantPage(memory)
}

func TestAPodDeletedOnAnOldTagStaysUntilItsNewestIsPushed(t *testing.T) {
	r := rig.New(t)
	g := r.CreateManaged("hasty", "node-1")
	g.Remember("old")
	g.Hibernate()
	g.Wake()
	memory := g.Remember("new")

	restore := r.Fault("registry")
	g.Annotate(lab.HibernateAnnotation, "true")
	g.Delete()
	g.Await("hibernating", "retrying after")
	r.Run("torpor-lab", "node", "kill", "node-1")
	r.Run("torpor-lab", "node", "start", "node-1")
	g.Await("hibernating", "retrying after")
	restore()
	g.AwaitGone()
	r.CreateManaged("hasty", "node-2", restoring).WantPage(memory)
}

func TestALeftoverTagRollsNoGuestBack(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	runPast := func(g *rig.Guest, text string) {
		g.Remember("consumed")
		g.Hibernate()
		g.Wake()
		g.Remember(text)
		if !g.Tagged() {
			t.Fatal("no tag is left over")
		}
	}
	g := r.CreateManaged("leftover", "node-1")
	runPast(g, "evicted")
	g.Evict()
	g.AwaitGone()
	g = r.CreateManaged("leftover", "node-2", rig.Annotated(rig.PolicyAnnotation, "always"))
	g.WantPage("evicted")

	// After a deliberate deletion, the next pod starts afresh. The deleted state is under the tag "latest".
	runPast(g, "deleted")
	g.Remove()
	r.CreateManaged("leftover", "node-2").WantPage(rig.TemplatePage)
	r.Create("salvage", "node-2", rig.CloneOf(g.VMName())).WantPage("deleted")
}

func TestTheLocalCopyWakesAVMWhoseTagWasDeleted(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	r.NeverFailed("untagged")
	g := r.CreateManaged("untagged", "node-2")
	memory := g.Remember("local")
	g.Hibernate()
	r.DeleteTag("untagged")
	g.Wake()
	g.WantPage(memory)
	g.Hibernate()
	if !g.Tagged() {
		t.Error("the next hibernation has no tag")
	}
}

func TestAPodMayArriveHibernating(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	r.NeverFailed("newborn")
	run := []func(*corev1.Pod){rig.Annotated(rig.ModeAnnotation, "run"), rig.Annotated(rig.ImageAnnotation, os.Getenv("LAB_IMAGE")), suspended}
	g := r.CreateManaged("newborn", "node-1", run...)
	g.Await("hibernated", "")
	if !g.Tagged() {
		t.Fatal("a pod without a snapshot got none")
	}
	g.Wake()
	token := g.Page()
	for _, flagged := range []string{"true", "false"} {
		g.Hibernate()
		g.Remove()
		g = r.CreateManaged("newborn", "node-2", append(run, rig.Annotated(rig.RestoreAnnotation, flagged))...)
		g.Await("hibernated", "")
		if g.Events(corev1.EventTypeNormal, "Saved")+g.Events(corev1.EventTypeNormal, "Woken") > 0 {
			t.Error("a pod with a snapshot was run")
		}
		g.Wake()
		g.WantPage(token)
	}
}

func TestEveryGenerationIsEchoed(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	generation := 1
	echoes := func(g *rig.Guest, state string) {
		t.Helper()
		g.Await(state, "")
		generation++
		g.Annotate(rig.GenerationAnnotation, fmt.Sprint(generation))
		g.Until(fmt.Sprint(state, " at generation ", generation), func() bool {
			return g.Pod.Annotations[rig.ObservedAnnotation] == fmt.Sprint(generation) && g.State() == state
		})
	}
	g := r.CreateManaged("echo", "node-1")
	echoes(g, "ready")
	g.Hibernate()
	echoes(g, "hibernated")
	echoes(r.CreateManaged("echo-waits", "node-1", rig.Annotated(rig.ImageAnnotation, "absent")), "creating")
	echoes(r.CreateManaged("echo-fails", "node-1", rig.Annotated("cocoonset.cocoonstack.io/os", "macos")), "failed")
}

func TestAStaticToolboxIsReadyAndLeftAlone(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	seen := r.NeverFailed("static")
	g := r.CreateManaged("static", "node-1", rig.Annotated(rig.ModeAnnotation, "static"), rig.Annotated(rig.IDAnnotation, "ext-1"), rig.Annotated(rig.IPAnnotation, "192.0.2.9"))
	g.Until("ready", g.IsReady)
	g.Annotate(lab.HibernateAnnotation, "true")
	g.Annotate(rig.GenerationAnnotation, "2")
	g.Until("ready at generation 2", func() bool {
		return g.IsReady() && g.State() == "ready" && g.Pod.Annotations[rig.ObservedAnnotation] == "2"
	})
	r.WantRefusal("not running", "exec", "static", "--", "true")
	g.Remove()
	if g.Tagged() {
		t.Error("it has a snapshot")
	}
	seen.WantNever(r, "changed", func(p *corev1.Pod) bool {
		return p.Annotations[rig.IDAnnotation] != "ext-1" || p.Annotations[rig.IPAnnotation] != "192.0.2.9" || p.Status.PodIP != ""
	})
}

func TestAManagedPodNeverSucceedsAndKeepsItsImage(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	r.Record(rig.Named("lasting"))
	g := r.CreateManaged("lasting", "node-1")
	g.Await("ready", "")
	r.Kubectl("", "exec", "lasting", "--", "sh", "-c", "sync; poweroff -f")
	g.Until("restarted", func() bool { return g.IsReady() && g.Container().RestartCount == 1 })
	memory := g.Remember("mine")
	g.Hibernate()
	g.Remove()

	edited := r.CreateManaged("lasting", "node-1", restoring, rig.Annotated(rig.ImageAnnotation, "base:v2"))
	edited.Await("failed", rig.Template)
	edited.Remove()
	r.CreateManaged("lasting", "node-1", restoring).WantPage(memory)
}

func TestTheRestoreFlagRestoresOnce(t *testing.T) {
	r := rig.New(t)
	r.NeverFailed("flagged")
	g := r.CreateManaged("flagged", "node-1")
	g.Remember("restored")
	g.Hibernate()
	g.Remove()

	restore := r.Fault("registry")
	g = r.CreateManaged("flagged", "node-2", restoring)
	g.Await("creating", "retrying after")
	restore()
	g.WantPage("restored")
	memory := g.Remember("since")
	r.RestartNode2()
	g.AwaitAgent()
	g.WantPage(memory)
	r.DeleteTag("flagged")
	r.RestartNode2()
	g.AwaitAgent()
	g.WantPage(memory)
}

func TestAPodIsToldFromAnEarlierPodOfItsName(t *testing.T) {
	r := rig.New(t)
	old := r.CreateManaged("same-name", "node-2", rig.Annotated("theirs", "first"))
	old.Remember("old")
	old.Annotate("theirs", "second")
	old.Hibernate()
	if old.Pod.Annotations["theirs"] != "second" {
		t.Errorf("a stale annotation came back: %v", old.Pod.Annotations)
	}
	old.Wake()
	old.WantPage("old")

	// The node sees the replacement as one update, and the two pods name different VMs.
	restore := r.Fault("apiserver")
	r.MustKubectl("delete", "pod", "same-name", "--force", "--grace-period=0")
	seen := r.NeverFailed("same-name")
	next := r.CreateManaged("same-name", "node-2", rig.Annotated("vm.cocoonstack.io/name", "another"), r.WithSpec("nodeName: node-2"))
	restore()
	next.WantPage(rig.TemplatePage)
	seen.WantNever(r, "given the old pod's status, or its deletion", func(p *corev1.Pod) bool {
		return p.UID == next.Pod.UID && (p.Annotations[rig.IDAnnotation] == old.Pod.Annotations[rig.IDAnnotation] || p.DeletionTimestamp != nil)
	})
	testenv.Eventually(t, func() error { return rig.Same("hypervisors", r.Hypervisors(), 1) })
}
