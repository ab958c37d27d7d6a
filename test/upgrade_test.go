package test

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

// The nodes of the upgrade test run on the hosts of node-1 and node-2. They have names and
// state directories of their own, so that the old programs meet nothing that today's have stored.
const upgraded1, upgraded2 = "upgraded-1", "upgraded-2"

var upgradedOn = map[string]string{"node-1": upgraded1, "node-2": upgraded2}

// runUpgradedNodes replaces the daemon on each host with the one in the given directory.
func (r *rig) runUpgradedNodes(programs string) {
	r.Helper()
	for _, host := range nodes {
		line := []string{"node", "start", host, "--programs=" + programs, "--", "--node-name=" + upgradedOn[host], "--state-dir=" + r.dir.StateDir(upgradedOn[host])}
		if !onCloudHypervisor() {
			line = append(line, "--accelerator=tcg") // A new state directory would repeat the slow test of KVM.
		}
		r.run("torpor-lab", "node", "stop", host)
		r.run("torpor-lab", line...)

		running := testenv.Value(os.Stat("/proc/" + strconv.Itoa(r.pid(filepath.Join(string(r.dir), host))) + "/exe"))(r)
		if !os.SameFile(running, testenv.Value(os.Stat(filepath.Join(programs, "torpor")))(r)) {
			r.Fatalf("%s does not run the torpor in %s", host, programs)
		}
	}
}

func (r *rig) removeUpgradedNodes() {
	for _, host := range nodes {
		r.run("torpor-lab", "node", "stop", host)
		r.output("delete", "node", upgradedOn[host], "--ignore-not-found")
		testenv.Must(r, os.RemoveAll(r.dir.StateDir(upgradedOn[host])))
		r.run("torpor-lab", "node", "start", host)
	}
}

// store puts a text in the guest's memory and on its disk. The disk is written and read past
// the guest's page cache, so that its memory cannot stand in for a disk that was lost.
func (g *guest) store(text string) {
	g.Helper()
	g.page()
	g.sh("printf " + text + " | tee /dev/shm/www/index.html | dd of=/stored bs=4k conv=sync,fsync oflag=direct")
}

func (g *guest) wantStored(text string) {
	g.Helper()
	g.wantPage(text)
	g.wantSh(`dd if=/stored bs=4k iflag=direct 2>/dev/null | tr -d '\0'`, text)
	testenv.Must(g, same("the restarts of "+g.pod.Name, g.container().RestartCount, 0))
}

// This test must pass in every release, so it checks only what users see, and no stored format.
func TestUpgradeTakesOverTheVMsOfTheOldestRelease(t *testing.T) {
	r := newRig(t)
	release := testenv.OldestRelease(t)
	r.Cleanup(r.removeUpgradedNodes)
	r.runUpgradedNodes(release)

	create := func(name, node string) *guest {
		return r.create("upgrade-"+name, node, r.with("terminationGracePeriodSeconds: 1"), r.withContainer("resources: {limits: {memory: 128Mi}}"))
	}
	var histories []*history
	guests := map[string]*guest{}
	for _, name := range []string{"running", "sleeping", "hibernated", "kept", "moved", "released"} {
		histories = append(histories, r.record(named("upgrade-"+name)))
		guests[name] = create(name, upgraded1)
	}
	running, sleeping, hibernated, kept, released := guests["running"], guests["sleeping"], guests["hibernated"], guests["kept"], guests["released"]

	// Each guest gets an older snapshot in the registry, which must never be taken for its newest state.
	for _, g := range guests {
		g.store("outdated")
		g.annotate(lab.HibernateAnnotation, "true")
	}
	for name, g := range guests {
		g.await("hibernated", "")
		if name != "moved" {
			g.wake()
		}
	}
	guests["moved"].remove()
	guests["moved"] = create("moved", upgraded2)
	moved := guests["moved"]
	moved.wantStored("outdated")
	for name, g := range guests {
		g.store(name)
	}

	sleeping.annotate(lab.SleepAnnotation, "1s")
	kept.evict()
	hibernated.hibernate()
	released.hibernate()
	released.remove()
	kept.awaitGone()
	sleeping.awaitSleep()
	testenv.Eventually(t, func() error {
		return same("the VMs on "+upgraded1+", which the moved and the released one have left", len(testenv.Value(os.ReadDir(r.dir.StateDir(upgraded1)+"/vms"))(t)), 4)
	})
	addresses := map[*guest]string{running: running.pod.Status.PodIP, sleeping: sleeping.pod.Status.PodIP, moved: moved.pod.Status.PodIP}

	r.runUpgradedNodes(filepath.Dir(testenv.Program("torpor")))

	// The upgrade itself starts, stops and wakes nothing.
	r.awaitMetric("node-1", "torpor_vms_asleep", 1)
	r.awaitMetric("node-1", `torpor_vms{state="hibernated"}`, 1)
	testenv.Eventually(t, func() error {
		return same("the kept VM is listed as unclaimed", slices.Contains(r.kept(upgraded1), kept.vmName()), true)
	})
	testenv.Must(t, same("hypervisors", r.hypervisors(), 2))

	sleeping.wantFirstTry("sleeping")
	hibernated.wake()
	guests["kept"], guests["released"] = create("kept", upgraded1), create("released", upgraded2)
	for name, g := range guests {
		g.wantStored(name)
	}
	for g, address := range addresses {
		testenv.Must(t, same("the address of "+g.pod.Name, g.pod.Status.PodIP, address))
	}

	// These two were started by the old daemon, and have the old agent inside. They swap nodes.
	for _, g := range []*guest{running, moved} {
		g.store("newer-" + g.pod.Name)
		g.hibernate()
		g.remove()
	}
	for _, g := range []*guest{create("running", upgraded2), create("moved", upgraded1)} {
		g.wantStored("newer-" + g.pod.Name)
	}

	for _, seen := range histories {
		seen.wantNever(r, "failed", isFailed)
	}
}
