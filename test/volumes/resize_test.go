package volumes

import (
	"fmt"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

const (
	storageAnnotation = "cocoonset.cocoonstack.io/storage"
	// memoryOver400 prints 1 if the guest has more than 400 MiB.
	memoryOver400 = `awk '/MemTotal/ {print ($2 > 400 * 1024)}' /proc/meminfo`
)

func awaitResources(g *rig.Guest, cpu, memory string) {
	g.Helper()
	g.Until("resized", func() bool {
		has := g.Container().Resources
		return has != nil && has.Limits.Cpu().String() == cpu && has.Limits.Memory().String() == memory &&
			g.Condition(corev1.PodResizePending).Type+g.Condition(corev1.PodResizeInProgress).Type == ""
	})
}

func TestAResizeIsLiveOrPendingUntilTheNextBoot(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	g := r.Create("patient", "node-1", rig.Hasty, r.WithContainer("resources: {requests: {cpu: 100m, memory: 128Mi}, limits: {cpu: 800m, memory: 256Mi}}"))
	token := g.Page()
	g.Sh("echo kept >/note; sync")

	g.Resize(`{"limits": {"cpu": "900m"}}`)
	awaitResources(g, "900m", "256Mi")
	g.AwaitSh("cat /sys/fs/cgroup/cpu.max", "90000 100000")

	g.Resize(`{"limits": {"memory": "100Ti"}}`)
	g.Until("infeasible", func() bool { return g.Condition(corev1.PodResizePending).Reason == corev1.PodReasonInfeasible })
	g.Resize(`{"limits": {"memory": "512Mi"}}`)
	g.Until("deferred", func() bool { return g.Condition(corev1.PodResizePending).Reason == corev1.PodReasonDeferred })
	testenv.Must(t, rig.Same("the limit in the status", g.Container().Resources.Limits.Memory().String(), "256Mi"))
	g.Hibernate()
	g.Wake()
	g.WantPage(token)
	g.WantSh("cat /sys/fs/cgroup/memory.max", fmt.Sprint(256*rig.MiB))

	r.Run("torpor-lab", "kill-vm", "default/patient")
	awaitResources(g, "900m", "512Mi")
	g.Await("ready", "")
	g.WantSh("cat /note; "+memoryOver400, "kept\n1")
	g.AwaitSh("cat /sys/fs/cgroup/memory.max", fmt.Sprint(512*rig.MiB))
}

func TestAResizePolicyBootsTheVMAgainWithItsDisks(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	claim := r.CreateClaim("eager", "32Mi")
	shape := func(cpu, memory string) []func(*corev1.Pod) {
		return []func(*corev1.Pod){rig.Hasty, claim.At("/data"), r.WithContainer(`{resources: {requests: {cpu: 100m, memory: 128Mi}, limits: {cpu: "` + cpu + `", memory: ` + memory + `}},
			resizePolicy: [{resourceName: memory, restartPolicy: RestartContainer}, {resourceName: cpu, restartPolicy: RestartContainer}]}`)}
	}
	g := r.Create("eager", "node-2", shape("1", "256Mi")...)
	g.Await("ready", "")
	g.Sh("echo root >/note; echo claim >/data/note")
	g.Resize(`{"limits": {"memory": "512Mi"}}`)
	awaitResources(g, "1", "512Mi")
	g.Await("ready", "")
	g.WantSh("cat /note /data/note; "+memoryOver400, "root\nclaim\n1")
	testenv.Must(t, rig.Same("the restarts", g.Container().RestartCount, 1))

	// So does a replacement pod with other limits.
	g.Hibernate()
	g.Remove()
	g = r.Create("eager", "node-1", shape("2", "256Mi")...)
	g.AwaitEvent(corev1.EventTypeNormal, "Resizing")
	awaitResources(g, "2", "256Mi")
	g.Await("ready", "")
	g.WantSh("cat /note /data/note; grep -c ^processor /proc/cpuinfo; "+memoryOver400, "root\nclaim\n2\n0")
}

func TestDisksGrowAtTheNextWakeAndNeverShrink(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	claim := r.CreateClaim("growing", "32Mi")
	g := r.Create("growing", "node-1", rig.Hasty, claim.At("/data"), rig.Annotated(storageAnnotation, "128Mi"))
	token := g.Page()
	const large = `df -m /data / | awk 'NR > 1 {print ($2 > 900)}'`
	g.WantSh(large, "0\n0")
	g.Hibernate()
	claim.Expand("1Gi")
	g.Annotate(storageAnnotation, "1Gi")
	g.Wake()
	g.WantPage(token)
	g.AwaitSh(large, "1\n1")
	claim.AwaitCapacity("1Gi")

	g.Annotate(storageAnnotation, "256Mi")
	g.AwaitEvent(corev1.EventTypeWarning, "ShrinkRefused")
	r.WantRefusal("less than", "patch", "pvc", claim.Name, "--patch", `{"spec": {"resources": {"requests": {"storage": "64Mi"}}}}`)
	g.Evict()
	g.AwaitGone()
	g = r.Create("growing", "node-2", rig.Hasty, claim.At("/data"), rig.Annotated(storageAnnotation, "256Mi"))
	g.WantPage(token)
	g.WantSh(large, "1\n1")
}

func TestAKeptDiskOfAnotherImageNamesAWayOnThatLosesNothing(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	const next = rig.Registry + "/lab/next:1"
	r.PushImage(next, v1.Config{Cmd: []string{"sh", "-c", "trap exit TERM; sleep 999999 & wait"}}, rig.Text("release", "2"))
	claim := r.CreateClaim("upgraded", "32Mi")
	g := r.Create("upgraded", "node-1", rig.Hasty, claim.At("/data"))
	g.Await("ready", "")
	g.Sh("echo root >/note; echo claim >/data/note")
	g.Hibernate()
	g.Remove()

	g = r.Create("upgraded", "node-1", rig.Hasty, claim.At("/data"), rig.WithImage(next))
	g.Await("failed", rig.LabImage)
	if !strings.Contains(g.Message(), "kubectl set image") {
		t.Errorf("the message gives no way on: %s", g.Message())
	}
	setImage := func(image string) { r.MustKubectl("set", "image", "pod/upgraded", "*="+image) }
	setImage(rig.LabImage)
	g.Await("ready", "")
	g.WantSh("cat /note", "root")
	setImage(next)
	g.Until("upgraded", func() bool { return g.Container().RestartCount == 1 && g.IsReady() })
	g.WantSh("cat /data/note /release", "claim\n2")
}

// A first pod makes each file system, through the raw device.
func TestXFSAndBtrfsAreMountedAndGrow(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	const image = rig.Registry + "/lab/mkfs:1"
	r.PushSystem(image, testenv.Workload(t, "postgres"), v1.Config{Env: []string{"PATH=/usr/sbin:/usr/bin"}})
	xfs, btrfs := r.CreateClaim("xfs", "320Mi", "volumeMode: Block"), r.CreateClaim("btrfs", "320Mi", "volumeMode: Block")
	maker := r.Create("maker", "node-1", rig.WithImage(image), xfs.DeviceAt("/dev/one"), btrfs.DeviceAt("/dev/two"),
		rig.Script("mkfs.xfs /dev/one && mkfs.btrfs /dev/two"), r.WithSpec("restartPolicy: Never"))
	maker.Until("completed", func() bool { return maker.Pod.Status.Phase == corev1.PodSucceeded })

	g := r.Create("mounter", "node-1", rig.Hasty, xfs.At("/xfs"), btrfs.At("/btrfs"))
	g.Await("ready", "")
	const sizes = `df -Tm /xfs /btrfs | awk 'NR > 1 {print $2, ($3 > 900)}'`
	g.WantSh(sizes, "xfs 0\nbtrfs 0")
	for _, claim := range []rig.Claim{xfs, btrfs} {
		claim.Expand("1Gi")
		claim.AwaitCapacity("1Gi")
	}
	g.WantSh(sizes, "xfs 1\nbtrfs 1")
}
