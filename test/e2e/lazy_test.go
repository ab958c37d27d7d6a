package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"

	"github.com/prometheus/procfs"
	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/snapshot/pager"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

const (
	stalledCondition = "torpor.vm/WaitingForRegistry"
	// fillNoise and sumNoise are for data in a guest's memory, on its disk and on its claim that no wake needs.
	fillNoise = "for d in /ram / /claim; do [ ! -d $d ] || head -c 12000000 /dev/urandom >$d/noise; done; sync"
	sumNoise  = "for d in /ram / /claim; do [ ! -d $d ] || { cat $d/noise | md5sum; }; done; dd if=/noise iflag=direct bs=1M 2>/dev/null | md5sum"
)

// isForTheRest reports whether a request is for pages that no guest waits for.
func isForTheRest(request *http.Request) bool { return request.Header.Get("Priority") == "u=7" }

func dataDir(g *rig.Guest) string { return filepath.Join(g.VMDir(), "data") }

func TestALazyWakeOutlastsTheRegistryItsPagerAndTheDaemon(t *testing.T) {
	r := rig.New(t)
	link := r.NewLink("node-2")
	claim := r.CreateClaim("lazy", "64Mi")
	edits := []func(*corev1.Pod){rig.WithShell("192Mi"), claim.At("/claim"), r.WithContainer("livenessProbe: {httpGet: {port: 80}, periodSeconds: 1, timeoutSeconds: 10}")}
	g := r.Create("lazy", "node-1", edits...)
	token, want := g.Page(), g.Shell(fillNoise+"; "+sumNoise+"; echo 1 >/proc/sys/vm/drop_caches", nil)
	g.Hibernate()
	g.Remove()

	link.Hold(isForTheRest)
	g = r.Create("lazy", "node-2", edits...)
	g.WantPage(token)
	data, volume := dataDir(g), filepath.Dir(r.VolumeFile("node-2", claim.Volume()))
	if !snapshot.IsPartial(data) || !snapshot.IsPartial(volume) {
		t.Fatal("the guest has waited for all of its snapshot, or of its volume")
	}
	g.Shell("echo written >/early; echo written >/claim/early; sync", nil)
	_, _ = r.ManifestRequest(http.MethodDelete, g.VMName(), "hibernate")
	r.CollectGarbage()

	link.Hold(func(*http.Request) bool { return true })
	reading := r.StartKubectl("exec", "lazy", "--", "sh", "-c", "dd if=/noise iflag=direct bs=1M | md5sum; echo finished")
	g.Until("stalled", func() bool { return g.Condition(stalledCondition).Status == corev1.ConditionTrue })
	g.AwaitEvent(corev1.EventTypeWarning, "PullStalled")
	reading.Close()
	r.Run("torpor-lab", "node", "kill", "node-2")
	testenv.Must(t, syscall.Kill(pager.PID(data), syscall.SIGKILL))

	// With no daemon, the guest gets what it asks for.
	link.Hold(isForTheRest)
	if got := g.Shell(sumNoise, nil); got != want {
		t.Errorf("the files were\n%s and are\n%s", want, got)
	}
	r.Run("torpor-lab", append([]string{"node", "start", "node-2", "--"}, link.Flags()...)...)
	g.Until("no longer stalled", func() bool { return g.Condition(stalledCondition).Status == "" })

	g.Annotate("vm.cocoonstack.io/hibernate", "true")
	g.Await("hibernating", "pulling the rest")
	link.Hold(nil)
	g.Await("hibernated", "")
	testenv.Eventually(t, func() error { return rig.Same("the pin", r.HasTag("lazy", "waking"), false) })
	g.Remove()
	g = r.Create("lazy", "node-1", edits...)
	if got := g.Shell(sumNoise+"; cat /early /claim/early", nil); got != want+"written\nwritten\n" {
		t.Errorf("the files were\n%s and are\n%s", want, got)
	}
	g.WantHealthy(token)
}

func TestALazyWakeLosesNoDiskWithItsHypervisorOrItsPagers(t *testing.T) {
	r := rig.New(t)
	link := r.NewLink("node-2")
	g := r.Create("crashing", "node-2", rig.WithShell("192Mi"))
	const sum = "dd if=/noise iflag=direct bs=1M 2>/dev/null | md5sum"
	want, data := g.Shell(fillNoise+"; "+sum, nil), dataDir(g)
	for n, victim := range []func() int{
		func() int { return r.PID(filepath.Join(g.VMDir(), "run")) },
		func() int { return -testenv.Value(syscall.Getpgid(pager.PID(data)))(t) },
	} {
		g.Hibernate()
		testenv.Must(t, os.RemoveAll(data))
		link.Hold(isForTheRest)
		g.Wake()
		g.Shell(fmt.Sprintf("echo %d >/early; sync", n), nil)
		testenv.Must(t, syscall.Kill(victim(), syscall.SIGKILL))
		g.Await("creating", "pulling the rest")
		link.Hold(nil)
		if got := g.Shell(sum+"; cat /early", nil); got != fmt.Sprintln(want+strconv.Itoa(n)) {
			t.Errorf("the disk had\n%s and has\n%s", want, got)
		}
	}
}

