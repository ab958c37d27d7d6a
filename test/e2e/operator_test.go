package e2e

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// runOperatorFlows takes an operator through everything that it does. In the last flow, a DHCP lease is delayed by late.
func runOperatorFlows(t *testing.T, o operator, late time.Duration) {
	r := rig.New(t)
	for node, class := range map[string]string{"node-1": "first", "node-2": "second"} {
		r.RestartNode(node, "--qemu-stands-in", "--snapshot-cpu-class="+class, fmt.Sprint("--address-warning=", late/4))
	}
	r.PublishTemplate()
	all := map[string]func(*rig.Rig, operator){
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
				all[name](rig.New(t), o)
			})
		}
	})
	t.Run("a late lease", func(t *testing.T) { waitOutALateLease(rig.New(t), o, late) })
}

// running waits until the set's status has the id and address of each of its guests.
func (s *set) running() {
	s.Helper()
	testenv.Eventually(s, func() error {
		status := s.await("Running")
		for _, vm := range slices.Concat(status.Agents, status.Toolboxes) {
			if has := s.Existing(vm.PodName).Pod.Annotations; vm.IP == "" || vm.IP != has[rig.IPAnnotation] || vm.VMID != has[rig.IDAnnotation] {
				return fmt.Errorf("the set's status has %+v, and the pod %v", vm, has)
			}
		}
		return rig.Same("the number of VMs", fmt.Sprint(len(status.Agents), len(status.Toolboxes)), fmt.Sprint(1+s.spec.Agent.Replicas, len(s.spec.Toolboxes)))
	})
}

func runSuspendAndWake(r *rig.Rig, o operator) {
	s := newSet(r, o, "solo", setSpec{SnapshotPolicy: "never", Agent: vmSpec{Mode: "run", Image: os.Getenv("LAB_IMAGE"), Storage: "1Gi", ProbePort: 80}})
	s.running()
	main := s.pod("0")
	token := main.Page()
	main.WantSh("cat /sys/block/vda/size", fmt.Sprint(rig.GiB/512))
	s.suspend()

	// An edit that changes no pod still raises the generation, which the hibernated pod must echo.
	s.edit(func(spec *setSpec) {
		spec.Toolboxes = []vmSpec{{Name: "ext", Mode: "static", StaticIP: "192.0.2.9", StaticVMID: "ext"}}
	})
	s.await("Suspended")
	s.unsuspend()
	s.running()
	main.WantPage(token)
	if !r.HasTag("solo-0", "hibernate") || s.CountPods("solo-0") != 1 {
		r.Error("the tag is gone, or the pod was replaced")
	}

	// An edit of the main pod replaces its VM, which is Ready only once its probe port is open.
	s.edit(func(spec *setSpec) {
		spec.Agent.Mode = "clone"
		spec.Agent.Image = rig.Template
		spec.Agent.ProbePort = 81
	})
	main = main.Replacement()
	main.Await("creating", "readiness probe failed")
	s.await("Pending")
	main.Sh("httpd -p 81")
	s.running()
	s.delete()
	if r.HasTag("solo-0", "hibernate") || r.HasTag("solo-0", "latest") {
		r.Error("a tag outlasts its set")
	}
}

func cloneForksAndToolboxes(r *rig.Rig, o operator) {
	s := newSet(r, o, "team", setSpec{SnapshotPolicy: "main-only", Agent: vmSpec{Image: rig.Template}})
	s.running()
	main := s.pod("0")
	main.WantPage(rig.TemplatePage)
	memory := main.Remember("main")
	s.edit(func(spec *setSpec) {
		spec.Agent.Replicas = 2
		spec.Toolboxes = []vmSpec{{Name: "db", Image: os.Getenv("LAB_IMAGE")}, {Name: "win", Mode: "static", OS: "windows", StaticIP: "192.0.2.7", StaticVMID: "ext-1"}}
	})
	s.running()
	one := s.pod("1")
	two := s.pod("2")
	db := s.pod("db")
	static := s.pod("win")
	r.WantDistinct(main, one, two)
	pages := map[*rig.Guest]string{main: memory, one: memory, two: two.Remember("two"), db: db.Page()}

	s.suspend()
	static.Until("ready as it was", func() bool {
		return static.IsReady() && static.Pod.Annotations[rig.ObservedAnnotation] == static.Pod.Annotations[rig.GenerationAnnotation]
	})
	s.unsuspend()
	s.running()
	for g, page := range pages {
		g.WantPage(page)
	}
	s.WantNever(r, "changed", func(p *corev1.Pod) bool {
		return p.Name == "team-win" && (p.Annotations[rig.IDAnnotation] != "ext-1" || p.Annotations[rig.IPAnnotation] != "192.0.2.7" || p.UID != static.Pod.UID)
	})
	s.delete()
	for name, want := range map[string]bool{"team-0": true, "team-1": false, "team-db": false} {
		if r.HasTag(name, "latest") != want || r.HasTag(name, "hibernate") {
			r.Errorf("%s has the wrong tags", name)
		}
	}
}

