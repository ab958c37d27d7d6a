package e2e

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// The tests of other kinds of claim, and of all that can go wrong, are in test/volumes.
func TestAClaimOutlivesItsVM(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	home, raw := r.CreateClaim("home", "32Mi"), r.CreateClaim("raw", "16Mi", "volumeMode: Block")
	shape := []func(*corev1.Pod){
		rig.Hasty, rig.Annotated("cocoonset.cocoonstack.io/storage", "128Mi"), home.At("/home"), raw.DeviceAt("/dev/raw"), r.WithSpec("securityContext: {fsGroup: 2000}"),
		func(pod *corev1.Pod) {
			main := &pod.Spec.Containers[0]
			main.VolumeMounts = append(main.VolumeMounts, corev1.VolumeMount{Name: "home", MountPath: "/shared", SubPath: "public", ReadOnly: true})
		},
	}
	g := r.Create("dweller", "node-1", shape...)
	token := g.Page()
	g.WantSh(`echo hello >/home/public/note; cat /shared/note; touch /shared/note 2>&1; stat -c %g /home/public/note
		cmp /dev/raw /dev/zero 2>&1; printf marked >/dev/raw`, "hello\ntouch: /shared/note: Read-only file system\n2000\ncmp: EOF on /dev/raw")

	r.Create("dweller-fork", "node-1", rig.ForkOf(g)).Await("failed", "give this pod a new claim like that")

	home.Expand("128Mi")
	g.Annotate("cocoonset.cocoonstack.io/storage", "256Mi")
	home.AwaitCapacity("128Mi")
	g.AwaitSh(`df -m /home / | awk 'NR == 2 {print ($2 > 100)} NR == 3 {print ($2 > 200)}'`, "1\n1")
	testenv.Eventually(t, func() error {
		page := r.MustKubectl("get", "--raw=/api/v1/nodes/node-1/proxy/metrics")
		return rig.Same("the usage is in "+page, strings.Contains(page, `kubelet_volume_stats_used_bytes{namespace="default",persistentvolumeclaim="home"}`), true)
	})

	// The volumes follow a drained VM, whose memory still belongs with them.
	g.Evict()
	g.AwaitGone()
	g = r.Create("dweller", "node-2", shape...)
	g.WantPage(token)
	g.WantSh("echo again >>/home/public/note; head -c 6 /dev/raw", "marked")

	visitor := r.Create("visitor", "node-1", rig.Hasty, home.At("/home"))
	visitor.Await("creating", "the pod default/dweller on the node node-2 has it")
	g.Hibernate()
	visitor.Await("ready", "")
	visitor.WantSh("cat /home/public/note; echo visited >/home/public/note", "hello\nagain")
	visitor.Remove()

	g.Annotate(rig.RestoreAnnotation, "true")
	g.Wake()
	g.Await("creating", "remove restore-from-hibernate")
	g.Annotate(rig.RestoreAnnotation, "")
	if g.Page() == token {
		t.Error("the memory has resumed over a volume that another pod has written to")
	}
	g.AwaitEvent(corev1.EventTypeWarning, "VolumeChanged")
	g.WantSh("cat /shared/note", "visited")

	g.Remove()
	volume := home.Volume()
	r.Run("e2fsck", "-f", "-n", r.VolumeFile("node-2", volume))
	home.Remove()
	r.AwaitReclaimed(volume)
	testenv.Eventually(t, func() error {
		return rig.Same(fmt.Sprint("node-2's copy of ", volume), r.VolumeFile("node-2", volume), "")
	})
}
