package e2e

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/provider/keys"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// keeperScript keeps a token, a counter and the checksum of a file in memory. Each request verifies the file, bypassing the
// page cache, and then counts and rewrites the file. It notices if memory, disk and claim are from different moments.
const keeperScript = `cd /dev/shm; mkdir cgi-bin
echo $(hostname) $(cat /proc/sys/kernel/random/uuid) 0 none >state
cat >cgi-bin/step <<'END'
#!/bin/sh
cd /dev/shm
until mkdir lock 2>/dev/null; do usleep 20000; done
read name token count sum <state
disk=damaged
whole() { [ "$(dd if=$1 iflag=direct bs=64k status=none | md5sum)" = "$sum" ]; }
if [ $count = 0 ] || { whole /file && { [ ! -d /claim ] || whole /claim/file; }; }; then
  sum=$(head -c 65536 /dev/urandom | tee next | md5sum) disk=whole
  dd if=next of=/file oflag=direct bs=64k conv=notrunc,fsync status=none
  [ ! -d /claim ] || dd if=next of=/claim/file oflag=direct bs=64k conv=notrunc,fsync status=none
  echo "$name $token $((count += 1)) $sum" >state
fi
rmdir lock
printf 'Content-Type: text/plain\r\n\r\n%s' "$name $token $count $disk"
END
chmod +x cgi-bin/step` + markScript + rig.ThenServe

var keeperEdits = []func(*corev1.Pod){rig.Script(keeperScript), rig.Sleepy, rig.Annotated(keys.CheckpointEveryAnnotation, "24h"), func(pod *corev1.Pod) {
	pod.Spec.TerminationGracePeriodSeconds = new(int64(1))
	pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{"memory": resource.MustParse("128Mi"), "ephemeral-storage": resource.MustParse("64Mi")}
	helper := func(name, script string) corev1.Container {
		limits := corev1.ResourceList{"memory": resource.MustParse("16Mi"), "ephemeral-storage": resource.MustParse("8Mi")}
		return corev1.Container{Name: name, Image: rig.LabImage, Command: []string{"sh", "-c", script}, Resources: corev1.ResourceRequirements{Limits: limits}}
	}
	// The init container fails if it runs a second time.
	pod.Spec.InitContainers = []corev1.Container{helper("once", "mkdir /ran"), helper("beside", "trap exit TERM; sleep 999999 & wait")}
	pod.Spec.InitContainers[1].RestartPolicy = new(corev1.ContainerRestartPolicyAlways)
}}

// keeper follows one VM of the chaos test through all of its pods, and checks that the VM keeps its state.
type keeper struct {
	rig.Guest
	name       string
	random     *rand.Rand
	generation int
	edits      []func(*corev1.Pod)
	// token and count come from the guest's latest answer.
	token string
	count int
	// sleeps counts the cycles that began with the guest asleep.
	sleeps int
	// compared counts the snapshots whose tracked changes were compared with a full read.
	compared               int
	checkpoints, rollbacks int
}

func newKeeper(r *rig.Rig, name, node string, random *rand.Rand, edits ...func(*corev1.Pod)) *keeper {
	k := &keeper{Guest: rig.Guest{Rig: r}, name: name, random: random, edits: slices.Concat(keeperEdits, edits)}
	k.createPod(node)
	r.Cleanup(func() {
		k.Rig = r
		k.Remove()
	})
	return k
}

// explain logs what both nodes say of the VM, and their logs up to the last line that names it.
func (k *keeper) explain() {
	var lines []string
	named := regexp.MustCompile(k.name + `\b`)
	for _, node := range rig.Nodes {
		// A node that lacks the VM, or has just been killed, says that.
		said, _ := exec.CommandContext(k.Ctx, "torpor", "vm", "describe", k.VMName(), "--state-dir="+k.Lab.StateDir(node)).CombinedOutput()
		k.Logf("%s:\n%s", node, said)
		for line := range strings.Lines(string(testenv.Value(os.ReadFile(k.Lab.Log(node)))(k))) {
			if when, what, _ := strings.Cut(line, " "); named.MatchString(what) || strings.Contains(what, "msg=starting") {
				lines = append(lines, when+" "+node+" "+what)
			}
		}
	}
	slices.Sort(lines)
	for len(lines) > 0 && !named.MatchString(lines[len(lines)-1]) {
		lines = lines[:len(lines)-1]
	}
	k.Log("\n" + strings.Join(lines[max(0, len(lines)-60):], ""))
}

// createPod creates a pod that does not mention a snapshot, so only the node's own checks keep it from booting blank.
func (k *keeper) createPod(node string) {
	pod := testenv.Value(lab.Pod(k.name))(k)
	k.generation++
	for _, edit := range append(k.edits, rig.Annotated(rig.GenerationAnnotation, strconv.Itoa(k.generation))) {
		edit(pod)
	}
	pod.Spec.NodeName = node
	k.Pod = testenv.Value(k.Client.CoreV1().Pods(pod.Namespace).Create(k.Ctx, pod, metav1.CreateOptions{}))(k)
}

func (k *keeper) patch(text string, part ...string) {
	testenv.Value(k.Client.CoreV1().Pods(k.Pod.Namespace).Patch(k.Ctx, k.name, types.StrategicMergePatchType, []byte(text), metav1.PatchOptions{}, part...))(k)
}

