package e2e

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm/vmproc/jail"
)

// The nodes of the upgrade test run on the hosts of node-1 and node-2. They have names and
// state directories of their own, so that the old programs meet nothing that today's have stored.
const upgraded1, upgraded2 = "upgraded-1", "upgraded-2"

var upgradedOn = map[string]string{"node-1": upgraded1, "node-2": upgraded2}

// runUpgradedNodes replaces the daemon on each host with the one in the given directory.
func runUpgradedNodes(r *rig.Rig, programs string, kubeconfig func(node string) string) {
	r.Helper()
	for _, host := range rig.Nodes {
		r.RunPrograms(host, upgradedOn[host], programs, kubeconfig(upgradedOn[host]))
	}
}

func removeUpgradedNodes(r *rig.Rig) {
	for _, host := range rig.Nodes {
		r.RestoreHost(host, upgradedOn[host])
	}
}

// storeText puts a text in the guest's memory and on its disk. The disk is written and read past
// the guest's page cache, so that its memory cannot stand in for a disk that was lost.
func storeText(g *rig.Guest, text string) {
	g.Helper()
	g.Page()
	g.Sh("printf " + text + " | tee /dev/shm/www/index.html | dd of=/stored bs=4k conv=sync,fsync oflag=direct")
}

func wantStored(g *rig.Guest, text string) {
	g.Helper()
	g.WantPage(text)
	g.WantSh(`dd if=/stored bs=4k iflag=direct 2>/dev/null | tr -d '\0'`, text)
	testenv.Must(g, rig.Same("the restarts of "+g.Pod.Name, g.Container().RestartCount, 0))
}

