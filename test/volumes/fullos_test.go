package volumes

import (
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

func TestAFullOSGuestFindsItsClaimBySerialNumberAndSeesItGrow(t *testing.T) {
	r := rig.New(t)
	const image = rig.Registry + "/lab/debian:1"
	r.PushSystem(image, testenv.Debian(t), v1.Config{})
	claim := r.CreateClaim("home", "32Mi")
	g := r.Create("system", "node-1", rig.Hasty, rig.WithImage(image), claim.At("/home"), r.WithContainer("{stdin: true, tty: true, resources: {limits: {memory: 512Mi}}}"))
	g.AwaitEvent(corev1.EventTypeNormal, "DiskAttached")
	for _, stage := range []string{"Linux version", "System Initialization", "automatic login"} {
		g.AwaitLog(stage)
	}
	const size = `echo "has $(blockdev --getsize64 /dev/disk/by-id/virtio-home)"`
	g.AskConsole(`mount /dev/disk/by-id/virtio-home /home; echo $(ls /home) $(`+size+`)`, `lost\+found has 33554432`)
	claim.Expand("64Mi")
	claim.AwaitCapacity("64Mi")
	g.AskConsole(size, "has 67108864")
}