func releaseAndWake(r *rig.Rig, o operator) {
	s := newSet(r, o, "seat", setSpec{HibernatePolicy: "release", SnapshotPolicy: "never", Agent: vmSpec{Image: rig.Template}})
	s.running()
	main := s.pod("0")
	memory := main.Remember("seat")
	s.suspend()
	main.AwaitGone()
	s.unsuspend()
	s.running()
	main = main.Replacement()
	main.WantPage(memory)
	if main.Pod.Annotations[rig.RestoreAnnotation] != "true" || !slices.Contains(o.phases("seat"), "Waking") {
		r.Errorf("the set went through %q to %v", o.phases("seat"), main.Pod.Annotations)
	}
	r.AwaitUntagged("seat-0")

	// Waking with another image fails but keeps the VM, and going back to the old image wakes it.
	memory = main.Remember("again")
	s.suspend()
	main.AwaitGone()
	s.fails = true
	s.edit(func(spec *setSpec) { spec.Suspend, spec.Agent.Image = false, "base:v2" })
	s.await("Failed")
	main = main.Replacement()
	main.Await("failed", `made from the image "`+rig.Template+`"`)
	s.edit(func(spec *setSpec) { spec.Agent.Image = rig.Template })
	s.running()
	main.Replacement().WantPage(memory)
}

func pinAndMigrate(r *rig.Rig, o operator) {
	s := newSet(r, o, "mig", setSpec{NodeName: "node-1", SnapshotPolicy: "never", Agent: vmSpec{Image: rig.Template, Replicas: 1}})
	s.running()
	main, sub := s.pod("0"), s.pod("1")
	memory := main.Remember("pinned")
	s.suspend()
	s.unsuspend()
	s.running()
	main.WantPage(memory)
	r.AwaitUntagged("mig-0")

	memory = main.Remember("moved")
	s.edit(func(spec *setSpec) { spec.NodeName = "node-2" })
	main = main.Replacement()
	s.running()
	main.WantPage(memory)
	r.AwaitUntagged("mig-0")
	sub.WantPage(rig.TemplatePage)
	if !strings.HasPrefix(main.Pod.Status.PodIP, "10.201.2.") || sub.Pod.Spec.NodeName != "node-1" || s.CountPods("mig-1") != 1 {
		r.Errorf("the main has %s, and the sub-agent is on %s", main.Pod.Status.PodIP, sub.Pod.Spec.NodeName)
	}
}

func hibernateByResource(r *rig.Rig, o operator) {
	s := newSet(r, o, "ch", setSpec{SnapshotPolicy: "never", Agent: vmSpec{Image: rig.Template}})
	s.running()
	main := s.pod("0")
	memory := main.Remember("first")
	s.awaitHibernation(main, "Hibernate", "Hibernated")
	s.awaitHibernation(main, "Wake", "Active")
	main.WantPage(memory)
	if r.HasTag("ch-0", "hibernate") {
		r.Error("the tag outlasts the wake")
	}

	// Deleting the resource takes the registry's copy with it.
	memory = main.Remember("second")
	s.awaitHibernation(main, "Hibernate", "Hibernated")
	s.awaitHibernation(main, "", "Gone")
	main.WantPage(memory)

	s.awaitHibernation(main, "Hibernate", "Hibernated")
	main.Delete()
	main = main.Replacement()
	main.Await("hibernated", "")
	s.awaitHibernation(main, "Wake", "Active")
	main.WantPage(memory)
	s.awaitHibernation(main, "", "Gone")
}

