package e2e

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

func TestThePluginNeedsOnlyATenantsRights(t *testing.T) {
	r := rig.New(t)
	tenant := r.Tenant("default")
	r.RemoveCheckpointsAtEnd()
	claim := r.CreateClaim("work", "16Mi")
	g := r.Create("studio", "node-1", rig.Hasty, rig.Labelled("team", "design"), claim.At("/claim"))
	setState(g, "original")

	t.Log("a fork has its own volume, on any node")
	applyPolicy(r, "design", "{podSelector: {matchLabels: {team: design}}, policyTypes: [Ingress], ingress: [{}]}")
	tenant.WantRefusal("the NetworkPolicy design selects studio", "fork", "studio", "trial")
	tenant.Do("fork", "studio", "trial", "--count=2", "--labels=team=trial")
	family := []*rig.Guest{g, r.Existing("trial-1"), r.Existing("trial-2")}
	for _, fork := range family[1:] {
		t.Cleanup(rig.Claim{Rig: r, Name: fork.Pod.Name + "-work"}.Remove)
		t.Cleanup(fork.Remove)
		wantState(fork, "original")
		setState(fork, fork.Pod.Name)
	}
	plain := r.Create("plain", "node-1", rig.Hasty)
	token := plain.Page()
	far := r.Create("far", "node-2", rig.Hasty, rig.ForkOf(plain))
	far.WantPage(token)
	r.WantDistinct(append(family, far)...)
	wantState(g, "original")
	testenv.Eventually(t, func() error {
		return rig.Same("checkpoints left", r.MustKubectl("get", "vmcheckpoints", "--output=name"), "")
	})
	plain.Remove()
	far.Remove()

	t.Log("a checkpoint does not wait for a pod that is gone")
	never := r.Create("never", "node-1", rig.WithImage(rig.Registry+"/lab/missing:1"))
	waiting := r.StartKubectl("torpor", "checkpoint", "never", "early")
	testenv.Eventually(t, func() error {
		return rig.Same("it is asked for", r.Kubectl("", "get", "vmcheckpoint", "never.early").Code, 0)
	})
	never.Remove()
	testenv.Must(t, errors.Join(rig.Same("the exit code", waiting.ExitCode(), 1), rig.Same("it is left", r.Kubectl("", "get", "vmcheckpoint", "never.early").Code, 1)))

	t.Log("selectors")
	tenant.WantRefusal("no VM of the namespace default matches", "hibernate", "-l", "team=none")
	tenant.Do("hibernate", "-l", "team=trial")
	for name, want := range map[string]string{"trial-1": "hibernated [node-1] true", "studio": "ready [node-1] false"} {
		v := tenant.VM("vk-default-" + name)
		testenv.Must(t, rig.Same(name, fmt.Sprint(v.State, " ", v.Copies, " ", v.InRegistry), want))
	}
	tenant.Do("wake", "trial-1")
	wantState(family[1], "trial-1")

	t.Log("a reboot keeps the disks")
	tenant.Do("reboot", "trial-2")
	family[2].WantSh("cat /on-disk /claim/on-volume", "trial-2\ntrial-2")
	if family[2].Page() == "trial-2" {
		t.Error("the guest has its old memory")
	}

	t.Log("a VM without a pod is listed until it is removed")
	tenant.WantRefusal("delete the pod first", "rm", "studio")
	tenant.WantRefusal("could not be created again", "move", "studio", "--to=No Node")
	g.Evict()
	g.AwaitGone()
	testenv.Eventually(t, func() error {
		v := tenant.VM("vk-default-studio")
		return rig.Same("the VM", fmt.Sprint(v.State, " ", v.LastPod, " ", v.InRegistry, " ", v.Size != "", " ", v.PushedAt.IsZero()), "saved studio true true false")
	})
	if said := tenant.Do("describe", "studio"); !regexp.MustCompile(`Copies: +node-1,registry`).MatchString(said) {
		t.Error(said)
	}
	completer := filepath.Join(r.ScratchDir(), "kubectl_complete-torpor")
	testenv.Must(t, os.Symlink(testenv.Program("kubectl-torpor"), completer))
	if offered := r.Run(completer, "rm", ""); !strings.Contains(offered, "vk-default-studio\n") || !strings.Contains(offered, "trial-1\n") {
		t.Error(offered)
	}
	asked := r.StartSession(exec.CommandContext(r.Ctx, "kubectl", "torpor", "rm", "studio", "--kubeconfig="+tenant.Kubeconfig), true)
	asked.Expect(`(?s)the memory and disk of the VM vk-default-studio.*Go on\?`)
	asked.Send("y\n")
	asked.Expect(`discard-\w+: `)
	testenv.Must(t, errors.Join(rig.Same("the exit code", asked.ExitCode(), 0), rig.Same("the VM", tenant.VM("vk-default-studio").Name, ""), rig.Same("a tag", g.Tagged(), false)))

	t.Log("other namespaces, and a checkpoint's status, are out of reach")
	tenant.WantRefusal("forbidden", "ls", "-A")
	tenant.WantRefusal("forbidden", "history", "desk", "--namespace=kube-system")
	for _, right := range [][]string{{"update", "vmcheckpoints", "--subresource=status"}, {"create", "savedvms"}, {"delete", "savedvms"}} {
		if got := r.Kubectl("", append([]string{"auth", "can-i", "--kubeconfig=" + tenant.Kubeconfig}, right...)...); got.Stdout != "no\n" {
			t.Errorf("%q: %+v", right, got)
		}
	}
}

func TestASnapshotThatCannotResumeBootsFromItsDisks(t *testing.T) {
	r := rig.New(t)
	g := r.Create("stranded", "node-2", rig.Hasty)
	token := g.Page()
	g.Sh("echo kept >/on-disk")
	record := filepath.Join(g.VMDir(), "record.json")
	g.Hibernate()
	// It is as if the host had been given another processor.
	r.Run("torpor-lab", "node", "stop", "node-2")
	r.Run("sed", "-i", "-E", `s/"accelerator": ?"\w+"/"accelerator":"other"/`, record)
	r.Run("torpor-lab", "node", "start", "node-2")
	r.Administrator().WantRefusal("kubectl torpor reboot", "wake", "stranded")
	r.Administrator().Do("reboot", "stranded")
	g.AwaitEvent(corev1.EventTypeWarning, "DiskOnly")
	g.WantSh("cat /on-disk", "kept")
	if g.Page() == token {
		t.Error("the guest has its old memory")
	}
}
