package e2e

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/host/process"
	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/provider/keys"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// markScript lets a request store a mark in memory and on each disk. Any request gets all of those back.
const markScript = `
cat >cgi-bin/mark <<'END'
#!/bin/sh
files="/dev/shm/mark /mark $([ ! -d /claim ] || echo /claim/mark)"
[ -z "$QUERY_STRING" ] || echo $QUERY_STRING | tee $files >/dev/null
printf 'Content-Type: text/plain\r\n\r\n%s' "$(sort -u $files)"
END
chmod +x cgi-bin/mark`

// mark stores the text unless that is empty, and returns what the guest has then.
func (k *keeper) mark(text string) (has string) {
	testenv.Eventually(k, func() (err error) {
		k.reach("ready")
		has, err = lab.Get(k.Ctx, "http://"+k.Pod.Status.PodIP+"/cgi-bin/mark?"+text)
		return err
	})
	return has
}

// checkpoint takes one that has its own name as its mark, deletes the one before, and lets the guest go on.
// The function that it returns checks that the guest is back at that checkpoint.
func (k *keeper) checkpoint() (object string, wantBack func()) {
	k.checkpoints++
	name, count := fmt.Sprint("n", k.checkpoints), k.count
	k.mark(name)
	if k.random.IntN(4) == 0 {
		k.AwaitSleep()
	}
	k.Administrator().Do("checkpoint", k.name, name)
	k.MustKubectl("delete", "vmcheckpoint", fmt.Sprint(k.name, ".n", k.checkpoints-1), "--ignore-not-found", "--wait=false")
	k.mark("after-" + name)
	k.step()
	return k.name + "." + name, func() {
		k.Helper()
		testenv.Must(k, rig.Same("the mark of "+k.name, k.mark(""), name))
		k.count = count
		k.step()
	}
}

func (k *keeper) rollBack() {
	object, wantBack := k.checkpoint()
	k.generation++
	k.patch(fmt.Sprintf(`{"metadata": {"annotations": {%q: %q, %q: "%d"}}}`, keys.RollbackAnnotation, object, rig.GenerationAnnotation, k.generation))
	k.Until("rolled back", func() bool { return k.Pod.Annotations[keys.ObservedRollbackAnnotation] == object })
	outcome := k.Condition(keys.RolledBackCondition)
	if outcome.Status != corev1.ConditionTrue {
		k.Fatal(outcome.Message)
	}
	wantBack()
	k.MustKubectl("delete", "vmcheckpoint", regexp.MustCompile(`\S+\.undo-\w+`).FindString(outcome.Message), "--wait=false")
	k.rollbacks++
}

// loseNodes cuts a host's power between two cycles, once in so many of them. The other faults go on.
func (c *chaos) loseNodes(ctx context.Context, r *rig.Rig, random *rand.Rand, keepers []*keeper, flags []string) {
	cyclesBetween := max(40, 10*int64(len(keepers)))
	for pause(ctx, random, time.Second) {
		if c.cycles.Load() < cyclesBetween/4+cyclesBetween*c.losses.Load() {
			continue
		}
		func() {
			c.cycling.Lock()
			defer c.cycling.Unlock()
			c.loseNode(r, keepers, keepers[random.IntN(len(keepers))].Pod.Spec.NodeName, flags)
			c.losses.Add(1)
		}()
	}
}

func (c *chaos) loseNode(r *rig.Rig, keepers []*keeper, node string, flags []string) {
	checks := map[*keeper]func(){}
	for _, k := range keepers {
		if k.Pod.Spec.NodeName == node {
			defer func(own *rig.Rig) { k.Rig = own }(k.Rig)
			k.Rig = r
			k.step()
			_, checks[k] = k.checkpoint()
		}
	}
	c.restarting.Lock()
	defer c.restarting.Unlock()
	r.Run("torpor-lab", "node", "kill", node)
	for k := range checks {
		// A guest that sleeps has no hypervisor.
		if hypervisor, err := process.Find(filepath.Join(k.VMDir(), "run")); err == nil {
			testenv.Must(r, hypervisor.Stop(r.Ctx, syscall.SIGKILL))
			hypervisor.Release()
		}
		c.setAside.Store(k.Pod.Annotations[rig.IDAnnotation], true)
		k.ForceDelete()
	}
	r.MustKubectl("taint", "node", node, corev1.TaintNodeOutOfService+"=nodeshutdown:NoExecute")
	for k, wantBack := range checks {
		k.createPod(rig.Nodes[1-slices.Index(rig.Nodes, node)])
		wantBack()
	}
	r.MustKubectl("taint", "node", node, corev1.TaintNodeOutOfService+"-")
	r.Run("torpor-lab", append([]string{"node", "start", node, "--"}, flags...)...)

	// The node keeps each VM and each volume, until it is told otherwise.
	kept := 0
	for k := range checks {
		kept += 1 + len(slices.DeleteFunc(slices.Clone(k.Pod.Spec.Volumes), func(v corev1.Volume) bool { return v.PersistentVolumeClaim == nil }))
	}
	var aside []string
	testenv.Eventually(r, func() error {
		aside = slices.DeleteFunc(r.UnclaimedVMs(node), func(name string) bool { return !strings.Contains(name, "__lost-") })
		return rig.Same("the copies that "+node+" has set aside", len(aside), kept)
	})
	for _, name := range aside {
		testenv.Eventually(r, func() error {
			return exec.CommandContext(r.Ctx, "torpor", "snapshot", "rm", "--force", name, "--state-dir="+r.Lab.StateDir(node)).Run()
		})
	}
}
