package volumes

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

func onNode(node string) func(*corev1.Pod) { return func(pod *corev1.Pod) { pod.Spec.NodeName = node } }

func readOnly(pod *corev1.Pod) { pod.Spec.Volumes[0].PersistentVolumeClaim.ReadOnly = true }

func TestAPodWaitsForAClaimThatCannotBeUsedAndSaysWhy(t *testing.T) {
	r := rig.New(t)
	r.OnSmallDisk("node-2", 512*rig.MiB)
	r.Create("absent", "node-2", onNode("node-2"), rig.Claim{Name: "absent"}.At("/data")).Await("creating", "the claim absent: it does not exist")
	r.Create("unbound", "node-2", onNode("node-2"), r.CreateClaim("unbound", "1Gi", "storageClassName: none").At("/data")).Await("creating", "it is not bound")
	r.Create("huge", "node-2", r.CreateClaim("huge", "1Ti").At("/data")).Await("creating", "too large for the node")

	r.Create("many", "node-2", r.CreateClaim("many", "1Gi", "accessModes: [ReadWriteMany]").At("/data"))
	testenv.Eventually(t, func() error {
		said := r.MustKubectl("get", "events", "--field-selector=involvedObject.name=many,reason=ProvisioningFailed")
		return rig.Same(said, strings.Contains(said, "cannot be ReadWriteMany"), true)
	})

	claim := r.CreateClaim("late", "32Mi")
	claim.ProvisionOn("node-2")
	free := r.FillDisk("node-2")
	g := r.Create("late", "node-2", rig.Hasty, claim.At("/data"))
	g.Await("creating", "no space left")
	free()
	g.Await("ready", "")
	g.WantSh("ls /data", "lost+found")
}

func TestAnEphemeralVolumeGoesWithItsPod(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	g := r.Create("passing", "node-1", rig.Hasty, r.WithContainer("volumeMounts: [{name: scratch, mountPath: /scratch}]"),
		r.WithSpec("volumes: [{name: scratch, ephemeral: {volumeClaimTemplate: {spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 32Mi}}}}}}]"))
	g.Await("ready", "")
	g.WantSh("echo kept >/scratch/note; cat /sys/block/*/serial | grep -o scratch", "scratch")
	g.Hibernate()
	g.Wake()
	g.Await("ready", "")
	g.WantSh("cat /scratch/note", "kept")
	volume := rig.Claim{Rig: r, Name: "passing-scratch"}.Volume()
	g.Remove()
	r.AwaitReclaimed(volume)
}

func TestARetainedVolumeIsEncryptedOutlivesItsClaimAndIsReadByMany(t *testing.T) {
	t.Parallel()
	const marker = "a-marker-that-no-blob-may-have"
	r := rig.New(t)
	claim := r.CreateClaim("retained", "32Mi")
	g := r.Create("author", "node-1", rig.Hasty, claim.At("/data"))
	g.Await("ready", "")
	// Among random bytes, a compressor leaves the marker as it is.
	g.Sh("{ head -c 20000 /dev/urandom; echo; echo " + marker + "; head -c 20000 /dev/urandom; } >/data/file")
	g.Remove()
	volume := claim.Volume()
	testenv.Must(t, rig.Same("the volume is in the registry", r.VolumeIsTagged(volume), true))
	testenv.Must(t, filepath.WalkDir(filepath.Join(string(r.Lab), "registry/data/docker/registry/v2/blobs"), func(path string, _ fs.DirEntry, _ error) error {
		if blob, _ := os.ReadFile(path); bytes.Contains(blob, []byte(marker)) {
			t.Errorf("%s has the marker", path)
		}
		return nil
	}))

	r.MustKubectl("patch", "pv", volume, "--patch", `{"spec": {"persistentVolumeReclaimPolicy": "Retain"}}`)
	claim.Remove()
	r.KubectlWait("wait", "--for=jsonpath={.status.phase}=Released", "pv/"+volume)
	r.MustKubectl("patch", "pv", volume, "--patch", `{"spec": {"claimRef": null}}`)
	again := r.CreateClaim("again", "32Mi", "volumeName: "+volume)
	for _, reader := range []*rig.Guest{
		r.Create("reader-1", "node-2", rig.Hasty, again.At("/data"), readOnly), r.Create("reader-2", "node-2", rig.Hasty, again.At("/data"), readOnly),
	} {
		reader.Await("ready", "")
		reader.WantSh("grep -c "+marker+" /data/file; touch /data/file 2>&1; true", "1\ntouch: /data/file: Read-only file system")
	}
	r.Create("writer", "node-2", again.At("/data")).Await("creating", "has it")
}

