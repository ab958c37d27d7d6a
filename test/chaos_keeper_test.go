package test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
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
	"github.com/torpor/torpor/test/testenv"
)

// keeperScript has a token, a counter and the checksum of a file in memory. A request checks
// the file past the page cache, counts, and writes it anew. So memory and disk must be of one moment.
const keeperScript = `cd /dev/shm; mkdir cgi-bin
echo $(hostname) $(cat /proc/sys/kernel/random/uuid) 0 none >state
cat >cgi-bin/step <<'END'
#!/bin/sh
cd /dev/shm
until mkdir lock 2>/dev/null; do usleep 20000; done
read name token count sum <state
disk=damaged
if [ $count = 0 ] || [ "$(dd if=/file iflag=direct bs=64k status=none | md5sum)" = "$sum" ]; then
  sum=$(head -c 65536 /dev/urandom | tee next | md5sum) disk=whole
  dd if=next of=/file oflag=direct bs=64k conv=notrunc,fsync status=none
  echo "$name $token $((count += 1)) $sum" >state
fi
rmdir lock
printf 'Content-Type: text/plain\r\n\r\n%s' "$name $token $count $disk"
END
chmod +x cgi-bin/step` + serve

var keeping = []func(*corev1.Pod){script(keeperScript), sleepy, func(pod *corev1.Pod) {
	pod.Spec.TerminationGracePeriodSeconds = new(int64(1))
	pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{"memory": resource.MustParse("128Mi"), "ephemeral-storage": resource.MustParse("64Mi")}
}}

// keeper is one VM, through all its pods.
type keeper struct {
	guest
	name       string
	random     *rand.Rand
	generation int
	// token and count are the last that the guest has told.
	token string
	count int
	// sleeps counts the cycles that began with the guest asleep.
	sleeps int
}

func (r *rig) newKeeper(name, node string, random *rand.Rand) *keeper {
	k := &keeper{guest: guest{rig: r}, name: name, random: random}
	k.arrive(node)
	r.Cleanup(func() { k.rig = r; k.remove() })
	return k
}

// tell logs the last that both nodes have said of the VM.
func (k *keeper) tell() {
	var lines []string
	for _, node := range nodes {
		for line := range strings.Lines(string(testenv.Value(os.ReadFile(k.dir.Log(node)))(k))) {
			if when, what, _ := strings.Cut(line, " "); strings.Contains(what, k.name) || strings.Contains(what, "msg=starting") {
				lines = append(lines, when+" "+node+" "+what)
			}
		}
	}
	slices.Sort(lines)
	k.Log("\n" + strings.Join(lines[max(0, len(lines)-40):], ""))
}

// arrive makes a pod that says nothing of a snapshot, so the node alone keeps it from booting blank.
func (k *keeper) arrive(node string) {
	pod := testenv.Value(lab.Pod(k.name))(k)
	k.generation++
	for _, edit := range append(keeping, annotated(generationAnnotation, strconv.Itoa(k.generation))) {
		edit(pod)
	}
	pod.Spec.NodeName = node
	k.pod = testenv.Value(k.client.CoreV1().Pods(pod.Namespace).Create(k.ctx, pod, metav1.CreateOptions{}))(k)
}

func (k *keeper) patch(text string, part ...string) {
	testenv.Value(k.client.CoreV1().Pods(k.pod.Namespace).Patch(k.ctx, k.name, types.StrategicMergePatchType, []byte(text), metav1.PatchOptions{}, part...))(k)
}

func (k *keeper) ask(hibernate bool) {
	k.generation++
	k.patch(fmt.Sprintf(`{"metadata": {"annotations": {%q: "%t", %q: "%d"}}}`, lab.HibernateAnnotation, hibernate, generationAnnotation, k.generation))
}

// reach waits for the answer to the latest request. Nothing that happens to a keeper is a cause to fail.
func (k *keeper) reach(state string) {
	k.Helper()
	k.until(state, func() bool {
		if k.state() == "failed" {
			k.Fatalf("%s has failed: %s", k.name, k.message())
		}
		return k.state() == state && k.pod.Annotations[observedAnnotation] == strconv.Itoa(k.generation)
	})
}

// cycle stops the guest in one of the ways that must keep its state, and has it run again.
func (k *keeper) cycle() {
	if k.token == "" {
		k.step()
	}
	way, node := k.random.IntN(10), nodes[k.random.IntN(2)]
	switch {
	case way == 7: // The next request meets the guest as it falls asleep.
		lapse(k.ctx, k.random, 400*time.Millisecond)
		time.Sleep(950 * time.Millisecond)
	case way > 7 || k.random.IntN(4) == 0:
		k.awaitSleep()
		k.sleeps++
	}
	if way >= 7 {
		k.step()
		return
	}
	// A request may be under way, so that the guest is stopped in mid-write or as it wakes.
	ctx, cancel := context.WithCancel(k.ctx)
	var writing sync.WaitGroup
	defer writing.Wait()
	defer cancel()
	url := k.url()
	if lab.Asleep(k.pod) != corev1.ConditionTrue || k.random.IntN(2) == 0 {
		writing.Go(func() { _, _ = lab.Get(ctx, url) })
	}
	lapse(k.ctx, k.random, 200*time.Millisecond)

	switch way {
	case 0, 1:
		k.ask(true)
		k.reach("hibernated")
	case 2: // The wish is reversed as soon as the guest has stopped.
		k.ask(true)
		k.until("stopping", func() bool { return k.pod.Annotations[observedAnnotation] == strconv.Itoa(k.generation) })
	case 3:
		k.ask(true)
		k.remove()
	case 4:
		k.evict()
		k.awaitGone()
	case 5:
		k.ask(true)
		k.forceDelete()
	case 6: // As the cluster does to the pods of a node that it has given up.
		k.patch(fmt.Sprintf(`{"status": {"conditions": [{"type": "DisruptionTarget", "status": "True", "lastTransitionTime": %q}]}}`, time.Now().Format(time.RFC3339)), "status")
		k.forceDelete()
	}
	if cancel(); way < 3 {
		k.ask(false)
	} else {
		k.arrive(node)
	}
	k.step()
}

func (k *keeper) url() string { return "http://" + k.pod.Status.PodIP + "/cgi-bin/step" }

// step checks that the guest is the same, is further on than ever, and has the disk that it wrote.
func (k *keeper) step() {
	k.Helper()
	var page, name, token, disk string
	var count int
	testenv.Eventually(k, func() (err error) {
		k.reach("ready")
		if page, err = lab.Get(k.ctx, k.url()); err == nil {
			_, err = fmt.Sscan(page, &name, &token, &count, &disk)
		}
		return err
	})
	if name != k.name || k.token != "" && token != k.token || count <= k.count || disk != "whole" {
		k.Fatalf("%s had the token %s and had counted to %d, and answers %q", k.name, k.token, k.count, page)
	}
	k.token, k.count = token, count
}
