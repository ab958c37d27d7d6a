package test

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/test/testenv"
)

// flows takes an operator through all that it does, with a lease that is so late at the end.
func flows(t *testing.T, o operator, late time.Duration) {
	r := newRig(t)
	for node, class := range map[string]string{"node-1": "first", "node-2": "second"} {
		r.restartWith(node, "--qemu-stands-in", "--snapshot-cpu-class="+class, fmt.Sprint("--address-warning=", late/4))
	}
	r.publishBase()
	all := map[string]func(*rig, operator){
		"run, suspend and wake":           runSuspendAndWake,
		"clone, forks and toolboxes":      cloneForksAndToolboxes,
		"release":                         releaseAndWake,
		"a pinned wake and a migration":   pinAndMigrate,
		"CocoonHibernation":               hibernateByResource,
		"born suspended":                  beBornSuspended,
		"snapshot policies":               followSnapshotPolicies,
		"CPU class and force-pull":        selectAClass,
		"a main that fails":               failTheMain,
		"a sub-agent and toolbox that do": failTheOthers,
	}
	t.Run("all", func(t *testing.T) {
		for _, name := range slices.Sorted(maps.Keys(all)) {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				all[name](newRig(t), o)
			})
		}
	})
	t.Run("a late lease", func(t *testing.T) { waitOutALateLease(newRig(t), o, late) })
}

// running waits until the set's status has the id and address of each of its guests.
func (s *set) running() {
	s.Helper()
	testenv.Eventually(s, func() error {
		status := s.await("Running")
		for _, vm := range slices.Concat(status.Agents, status.Toolboxes) {
			if has := s.existing(vm.PodName).pod.Annotations; vm.IP == "" || vm.IP != has[ipAnnotation] || vm.VMID != has[idAnnotation] {
				return fmt.Errorf("the set's status has %+v, and the pod %v", vm, has)
			}
		}
		return same("the number of VMs", fmt.Sprint(len(status.Agents), len(status.Toolboxes)), fmt.Sprint(1+s.spec.Agent.Replicas, len(s.spec.Toolboxes)))
	})
}

func runSuspendAndWake(r *rig, o operator) {
	s := r.newSet(o, "solo", setSpec{SnapshotPolicy: "never", Agent: vmSpec{Mode: "run", Image: os.Getenv("LAB_IMAGE"), Storage: "1Gi", ProbePort: 80}})
	s.running()
	main := s.pod("0")
	token := main.page()
	main.wantSh("cat /sys/block/vda/size", fmt.Sprint(gib/512))
	s.suspend()

	// An edit that touches no pod still has a generation.
	s.edit(func(spec *setSpec) {
		spec.Toolboxes = []vmSpec{{Name: "ext", Mode: "static", StaticIP: "192.0.2.9", StaticVMID: "ext"}}
	})
	s.await("Suspended")
	s.unsuspend()
	s.running()
	if main.wantPage(token); !r.hasTag("solo-0", "hibernate") || s.uids("solo-0") != 1 {
		r.Error("the tag is gone, or the pod was replaced")
	}

	// One that touches the main replaces the VM, which is Ready only once its port is open.
	s.edit(func(spec *setSpec) { spec.Agent.Mode, spec.Agent.Image, spec.Agent.ProbePort = "clone", template, 81 })
	main = main.successor()
	main.await("creating", "readiness probe failed")
	s.await("Pending")
	main.sh("httpd -p 81")
	s.running()
	if s.delete(); r.hasTag("solo-0", "hibernate") || r.hasTag("solo-0", "latest") {
		r.Error("a tag outlasts its set")
	}
}