func TestTheVolumeOfALostNodeGoesBackOnlyWhenItsClaimSaysSo(t *testing.T) {
	r := rig.New(t)
	claim := r.CreateClaim("orphan", "32Mi")
	g := r.Create("doomed", "node-2", rig.Hasty, claim.At("/data"))
	g.Await("ready", "")
	g.Sh("echo pushed >/data/note")
	g.Hibernate()
	g.Wake()
	g.Await("ready", "")
	g.Sh("echo unpushed >/data/note; sync")
	r.Run("torpor-lab", "node", "kill", "node-2")
	r.Cleanup(func() { r.Run("torpor-lab", "node", "start", "node-2") })
	g.ForceDelete()

	heir := r.Create("heir", "node-1", rig.Hasty, claim.At("/data"))
	heir.Await("creating", rig.RestoreOlderAnnotation)
	r.MustKubectl("annotate", "pvc", claim.Name, regexp.MustCompile(rig.RestoreOlderAnnotation+`=\w+`).FindString(heir.Message()))
	heir.Await("ready", "")
	heir.WantSh("cat /data/note; echo inherited >/data/note", "pushed")

	// The node that comes back keeps its copy, and pushes nothing over the heir's.
	heir.Hibernate()
	r.Run("torpor-lab", "node", "start", "node-2")
	r.AwaitOnNode2(claim.Volume()+"__volume__lost-", "snapshot", "ls")
	lost := regexp.MustCompile(claim.Volume() + `__volume__lost-\w+`).FindString(testenv.Value(r.OnNode2("snapshot", "ls"))(t))
	r.AwaitOnNode2("removed", "snapshot", "rm", "--force", lost)
	testenv.Must(t, os.Remove(r.VolumeFile("node-1", claim.Volume())))
	heir.Wake()
	heir.Await("ready", "")
	heir.WantSh("cat /data/note", "inherited")
}

func TestWhatAGuestHasNotSyncedReachesTheRegistryAndTheNextPod(t *testing.T) {
	r := rig.New(t)
	claim := r.CreateClaim("handed", "32Mi")
	// Nothing but a flush writes this guest's caches out.
	create := func(name string) *rig.Guest {
		return r.Create(name, "node-2", rig.Hasty, claim.At("/data"), rig.Script("sysctl vm.dirty_writeback_centisecs=0"+rig.ThenServe))
	}
	g := create("hand-0")
	g.Await("ready", "")
	for n, whileTheDaemonIsDown := range []func(){
		func() {},
		func() { testenv.Value(r.OnNode2("save-guests"))(t) },
	} {
		g.Sh(fmt.Sprintf("echo %d >/data/note", n))
		next := create(fmt.Sprint("hand-", n+1))
		next.Await("creating", "has it")
		r.Run("torpor-lab", "node", "stop", "node-2")
		whileTheDaemonIsDown()
		g.Annotate(lab.HibernateAnnotation, "true")
		r.Run("torpor-lab", "node", "start", "node-2")
		next.Await("ready", "")
		next.WantSh("cat /data/note", fmt.Sprint(n))
		g.AwaitEvent(corev1.EventTypeNormal, "VolumePushed")
		g = next
	}
}
