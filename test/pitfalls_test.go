package test

import (
	"fmt"
	"os"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

// These tests do to pods what cocoon-operator does at the worst moment. The history
// of each pod is also held to what record lists.

var suspended, restoring = annotated(lab.HibernateAnnotation, "true"), annotated(restoreAnnotation, "true")

func TestNothingThatMayPassIsReportedAsFailed(t *testing.T) {
	r := newRig(t)
	r.publishBase()
	r.neverFailed("patient")
	restoreRegistry, restoreDHCP := r.fault("registry"), r.fault("dhcp")
	g := r.managed("patient", "node-1", r.withContainer("envFrom: [{configMapRef: {name: patient}}]"))
	g.await("creating", "retrying after")
	restoreRegistry()
	g.await("creating", `"patient"`)
	r.apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: patient}}")
	g.await("creating", "DHCP lease")
	restoreDHCP()
	g.wantPage(inTemplate)
}

func TestASubAgentThatIsSuspendedEarlyStillGetsItsSnapshot(t *testing.T) {
	r := newRig(t)
	r.neverFailed("early-1")
	main := r.managed("early-0", "node-1")
	memory := main.remember("main")
	main.hibernate()
	// Its parent is hibernated, with only the registry's copy, and the registry is down.
	r.run("torpor", "snapshot", "rm", "--local", "--state-dir="+r.dir.StateDir("node-1"), main.vmName())
	restore := r.fault("registry")
	sub := r.managed("early-1", "node-1", forkOf(main), suspended)
	sub.await("hibernating", "retrying after")
	restore()
	if sub.await("hibernated", ""); !sub.tagged() {
		t.Fatal("it has no snapshot")
	}
	for _, g := range []*guest{sub, main} {
		g.wake()
		g.wantPage(memory)
	}
	r.wantDistinct(main, sub)
}

func TestAHibernatedPodNeverLooksWoken(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	seen, g := r.neverFailed("suspended"), r.managed("suspended", "node-1")
	g.wantPage(inTemplate)
	for range 3 {
		g.hibernate()
		g.wake()
		g.wantPage(inTemplate)
	}
	seen.wantNever(r, "live", func(p *corev1.Pod) bool { return p.Annotations[lab.StateAnnotation] == "hibernated" && isLive(p) })
}

func TestAPodIsLiveOnlyOnceItNeedsTheRegistryNoMore(t *testing.T) {
	r := newRig(t)
	r.neverFailed("arriving")
	g := r.managed("arriving", "node-1")
	memory := g.remember("moved")
	g.hibernate()
	g.remove()

	g = r.managed("arriving", "node-2", restoring, suspended)
	g.await("hibernated", "")
	restore := r.fault("registry")
	g.wake()
	if g.await("creating", "pulling the snapshot from the registry, since"); isLive(g.pod) || g.pod.Annotations[idAnnotation] != "" {
		t.Fatal("it is live without its snapshot")
	}
	restore()
	g.until("live", func() bool { return isLive(g.pod) })
	r.deleteTag("arriving")
	r.collectGarbage()
	g.wantPage(memory)
}

func TestAPodDeletedOnAnOldTagStaysUntilItsNewestIsPushed(t *testing.T) {
	r := newRig(t)
	g := r.managed("hasty", "node-1")
	g.remember("old")
	g.hibernate()
	g.wake()
	memory := g.remember("new")

	restore := r.fault("registry")
	g.annotate(lab.HibernateAnnotation, "true")
	g.deleteAndGoOn()
	g.await("hibernating", "retrying after")
	r.run("torpor-lab", "node", "kill", "node-1")
	r.run("torpor-lab", "node", "start", "node-1")
	g.await("hibernating", "retrying after")
	restore()
	g.awaitGone()
	r.managed("hasty", "node-2", restoring).wantPage(memory)
}

func TestALeftoverTagRollsNoGuestBack(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	runPast := func(g *guest, text string) {
		g.remember("consumed")
		g.hibernate()
		g.wake()
		if g.remember(text); !g.tagged() {
			t.Fatal("no tag is left over")
		}
	}
	g := r.managed("leftover", "node-1")
	runPast(g, "evicted")
	g.evict()
	g.awaitGone()
	g = r.managed("leftover", "node-2", annotated(policyAnnotation, "always"))
	g.wantPage("evicted")

	// A deliberate delete starts over, and what it gives up is under the other tag.
	runPast(g, "deleted")
	g.remove()
	r.managed("leftover", "node-2").wantPage(inTemplate)
	r.create("salvage", "node-2", cloneOf(g.vmName())).wantPage("deleted")
}

func TestTheLocalCopyWakesAVMWhoseTagWasDeleted(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.neverFailed("untagged")
	g := r.managed("untagged", "node-2")
	memory := g.remember("local")
	g.hibernate()
	r.deleteTag("untagged")
	g.wake()
	g.wantPage(memory)
	if g.hibernate(); !g.tagged() {
		t.Error("the next hibernation has no tag")
	}
}