// This test must pass in every release, so it checks only what users see, and no stored format.
func TestUpgradeTakesOverTheVMsOfTheOldestRelease(t *testing.T) {
	r := rig.New(t)
	release := testenv.OldestRelease(t)
	shared, keys := r.SharedCredentials(), r.ClusterKeys()
	asBefore := func(string) string { return shared }
	r.Cleanup(func() {
		r.SetClusterKeys(keys)
		removeUpgradedNodes(r)
	})
	runUpgradedNodes(r, release, asBefore)
	// The cluster of that release has never had a key.
	r.MustKubectl("delete", "secret", rig.KeysSecret, "--namespace=torpor-vms")
	r.MustKubectl("delete", "configmap", rig.KeysSecret, "--namespace=kube-system")

	create := func(name, node string, edits ...func(*corev1.Pod)) *rig.Guest {
		return r.Create("upgrade-"+name, node, append(edits, r.WithSpec("terminationGracePeriodSeconds: 1"), r.WithContainer("resources: {limits: {memory: 128Mi}}"))...)
	}
	var histories []*rig.History
	guests := map[string]*rig.Guest{}
	for _, name := range []string{"running", "sleeping", "hibernated", "kept", "moved", "released"} {
		histories = append(histories, r.Record(rig.Named("upgrade-"+name)))
		guests[name] = create(name, upgraded1)
	}
	running := guests["running"]
	sleeping := guests["sleeping"]
	hibernated := guests["hibernated"]
	kept := guests["kept"]
	released := guests["released"]

	// Each guest gets an older snapshot in the registry, which must never be taken for its newest state.
	for _, g := range guests {
		storeText(g, "outdated")
		g.Annotate(lab.HibernateAnnotation, "true")
	}
	for name, g := range guests {
		g.Await("hibernated", "")
		if name != "moved" {
			g.Wake()
		}
	}
	guests["moved"].Remove()
	guests["moved"] = create("moved", upgraded2)
	moved := guests["moved"]
	wantStored(moved, "outdated")
	for name, g := range guests {
		storeText(g, name)
	}

	sleeping.Annotate(lab.SleepAnnotation, "1s")
	kept.Evict()
	hibernated.Hibernate()
	released.Hibernate()
	released.Remove()
	kept.AwaitGone()
	sleeping.AwaitSleep()
	testenv.Eventually(t, func() error {
		return rig.Same("the VMs on "+upgraded1+", which the moved and the released one have left", len(testenv.Value(os.ReadDir(r.Lab.StateDir(upgraded1)+"/vms"))(t)), 4)
	})
	addresses := map[*rig.Guest]string{running: running.Pod.Status.PodIP, sleeping: sleeping.Pod.Status.PodIP, moved: moved.Pod.Status.PodIP}

	// No step of the upgrade has been taken but applying the manifests.
	today := filepath.Dir(testenv.Program("torpor"))
	t.Setenv("TORPOR_INSECURE_REGISTRIES", "another.invalid")
	runUpgradedNodes(r, today, asBefore)

	// The upgrade itself starts, stops and wakes nothing.
	r.AwaitMetric("node-1", "torpor_vms_asleep", 1)
	r.AwaitMetric("node-1", `torpor_vms{state="hibernated"}`, 1)
	testenv.Eventually(t, func() error {
		return rig.Same("the kept VM is listed as unclaimed", slices.Contains(r.UnclaimedVMs(upgraded1), kept.VMName()), true)
	})
	testenv.Must(t, rig.Same("hypervisors", r.Hypervisors(), 2))

	sleeping.WantFirstTry("sleeping")
	wantStored(running, "running")
	doctor := func() string {
		said, _ := r.OnNode2("doctor", "--state-dir="+r.Lab.StateDir(upgraded2), "--kubeconfig="+shared, "--subnet=10.201.2.0/24", "--accelerator=tcg",
			"--guest-kernel="+testenv.Value(testenv.Tools(t).Kernel())(t))
		return said
	}
	said := doctor()
	for _, step := range []string{"`torpor kubeconfig " + upgraded2 + "`", "there is no key for snapshots", "TORPOR_INSECURE_REGISTRIES", "hibernate and wake each running pod"} {
		if !strings.Contains(said, step) && (jail.CheckUsers() == nil || !strings.HasPrefix(step, "hibernate")) {
			t.Errorf("the doctor does not say %q:\n%s", step, said)
		}
	}
	// Without a key, a VM that hibernates stays on its node, and wakes from there.
	t.Setenv("TORPOR_INSECURE_REGISTRIES", rig.Registry)
	r.RunPrograms("node-1", upgraded1, today, shared)
	hibernated.Wake()
	wantStored(hibernated, "hibernated")
	hibernated.Annotate(lab.HibernateAnnotation, "true")
	hibernated.Await("hibernating", "there is no key for snapshots")
	hibernated.Wake()

	runUpgradedNodes(r, today, func(node string) string { return r.Admit(node) })
	testenv.Must(t, rig.Same("the key of an earlier snapshot", keyOf(released), "none"))
	guests["kept"] = create("kept", upgraded1)
	guests["released"] = create("released", upgraded2)
	for name, g := range guests {
		wantStored(g, name)
	}
	for g, address := range addresses {
		testenv.Must(t, rig.Same("the address of "+g.Pod.Name, g.Pod.Status.PodIP, address))
	}

	// The old agent does not take a token from a fork whose pod has none, so the node must.
	const countTokenFiles = "ls /var/run/secrets/kubernetes.io/serviceaccount | wc -l"
	fork := create("fork", upgraded1, rig.WithoutToken, rig.ForkOf(running))
	wantStored(fork, "running")
	fork.WantSh(countTokenFiles, "0")
	running.WantSh(countTokenFiles, "3")
	fork.Remove()

	// These two were started by the old daemon, and have the old agent inside. They swap nodes.
	for _, g := range []*rig.Guest{running, moved} {
		storeText(g, "newer-"+g.Pod.Name)
		g.Hibernate()
		testenv.Must(t, rig.Same("its next push is encrypted", keyOf(g) != "none", true))
		g.Remove()
	}
	for _, g := range []*rig.Guest{create("running", upgraded2), create("moved", upgraded1)} {
		wantStored(g, "newer-"+g.Pod.Name)
		testenv.Must(t, rig.Same("its hypervisor has a user of its own", jail.IsUser(userOf(g)), jail.CheckUsers() == nil))
		// The old agent has its log, and must not take a call about another container for one about its own.
		g.Sh("echo noted >/proc/1/fd/1")
		g.AwaitLog("noted")
		r.MustKubectl("debug", g.Pod.Name, "--image="+rig.LabImage, "--container=late", "--profile=general", "--", "true")
		g.Until("explained", func() bool {
			waiting := g.Named("late").State.Waiting
			return waiting != nil && strings.Contains(waiting.Message, "earlier release") && g.IsReady()
		})
		r.WantRefusal("earlier release", "exec", g.Pod.Name, "--container=late", "--", "true")
	}

	for _, seen := range histories {
		seen.WantNever(r, "failed", rig.IsFailed)
	}
}