func cloneForksAndToolboxes(r *rig, o operator) {
	s := r.newSet(o, "team", setSpec{SnapshotPolicy: "main-only", Agent: vmSpec{Image: template}})
	s.running()
	main := s.pod("0")
	main.wantPage(inTemplate)
	memory := main.remember("main")
	s.edit(func(spec *setSpec) {
		spec.Agent.Replicas = 2
		spec.Toolboxes = []vmSpec{{Name: "db", Image: os.Getenv("LAB_IMAGE")}, {Name: "win", Mode: "static", OS: "windows", StaticIP: "192.0.2.7", StaticVMID: "ext-1"}}
	})
	s.running()
	one, two, db, static := s.pod("1"), s.pod("2"), s.pod("db"), s.pod("win")
	r.wantDistinct(main, one, two)
	pages := map[*guest]string{main: memory, one: memory, two: two.remember("two"), db: db.page()}

	s.suspend()
	static.until("ready as it was", func() bool {
		return static.isReady() && static.pod.Annotations[observedAnnotation] == static.pod.Annotations[generationAnnotation]
	})
	s.unsuspend()
	s.running()
	for g, page := range pages {
		g.wantPage(page)
	}
	s.wantNever(r, "changed", func(p *corev1.Pod) bool {
		return p.Name == "team-win" && (p.Annotations[idAnnotation] != "ext-1" || p.Annotations[ipAnnotation] != "192.0.2.7" || p.UID != static.pod.UID)
	})
	s.delete()
	for name, want := range map[string]bool{"team-0": true, "team-1": false, "team-db": false} {
		if r.hasTag(name, "latest") != want || r.hasTag(name, "hibernate") {
			r.Errorf("%s has the wrong tags", name)
		}
	}
}

func releaseAndWake(r *rig, o operator) {
	s := r.newSet(o, "seat", setSpec{HibernatePolicy: "release", SnapshotPolicy: "never", Agent: vmSpec{Image: template}})
	s.running()
	main := s.pod("0")
	memory := main.remember("seat")
	s.suspend()
	main.awaitGone()
	s.unsuspend()
	s.running()
	main = main.successor()
	if main.wantPage(memory); main.pod.Annotations[restoreAnnotation] != "true" || !slices.Contains(o.phases("seat"), "Waking") {
		r.Errorf("the set went through %q to %v", o.phases("seat"), main.pod.Annotations)
	}
	r.awaitUntagged("seat-0")

	// A new image does not cost the VM, and the old one brings it back.
	memory = main.remember("again")
	s.suspend()
	main.awaitGone()
	s.fails = true
	s.edit(func(spec *setSpec) { spec.Suspend, spec.Agent.Image = false, "base:v2" })
	s.await("Failed")
	main = main.successor()
	main.await("failed", `made from the image "`+template+`"`)
	s.edit(func(spec *setSpec) { spec.Agent.Image = template })
	s.running()
	main.successor().wantPage(memory)
}

func pinAndMigrate(r *rig, o operator) {
	s := r.newSet(o, "mig", setSpec{NodeName: "node-1", SnapshotPolicy: "never", Agent: vmSpec{Image: template, Replicas: 1}})
	s.running()
	main, sub := s.pod("0"), s.pod("1")
	memory := main.remember("pinned")
	s.suspend()
	s.unsuspend()
	s.running()
	main.wantPage(memory)
	r.awaitUntagged("mig-0")

	memory = main.remember("moved")
	s.edit(func(spec *setSpec) { spec.NodeName = "node-2" })
	main = main.successor()
	s.running()
	main.wantPage(memory)
	r.awaitUntagged("mig-0")
	if sub.wantPage(inTemplate); !strings.HasPrefix(main.pod.Status.PodIP, "10.201.2.") || sub.pod.Spec.NodeName != "node-1" || s.uids("mig-1") != 1 {
		r.Errorf("the main has %s, and the sub-agent is on %s", main.pod.Status.PodIP, sub.pod.Spec.NodeName)
	}
}

func hibernateByResource(r *rig, o operator) {
	s := r.newSet(o, "ch", setSpec{SnapshotPolicy: "never", Agent: vmSpec{Image: template}})
	s.running()
	main := s.pod("0")
	memory := main.remember("first")
	s.awaitHibernation(main, "Hibernate", "Hibernated")
	s.awaitHibernation(main, "Wake", "Active")
	if main.wantPage(memory); r.hasTag("ch-0", "hibernate") {
		r.Error("the tag outlasts the wake")
	}

	// Deleting the resource takes the registry's copy with it.
	memory = main.remember("second")
	s.awaitHibernation(main, "Hibernate", "Hibernated")
	s.awaitHibernation(main, "", "Gone")
	main.wantPage(memory)

	s.awaitHibernation(main, "Hibernate", "Hibernated")
	main.deleteAndGoOn()
	main = main.successor()
	main.await("hibernated", "")
	s.awaitHibernation(main, "Wake", "Active")
	main.wantPage(memory)
	s.awaitHibernation(main, "", "Gone")
}