func TestAPodMayArriveHibernating(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.neverFailed("newborn")
	run := []func(*corev1.Pod){annotated(modeAnnotation, "run"), annotated(imageAnnotation, os.Getenv("LAB_IMAGE")), suspended}
	g := r.managed("newborn", "node-1", run...)
	if g.await("hibernated", ""); !g.tagged() {
		t.Fatal("a pod without a snapshot got none")
	}
	g.wake()
	token := g.page()
	for _, flagged := range []string{"true", "false"} {
		g.hibernate()
		g.remove()
		g = r.managed("newborn", "node-2", append(run, annotated(restoreAnnotation, flagged))...)
		if g.await("hibernated", ""); g.events(corev1.EventTypeNormal, "Saved")+g.events(corev1.EventTypeNormal, "Woken") > 0 {
			t.Error("a pod with a snapshot was run")
		}
		g.wake()
		g.wantPage(token)
	}
}

func TestEveryGenerationIsEchoed(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	generation := 1
	echoes := func(g *guest, state string) {
		t.Helper()
		g.await(state, "")
		generation++
		g.annotate(generationAnnotation, fmt.Sprint(generation))
		g.until(fmt.Sprint(state, " at generation ", generation), func() bool {
			return g.pod.Annotations[observedAnnotation] == fmt.Sprint(generation) && g.state() == state
		})
	}
	g := r.managed("echo", "node-1")
	echoes(g, "ready")
	g.hibernate()
	echoes(g, "hibernated")
	echoes(r.managed("echo-waits", "node-1", annotated(imageAnnotation, "absent")), "creating")
	echoes(r.managed("echo-fails", "node-1", annotated("cocoonset.cocoonstack.io/os", "macos")), "failed")
}

func TestAStaticToolboxIsReadyAndLeftAlone(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	seen := r.neverFailed("static")
	g := r.managed("static", "node-1", annotated(modeAnnotation, "static"), annotated(idAnnotation, "ext-1"), annotated(ipAnnotation, "192.0.2.9"))
	g.until("ready", g.isReady)
	g.annotate(lab.HibernateAnnotation, "true")
	g.annotate(generationAnnotation, "2")
	g.until("ready at generation 2", func() bool {
		return g.isReady() && g.state() == "ready" && g.pod.Annotations[observedAnnotation] == "2"
	})
	r.wantRefusal("not running", "exec", "static", "--", "true")
	if g.remove(); g.tagged() {
		t.Error("it has a snapshot")
	}
	seen.wantNever(r, "changed", func(p *corev1.Pod) bool {
		return p.Annotations[idAnnotation] != "ext-1" || p.Annotations[ipAnnotation] != "192.0.2.9" || p.Status.PodIP != ""
	})
}

func TestAManagedPodNeverSucceedsAndKeepsItsImage(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.record(named("lasting"))
	g := r.managed("lasting", "node-1")
	g.await("ready", "")
	r.kubectl("", "exec", "lasting", "--", "sh", "-c", "sync; poweroff -f")
	g.until("restarted", func() bool { return g.isReady() && g.container().RestartCount == 1 })
	memory := g.remember("mine")
	g.hibernate()
	g.remove()

	edited := r.managed("lasting", "node-1", restoring, annotated(imageAnnotation, "base:v2"))
	edited.await("failed", template)
	edited.remove()
	r.managed("lasting", "node-1", restoring).wantPage(memory)
}

func TestTheRestoreFlagRestoresOnce(t *testing.T) {
	r := newRig(t)
	r.neverFailed("flagged")
	g := r.managed("flagged", "node-1")
	g.remember("restored")
	g.hibernate()
	g.remove()

	restore := r.fault("registry")
	g = r.managed("flagged", "node-2", restoring)
	g.await("creating", "retrying after")
	restore()
	g.wantPage("restored")
	memory := g.remember("since")
	r.reconfigure()
	g.awaitAgent()
	g.wantPage(memory)
	r.deleteTag("flagged")
	r.reconfigure()
	g.awaitAgent()
	g.wantPage(memory)
}

func TestANamesakeIsToldFromItsPredecessor(t *testing.T) {
	r := newRig(t)
	old := r.managed("namesake", "node-2", annotated("theirs", "first"))
	old.remember("old")
	old.annotate("theirs", "second")
	if old.hibernate(); old.pod.Annotations["theirs"] != "second" {
		t.Errorf("a stale annotation came back: %v", old.pod.Annotations)
	}
	old.wake()
	old.wantPage("old")

	// The node hears of the replacement as one update, and the two ask for different VMs.
	restore := r.fault("apiserver")
	r.output("delete", "pod", "namesake", "--force", "--grace-period=0")
	seen := r.neverFailed("namesake")
	next := r.managed("namesake", "node-2", annotated("vm.cocoonstack.io/name", "another"), r.with("nodeName: node-2"))
	restore()
	next.wantPage(inTemplate)
	seen.wantNever(r, "given the old pod's status, or its deletion", func(p *corev1.Pod) bool {
		return p.UID == next.pod.UID && (p.Annotations[idAnnotation] == old.pod.Annotations[idAnnotation] || p.DeletionTimestamp != nil)
	})
	testenv.Eventually(t, func() error { return same("hypervisors", r.hypervisors(), 1) })
}