func (k *keeper) ask(hibernate bool) {
	k.generation++
	k.patch(fmt.Sprintf(`{"metadata": {"annotations": {%q: "%t", %q: "%d"}}}`, lab.HibernateAnnotation, hibernate, rig.GenerationAnnotation, k.generation))
}

// reach waits for the state at the latest generation. No fault of the chaos test may make the pod fail.
func (k *keeper) reach(state string) {
	k.Helper()
	k.Until(state, func() bool {
		if k.State() == "failed" {
			k.Fatalf("%s has failed: %s", k.name, k.Message())
		}
		return k.State() == state && k.Pod.Annotations[rig.ObservedAnnotation] == strconv.Itoa(k.generation)
	})
	once, beside := k.Named("once"), k.Named("beside")
	if state == "ready" && (once.State.Terminated == nil || !once.Ready || !beside.Ready || once.RestartCount+beside.RestartCount > 0) {
		k.Fatalf("%s has lost track of its init containers: %v", k.name, k.Pod.Status.InitContainerStatuses)
	}
}

// The ways in which a cycle stops a guest. Numbers from 0 to 11 are drawn, so a way with two numbers is twice as likely.
const (
	byHibernation = iota + 1 // This includes 0.
	byReversedHibernation
	byHibernationAndDeletion
	byEviction
	byHibernationAndForcedDeletion
	byNodeFailure
	byCheckpoint
	byRollback
	byRaceWithSleep
	bySleep // This includes 11.
)

// cycle stops the guest in a random way that must keep its state, and makes it run again.
func (k *keeper) cycle() {
	if k.token == "" {
		k.step()
	}
	way := min(max(k.random.IntN(12), byHibernation), bySleep)
	node := rig.Nodes[k.random.IntN(2)]
	switch {
	case way == byRaceWithSleep: // The next request meets the guest as it falls asleep.
		pause(k.Ctx, k.random, 400*time.Millisecond)
		time.Sleep(950 * time.Millisecond)
	case way == bySleep || k.random.IntN(4) == 0:
		k.AwaitSleep()
		k.sleeps++
	}
	if way == byRaceWithSleep || way == bySleep {
		k.step()
		return
	}
	// A request may be in progress, so that the guest is stopped in the middle of a write or of a wake.
	ctx, cancel := context.WithCancel(k.Ctx)
	var writing sync.WaitGroup
	defer writing.Wait()
	defer cancel()
	url := k.url()
	if lab.Asleep(k.Pod) != corev1.ConditionTrue || k.random.IntN(2) == 0 {
		writing.Go(func() { _, _ = lab.Get(ctx, url) })
	}
	pause(k.Ctx, k.random, 200*time.Millisecond)

	switch way {
	case byHibernation:
		k.ask(true)
		k.reach("hibernated")
		k.compareWithFullRead()
	case byReversedHibernation: // The wake is requested as soon as the node has seen the request to hibernate.
		k.ask(true)
		k.Until("stopping", func() bool { return k.Pod.Annotations[rig.ObservedAnnotation] == strconv.Itoa(k.generation) })
	case byHibernationAndDeletion:
		k.ask(len(k.Pod.OwnerReferences) == 0 || k.random.IntN(2) == 0)
		k.Remove()
	case byEviction:
		k.Evict()
		k.AwaitGone()
	case byHibernationAndForcedDeletion:
		k.ask(true)
		k.ForceDelete()
	case byCheckpoint:
		k.checkpoint()
		return
	case byRollback:
		k.rollBack()
		return
	case byNodeFailure: // The cluster does this to the pods of a node that it takes for dead.
		k.patch(fmt.Sprintf(`{"status": {"conditions": [{"type": "DisruptionTarget", "status": "True", "lastTransitionTime": %q}]}}`, time.Now().Format(time.RFC3339)), "status")
		k.ForceDelete()
	}
	cancel()
	if way == byHibernation || way == byReversedHibernation {
		k.ask(false)
	} else {
		k.createPod(node)
	}
	k.step()
}

// compareWithFullRead checks that the page index of the hibernated VM has every change, and so has that of its volume.
func (k *keeper) compareWithFullRead() {
	k.Helper()
	dirs, _ := filepath.Glob(filepath.Join(k.Lab.StateDir(k.Pod.Spec.NodeName), "vms", "*", "record.json"))
	for _, path := range dirs {
		record, _ := os.ReadFile(path)
		if !bytes.Contains(record, []byte(k.Pod.UID)) {
			continue
		}
		// The node may drop its copy at any time, but a difference always makes it unreadable.
		compared, err := snapshot.Verify(k.Ctx, filepath.Join(filepath.Dir(path), "data"), nil)
		if errors.Is(err, snapshot.ErrUnreadable) {
			k.Fatal(err)
		} else if compared {
			k.compared++
		}
	}
}

func (k *keeper) url() string { return "http://" + k.Pod.Status.PodIP + "/cgi-bin/step" }

// step checks that the guest has the same token, a higher count than before, and the disk that it last wrote.
func (k *keeper) step() {
	k.Helper()
	var page, name, token, disk string
	var count int
	testenv.Eventually(k, func() (err error) {
		k.reach("ready")
		page, err = lab.Get(k.Ctx, k.url())
		if err == nil {
			_, err = fmt.Sscan(page, &name, &token, &count, &disk)
		}
		return err
	})
	if name != k.name || k.token != "" && token != k.token || count <= k.count || disk != "whole" {
		k.Fatalf("%s had the token %s and had counted to %d, and answers %q", k.name, k.token, k.count, page)
	}
	k.token, k.count = token, count
}
