package volumes

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// loop is a loop device, which both nodes of a lab see, as they would a shared disk.
type loop struct {
	*rig.Rig
	file, device string
}

func needLoopDevices(r *rig.Rig) {
	control, err := os.OpenFile("/dev/loop-control", os.O_RDWR, 0)
	if err != nil {
		testenv.Without(r, testenv.Root, "missing: loop devices: "+err.Error())
	}
	_ = control.Close()
}

func newLoop(r *rig.Rig, bytes int64) loop {
	needLoopDevices(r)
	l := loop{Rig: r, file: filepath.Join(r.ScratchDir(), "disk")}
	r.Run("truncate", fmt.Sprint("--size=", bytes), l.file)
	l.device = strings.TrimSpace(r.Run("losetup", "--find", "--show", l.file))
	r.Cleanup(func() { r.Run("losetup", "--detach", l.device) })
	return l
}

func (l loop) grow(bytes int64) {
	testenv.Must(l, os.Truncate(l.file, bytes))
	l.Run("losetup", "--set-capacity", l.device)
}

// createVolume makes a PersistentVolume and a class of the same name, for both nodes. Source is the rest of its spec, in YAML.
func createVolume(r *rig.Rig, name, size, source string) {
	r.Apply(fmt.Sprintf(`---
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: %s}, provisioner: kubernetes.io/no-provisioner, allowVolumeExpansion: true}
---
{apiVersion: v1, kind: PersistentVolume, metadata: {name: %[1]s}, spec: {storageClassName: %[1]s, capacity: {storage: %s}, accessModes: [ReadWriteOnce], %s,
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: torpor.vm/node, operator: Exists}]}]}}}}`, name, size, source))
}

func setCapacity(r *rig.Rig, volume, size string) {
	r.MustKubectl("patch", "pv", volume, "--patch", fmt.Sprintf(`{"spec": {"capacity": {"storage": %q}}}`, size))
}

func localClaim(r *rig.Rig, name, path string) rig.Claim {
	createVolume(r, name, "32Mi", fmt.Sprintf("local: {path: %q}", path))
	return r.CreateClaim(name, "32Mi", "storageClassName: "+name)
}

func TestAVolumeWithOneByteOfDataIsNeverFormatted(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	disk := newLoop(r, 32*rig.MiB)
	testenv.Flip(t, disk.file, 31*rig.MiB)
	before := r.Run("sha256sum", disk.file)
	g := r.Create("careful", "node-1", rig.Hasty, localClaim(r, "unknown", disk.device).At("/data"))
	g.Await("creating", "a volume that is not empty is never formatted")
	g.Remove()
	testenv.Must(t, rig.Same("the volume", r.Run("sha256sum", disk.file), before))
}

func TestAVolumeThatIsADirectoryIsRefusedByName(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	createVolume(r, "host-path", "32Mi", fmt.Sprintf("hostPath: {path: %q}", r.ScratchDir()))
	for _, claim := range []rig.Claim{localClaim(r, "directory", r.ScratchDir()), r.CreateClaim("host-path", "32Mi", "storageClassName: host-path")} {
		g := r.Create(claim.Name, "node-1", claim.At("/data"))
		g.Await("failed", "the claim "+claim.Name)
		g.Await("failed", "use the storage class torpor")
	}
}

func TestADeviceHasOneWriterAndNoMemoryResumesOverAnothersWrites(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	disk := newLoop(r, 32*rig.MiB)
	claim := localClaim(r, "contested", disk.device)
	g := r.Create("first", "node-1", rig.Hasty, claim.At("/data"))
	token := g.Page()
	g.Sh("echo first >/data/note")

	alias := localClaim(r, "alias", disk.device)
	for name, c := range map[string]struct {
		node  string
		claim rig.Claim
	}{"beside": {"node-1", claim}, "afar": {"node-2", claim}, "aliased": {"node-1", alias}} {
		second := r.Create(name, c.node, c.claim.At("/data"))
		second.Await("creating", "the pod default/first on the node node-1 has it")
		second.Remove()
	}

	g.Hibernate()
	g.Wake()
	g.WantPage(token)

	// This writer is no VM, and takes no Lease.
	g.Hibernate()
	dir := r.ScratchDir()
	r.Run("sh", "-ec", `mount "$0" "$1"; echo host >>"$1/note"; umount "$1"`, disk.device, dir)
	g.Wake()
	g.AwaitEvent(corev1.EventTypeWarning, "VolumeChanged")
	if g.Page() == token {
		t.Error("the memory has resumed")
	}
	g.WantSh("cat /data/note", "first\nhost")
	g.Remove()

	// The writer of another node waits until the last reader has gone.
	readers := []*rig.Guest{r.Create("one", "node-1", rig.Hasty, claim.At("/data"), readOnly), r.Create("two", "node-1", rig.Hasty, claim.At("/data"), readOnly)}
	for _, reader := range readers {
		reader.Await("ready", "")
	}
	writer := r.Create("last", "node-2", rig.Hasty, claim.At("/data"))
	for _, reader := range readers {
		writer.Await("creating", "on the node node-1 has it")
		reader.WantSh("cat /data/note", "first\nhost")
		reader.Remove()
	}
	writer.Await("ready", "")
}
