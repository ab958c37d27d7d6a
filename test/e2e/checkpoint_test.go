package e2e

import (
	"errors"
	"io"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/provider/keys"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// setState writes one word to a guest's memory, disk and volume. It leaves the last two in the guest's caches.
func setState(g *rig.Guest, word string) {
	g.Helper()
	g.Remember(word)
	g.Sh("echo " + word + " | tee /on-disk >/claim/on-volume")
}

func wantState(g *rig.Guest, word string) {
	g.Helper()
	g.WantPage(word)
	g.WantSh("cat /on-disk /claim/on-volume", word+"\n"+word)
}

func TestACheckpointUndoesAMistakeAndOutlivesItsPod(t *testing.T) {
	r := rig.New(t)
	tenant := r.Tenant("default")
	r.RemoveCheckpointsAtEnd()
	claim := r.CreateClaim("notes", "16Mi")
	g := r.Create("desk", "node-1", rig.Hasty, rig.Script("nc -ll -p 81 -e cat & exec serve-token"), claim.At("/claim"))
	setState(g, "good")
	conn, uid := g.Dial("tcp", 81), g.Pod.UID
	echo := func() {
		testenv.Value(io.WriteString(conn, "x"))(t)
		testenv.Value(io.ReadFull(conn, make([]byte, 1)))(t)
	}
	echo()
	tenant.Do("checkpoint", "desk", "good")
	echo()
	g.Sh("sync")
	before := r.RegistryBytes()
	setState(g, "better")
	tenant.Do("checkpoint", "desk", "better")
	if grown, size := r.RegistryBytes()-before, tenant.History("desk")[0].Bytes; grown > float64(size)/4 {
		t.Errorf("the second checkpoint takes %.0f bytes, and the first %d", grown, size)
	}
	tenant.WantRefusal("has a checkpoint good already", "checkpoint", "desk", "good")
	tenant.WantRefusal("no name for a checkpoint", "checkpoint", "desk", "Good!")
	tenant.WantRefusal("has no checkpoint other", "rollback", "desk", "other")

	setState(g, "broken")
	said := tenant.Do("rollback", "desk", "good")
	wantState(g, "good")
	testenv.Must(t, errors.Join(rig.Same("the pod", g.Pod.UID, uid), rig.Same("restarts", g.Container().RestartCount, 0)))
	undo := regexp.MustCompile(`desk\.undo-\w+`).FindString(said)

	// Neither the next daemon nor the next node serves the request again.
	setState(g, "later")
	r.RestartNode("node-1")
	g.AwaitAgent()
	served := g.Pod.Annotations[keys.RollbackAnnotation]
	tenant.Do("move", "desk", "--to=node-2")
	g = g.Replacement()
	t.Cleanup(g.Remove)
	repeat := func(word string) {
		g.Annotate(keys.RollbackAnnotation, served)
		g.Until("answered", func() bool { return g.Pod.Annotations[keys.ObservedRollbackAnnotation] == served })
		wantState(g, word)
	}
	repeat("later")

	tenant.Do("hibernate", "desk")
	tenant.Do("checkpoint", "desk", "asleep")
	tenant.Do("rollback", "desk", undo)
	g.Await("hibernated", "")
	tenant.Do("wake", "desk")
	wantState(g, "broken")

	g.Annotate(keys.RollbackAnnotation, "desk.none")
	g.AwaitEvent(corev1.EventTypeWarning, "RollbackRefused")
	repeat("broken")

	// A rollback undoes a new image too.
	r.PushImage(rig.Registry+"/lab/other:1", v1.Config{Cmd: []string{"/missing"}})
	tenant.Do("checkpoint", "desk", "old-image")
	r.MustKubectl("set", "image", "pod/desk", "*="+rig.Registry+"/lab/other:1")
	g.Until("upgraded", func() bool { return g.Container().RestartCount > 0 && strings.Contains(g.Container().Image, "other") })
	g.Annotate(keys.RollbackAnnotation, "desk.old-image")
	g.Until("refused", func() bool {
		return strings.Contains(g.Condition(keys.RolledBackCondition).Message, "give the pod that image")
	})
	tenant.Do("rollback", "desk", "old-image")
	wantState(g, "broken")

	// The second checkpoint has most of its pages from the first.
	g.Remove()
	tag := r.CheckpointTag("desk.good")
	tenant.WantRefusal("the checkpoint desk.good", "rm", "desk", "good")
	tenant.Do("rm", "desk", "good", "--yes")
	testenv.Must(t, rig.Same("the tag is left", r.HasTag("desk", tag), false))
	r.CollectGarbage()
	for name, word := range map[string]string{"better": "better", "asleep": "later"} {
		fresh := r.CreateClaim("for-"+name, "16Mi")
		fork := r.Create("from-"+name, "node-1", rig.Hasty, rig.Annotated(keys.FromCheckpointAnnotation, "desk."+name), claim.At("/claim"),
			func(pod *corev1.Pod) { pod.Spec.Volumes[0].PersistentVolumeClaim.ClaimName = fresh.Name })
		wantState(fork, word)
		fork.Remove()
	}

	// No cluster takes part in an export.
	dir := r.ScratchDir()
	export := func(name, file string) string {
		testenv.Value(r.OnNode2("snapshot", "export", name, filepath.Join(dir, file), "--tag="+r.CheckpointTag("desk.asleep"), "--kubeconfig=/dev/null"))(t)
		return filepath.Join(dir, file)
	}
	r.Run("qemu-img", "compare", "-f", "raw", "-F", "qcow2", export("vk-default-desk", "disk.img"), export("vk-default-desk", "disk.qcow2"))
	volume := export(claim.Volume()+"__volume", "volume.img")
	r.Run("e2fsck", "-p", "-E", "journal_only", volume)
	if got := r.Run("debugfs", "-R", "cat /on-volume", volume); !strings.HasSuffix(got, "\nlater\n") {
		t.Errorf("the exported volume has %q", got)
	}
	r.WantRefusalOnNode2("exists", "snapshot", "export", "vk-default-desk", volume)
	tenant.Do("rm", "desk", "--all", "--yes")
	tenant.WantRefusal("has no pod or VM desk", "history", "desk")
}

func TestAScheduleKeepsTheNewestCheckpointsAndOutlastsItsNode(t *testing.T) {
	r := rig.New(t)
	admin := r.Administrator()
	r.RemoveCheckpointsAtEnd()
	claim := r.CreateClaim("journal", "16Mi")
	edits := []func(*corev1.Pod){rig.Hasty, claim.At("/claim"), rig.Annotated(keys.CheckpointEveryAnnotation, "5s"), rig.Annotated(keys.CheckpointKeepAnnotation, "2")}
	g, other := r.Create("ledger", "node-2", edits...), r.Create("unscheduled", "node-2", rig.Hasty)
	setState(g, "first")
	other.Page()
	admin.Do("checkpoint", "ledger", "named")
	admin.Do("checkpoint", "unscheduled", "named")
	seen := map[string]bool{}
	awaitScheduled := func(after time.Time, count int) {
		testenv.Eventually(t, func() error {
			all, newer := admin.History("ledger"), 0
			for _, c := range all {
				if seen[c.Name] = true; c.Kind == "scheduled" && c.Time.After(after) {
					newer++
				}
			}
			return errors.Join(rig.Same("checkpoints", len(all), 3), rig.Same("enough newer ones", newer >= count, true), rig.Same("some have expired", len(seen) > 3, true))
		})
	}
	awaitScheduled(time.Now(), 2)
	if age := r.MetricOf("node-2", `torpor_vm_pushed_state_age_seconds{namespace="default",pod="ledger",vm="vk-default-ledger"}`); age <= 0 || age > testenv.Patience.Seconds() {
		t.Errorf("the newest pushed state is %f s old", age)
	}

	setState(g, "kept")
	awaitScheduled(time.Now(), 1)
	heal := r.Fault("registry", "node-2")
	setState(g, "lost")
	r.Run("torpor-lab", "node", "kill", "node-2")
	heal()
	t.Cleanup(func() {
		r.Kubectl("", "taint", "node", "node-2", corev1.TaintNodeOutOfService+"-")
		r.Run("torpor-lab", "node", "start", "node-2")
	})
	g.ForceDelete()
	other.ForceDelete()
	next, waiting := r.Create("ledger", "node-1", edits...), r.Create("unscheduled", "node-1", rig.Hasty)
	next.Await("creating", "out-of-service")
	r.MustKubectl("taint", "node", "node-2", corev1.TaintNodeOutOfService+"=nodeshutdown:NoExecute")
	wantState(next, "kept")
	next.AwaitEvent(corev1.EventTypeWarning, "NodeLost")
	waiting.Await("creating", "is on the node node-2")

	setState(next, "onward")
	next.Hibernate()
	r.MustKubectl("taint", "node", "node-2", corev1.TaintNodeOutOfService+"-")
	r.RestartNode2("--review-every=1s")
	waiting.Page()
	r.AwaitOnNode2(`vk-default-ledger__lost-\w+ .*\(only\)`, "snapshot", "ls")
	r.AwaitOnNode2(`__volume__lost-\w+ .*\(only\)`, "snapshot", "ls")
	next.Wake()
	wantState(next, "onward")
	for _, name := range r.UnclaimedVMs("node-2") {
		if strings.Contains(name, "__lost-") {
			testenv.Value(r.OnNode2("snapshot", "rm", "--force", name))(t)
		}
	}
}