func TestALazyWakeIsHealedFromTheCopyOfTheLastNode(t *testing.T) {
	r := rig.New(t)
	r.RestartNode("node-1", "--review-every=500ms")
	link := r.NewLink("node-2")
	g := r.Create("healed", "node-1", rig.WithShell("192Mi"))
	want, old := g.Shell(fillNoise+"; "+sumNoise, nil), dataDir(g)
	g.Evict()
	g.AwaitGone()

	link.Hold(isForTheRest)
	g = r.Create("healed", "node-2", rig.WithShell("192Mi"))
	g.Page()
	for _, tag := range []string{"hibernate", "waking"} {
		testenv.Value(r.ManifestRequest(http.MethodDelete, g.VMName(), tag))(t)
	}
	r.CollectGarbage()
	link.Hold(nil)
	if got := g.Shell(sumNoise, nil); got != want {
		t.Errorf("the files were\n%s and are\n%s", want, got)
	}
	g.AwaitEvent(corev1.EventTypeNormal, "PulledWhole")
	testenv.Eventually(t, func() error { return rig.Same("the old copy", exists(old), false) })
}

func TestALazyCloneOutlastsItsTemplateAndCanBeForkedAndSleep(t *testing.T) {
	r := rig.New(t)
	link := r.NewLink("node-2")
	source := r.Create("source", "node-1", rig.WithShell("192Mi"), rig.WithoutToken)
	token, want := source.Page(), source.Shell(fillNoise+"; "+sumNoise, nil)
	testenv.Value(source.Publish("lazy/base"))(t)
	source.Remove()

	link.Hold(isForTheRest)
	clone := r.Create("lazy-clone", "node-2", rig.WithShell("192Mi"), rig.CloneOf("lazy/base"))
	clone.WantPage(token)
	testenv.Value(r.ManifestRequest(http.MethodDelete, "lazy/base", "latest"))(t)
	r.CollectGarbage()
	clone.Annotate(lab.SleepAnnotation, "1s")
	child := r.Create("lazy-child", "node-2", rig.WithShell("192Mi"), rig.CloneOf("lazy/base"), rig.ForkOf(clone))
	child.Await("creating", "")
	if !snapshot.IsPartial(dataDir(clone)) {
		t.Fatal("the clone has waited for all of its template")
	}
	link.Hold(nil)
	clone.AwaitSleep()
	for _, g := range []*rig.Guest{clone, child} {
		if got := g.Shell(sumNoise, nil); got != want {
			t.Errorf("the files were\n%s and those of %s are\n%s", want, g.Pod.Name, got)
		}
	}
	clone.AwaitEvent(corev1.EventTypeNormal, "PulledWhole")
}

func TestALazyPullThatIsTurnedOffSaysSoAndFreedMemoryIsNotPushed(t *testing.T) {
	r := rig.New(t)
	r.RestartNode("node-1", "--lazy-pull=false")
	g := r.Create("freed", "node-1", rig.WithShell("256Mi"))
	token, data := g.Page(), dataDir(g)
	g.Hibernate()
	testenv.Must(t, os.RemoveAll(data))
	g.Wake()
	g.WantPage(token)
	g.AwaitEvent(corev1.EventTypeNormal, "PullingWhole")
	if idle := r.Increase(g.Hibernate, rig.ReadBytes, rig.LogicalBytes); idle[0] > idle[1]/8 {
		t.Errorf("an idle guest's hibernation has read %.0f of %.0f bytes", idle[0], idle[1])
	}

	const noise = 64 * rig.MiB
	g.Wake()
	g.Shell(fmt.Sprintf("head -c %d /dev/urandom >/ram/noise", noise), nil)
	hypervisor := r.PID(filepath.Join(g.VMDir(), "run"))
	full := anonymousBytes(t, hypervisor)
	g.Shell("rm /ram/noise", nil)
	testenv.Eventually(t, func() error {
		return rig.Same("the host has the memory back", anonymousBytes(t, hypervisor) < full-noise*3/4, true)
	})
	if sent := r.Increase(g.Hibernate, rig.PushedBytes)[0]; sent > noise/4 {
		t.Errorf("%.0f bytes were sent for memory that the guest had freed", sent)
	}
	if !testenv.Value(snapshot.Verify(r.Ctx, data, nil))(t) {
		t.Error("the snapshot has no index to compare with a full read")
	}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func anonymousBytes(t *testing.T, pid int) uint64 {
	return testenv.Value(testenv.Value(procfs.NewProc(pid))(t).NewStatus())(t).RssAnon
}