func beBornSuspended(r *rig.Rig, o operator) {
	s := newSet(r, o, "born", setSpec{Suspend: true, SnapshotPolicy: "never", Agent: vmSpec{Image: rig.Template}})
	s.await("Suspended")
	s.unsuspend()
	s.running()
	main := s.pod("0")
	main.WantPage(rig.TemplatePage)
	r.WantDistinct(main)

	memory := main.Remember("born")
	s.suspend()
	main.Delete()
	main = main.Replacement()
	main.Await("hibernated", "")
	s.await("Suspended")
	s.unsuspend()
	s.running()
	main.WantPage(memory)
}

func followSnapshotPolicies(r *rig.Rig, o operator) {
	s := newSet(r, o, "kept", setSpec{Agent: vmSpec{Image: rig.Template, Replicas: 1}})
	s.running()
	memory := s.pod("1").Remember("sub")
	s.delete()

	heir := newSet(r, o, "heir", setSpec{Agent: vmSpec{Image: "vk-default-kept-1"}})
	heir.running()
	main := heir.pod("0")
	main.WantPage(memory)
	memory = main.Remember("hibernated")
	heir.suspend()
	heir.delete()
	if !r.HasTag("kept-0", "latest") || r.HasTag("heir-0", "hibernate") {
		r.Error("the tags are wrong")
	}
	r.Create("last", "node-2", rig.CloneOf("vk-default-heir-0:latest")).WantPage(memory)
}

func selectAClass(r *rig.Rig, o operator) {
	s := newSet(r, o, "class", setSpec{Class: "second", SnapshotPolicy: "never", Agent: vmSpec{Image: rig.Template, Replicas: 1, ForcePull: true}})
	s.running()
	if main := s.pod("0"); main.Pod.Spec.NodeName != "node-2" || main.Page() != rig.TemplatePage {
		r.Errorf("the main is on %s", main.Pod.Spec.NodeName)
	}
	r.Create("misplaced", "node-1", r.WithSpec("{nodeName: node-1, nodeSelector: {cocoonstack.io/snapshot-cpu-class: second}}")).Await("failed", `the node's is "first"`)
}

func failTheMain(r *rig.Rig, o operator) {
	s := newSet(r, o, "mac", setSpec{SnapshotPolicy: "never", Agent: vmSpec{Image: rig.Template, OS: "macos"}})
	s.fails = true
	s.await("Failed")
	s.pod("0").Await("failed", "macos, which Torpor does not run")
	s.edit(func(spec *setSpec) { spec.Agent.OS = "linux" })
	s.running()
}

func failTheOthers(r *rig.Rig, o operator) {
	foreign := testenv.PushCocoonSnapshot(r, os.Getenv("OCI_REGISTRY")+"/vk-default-broken-1:hibernate")
	s := newSet(r, o, "broken", setSpec{SnapshotPolicy: "never", Agent: vmSpec{Image: rig.Template}, Toolboxes: []vmSpec{{Name: "mac", Image: "any", OS: "macos"}}})
	s.fails = true
	s.pod("mac").Replacement().Replacement()
	s.edit(func(spec *setSpec) { spec.Toolboxes, spec.Agent.Replicas = nil, 1 })
	sub := s.pod("1")
	sub.Until("given up", func() bool { return sub.Pod.Annotations[rig.DeadLetterAnnotation] == "true" })
	sub.Await("failed", "vk-cocoon's format")
	if s.CountPods("broken-1") != 5 {
		r.Errorf("the sub-agent had %d pods", s.CountPods("broken-1"))
	}
	s.pod("0").WantPage(rig.TemplatePage)
	foreign.WantUnchanged()
}

func waitOutALateLease(r *rig.Rig, o operator, late time.Duration) {
	restoreDHCP, due := r.Fault("dhcp"), time.Now().Add(late)
	s := newSet(r, o, "late", setSpec{SnapshotPolicy: "never", Agent: vmSpec{Mode: "run", Image: os.Getenv("LAB_IMAGE")}})
	main := s.pod("0")
	main.AwaitEvent(corev1.EventTypeWarning, "AddressOverdue")
	main.Await("creating", "DHCP lease")
	s.suspend()
	s.unsuspend()
	s.await("Pending")
	time.Sleep(time.Until(due)) // The test is about the delay itself.
	main.Await("creating", "DHCP lease")

	restoreDHCP()
	s.running()
	main.Page()
	if s.CountPods("late-0") != 1 || main.Container().RestartCount != 0 {
		r.Error("the VM did not outlast the wait")
	}
	r.Logf("the set went through %q", o.phases("late"))
}