func beBornSuspended(r *rig, o operator) {
	s := r.newSet(o, "born", setSpec{Suspend: true, SnapshotPolicy: "never", Agent: vmSpec{Image: template}})
	s.await("Suspended")
	s.unsuspend()
	s.running()
	main := s.pod("0")
	main.wantPage(inTemplate)
	r.wantDistinct(main)

	memory := main.remember("born")
	s.suspend()
	main.deleteAndGoOn()
	main = main.successor()
	main.await("hibernated", "")
	s.await("Suspended")
	s.unsuspend()
	s.running()
	main.wantPage(memory)
}

func followSnapshotPolicies(r *rig, o operator) {
	s := r.newSet(o, "kept", setSpec{Agent: vmSpec{Image: template, Replicas: 1}})
	s.running()
	memory := s.pod("1").remember("sub")
	s.delete()

	heir := r.newSet(o, "heir", setSpec{Agent: vmSpec{Image: "vk-default-kept-1"}})
	heir.running()
	main := heir.pod("0")
	main.wantPage(memory)
	memory = main.remember("hibernated")
	heir.suspend()
	if heir.delete(); !r.hasTag("kept-0", "latest") || r.hasTag("heir-0", "hibernate") {
		r.Error("the tags are wrong")
	}
	r.create("last", "node-2", cloneOf("vk-default-heir-0:latest")).wantPage(memory)
}

func selectAClass(r *rig, o operator) {
	s := r.newSet(o, "class", setSpec{Class: "second", SnapshotPolicy: "never", Agent: vmSpec{Image: template, Replicas: 1, ForcePull: true}})
	s.running()
	if main := s.pod("0"); main.pod.Spec.NodeName != "node-2" || main.page() != inTemplate {
		r.Errorf("the main is on %s", main.pod.Spec.NodeName)
	}
	r.create("misplaced", "node-1", r.with("{nodeName: node-1, nodeSelector: {cocoonstack.io/snapshot-cpu-class: second}}")).await("failed", `the node's is "first"`)
}

func failTheMain(r *rig, o operator) {
	s := r.newSet(o, "mac", setSpec{SnapshotPolicy: "never", Agent: vmSpec{Image: template, OS: "macos"}})
	s.fails = true
	s.await("Failed")
	s.pod("0").await("failed", "macos, which Torpor does not run")
	s.edit(func(spec *setSpec) { spec.Agent.OS = "linux" })
	s.running()
}

func failTheOthers(r *rig, o operator) {
	foreign := testenv.PushCocoonSnapshot(r, os.Getenv("OCI_REGISTRY")+"/vk-default-broken-1:hibernate")
	s := r.newSet(o, "broken", setSpec{SnapshotPolicy: "never", Agent: vmSpec{Image: template}, Toolboxes: []vmSpec{{Name: "mac", Image: "any", OS: "macos"}}})
	s.fails = true
	s.pod("mac").successor().successor()
	s.edit(func(spec *setSpec) { spec.Toolboxes, spec.Agent.Replicas = nil, 1 })
	sub := s.pod("1")
	sub.until("given up", func() bool { return sub.pod.Annotations[deadLetterAnnotation] == "true" })
	if sub.await("failed", "vk-cocoon's format"); s.uids("broken-1") != 5 {
		r.Errorf("the sub-agent had %d pods", s.uids("broken-1"))
	}
	s.pod("0").wantPage(inTemplate)
	foreign.WantUnchanged()
}

func waitOutALateLease(r *rig, o operator, late time.Duration) {
	restoreDHCP, due := r.fault("dhcp"), time.Now().Add(late)
	s := r.newSet(o, "late", setSpec{SnapshotPolicy: "never", Agent: vmSpec{Mode: "run", Image: os.Getenv("LAB_IMAGE")}})
	main := s.pod("0")
	main.awaitEvent(corev1.EventTypeWarning, "AddressOverdue")
	main.await("creating", "DHCP lease")
	s.suspend()
	s.unsuspend()
	s.await("Pending")
	time.Sleep(time.Until(due)) // The lateness is what is tested.
	main.await("creating", "DHCP lease")

	restoreDHCP()
	s.running()
	if main.page(); s.uids("late-0") != 1 || main.container().RestartCount != 0 {
		r.Error("the VM did not outlast the wait")
	}
	r.Logf("the set went through %q", o.phases("late"))
}
