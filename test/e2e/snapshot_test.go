package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/crane"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// counting is a script that counts until /ram/stop exists. It counts both in memory and on the disk, bypassing the caches,
// and notes in /ram/torn if the two ever differ.
const counting = `(n=0; until [ -e /ram/stop ]; do n=$((n+1)); echo $n | dd of=/count bs=4096 conv=sync,notrunc oflag=direct; ` +
	`[ "$(dd if=/count bs=4096 iflag=direct | head -n 1)" = $n ] || echo $n >>/ram/torn; done; echo $n >/ram/stopped) </dev/null >/dev/null 2>&1 & ` +
	`until [ -s /count ]; do :; done`

func TestASnapshotCostsWhatChangedAndNeedsNothingElse(t *testing.T) {
	r := rig.New(t)
	image := os.Getenv("LAB_IMAGE") + "-moving"
	testenv.Must(t, crane.Copy(os.Getenv("LAB_IMAGE"), image))
	g := r.Create("thrifty", "node-1", rig.WithShell("256Mi"), rig.WithImage(image))
	const sums = "sync; echo 1 >/proc/sys/vm/drop_caches; md5sum /ram/noise /noise /more /bin/busybox"
	g.Shell("head -c 4000000 /dev/urandom >/ram/noise; head -c 4000000 /dev/urandom >/noise; sync", nil)
	first := r.Increase(g.Hibernate, rig.PushedBytes, rig.LogicalBytes)

	g.Wake()
	want := g.Shell("head -c 1000000 /dev/urandom >/more; "+sums, nil)
	g.Shell(counting, nil)
	before := r.RegistryBytes()
	second := r.Increase(g.Hibernate, rig.PushedBytes, rig.ChangedBytes)
	if stored := r.RegistryBytes() - before; second[0] < 1e6 || second[0] > first[0]/8 || second[1] > first[1]/4 || stored != second[0] {
		t.Errorf("first %.0f bytes were sent of %.0f; then %.0f for %.0f changed, and %.0f arrived", first[0], first[1], second[0], second[1], stored)
	}

	// The image's tag moves, and the registry's garbage collector removes the old image and the first snapshot.
	g.Remove()
	testenv.Must(t, crane.Push(empty.Image, image))
	r.CollectGarbage()
	g = r.Create("thrifty", "node-2", rig.WithShell("256Mi"), rig.WithImage(image))
	if got := g.Shell(sums, nil); got != want {
		t.Errorf("the files were\n%s and are\n%s", want, got)
	}
	const stop = "touch /ram/stop; until [ -s /ram/stopped ]; do :; done; cat /ram/stopped; dd if=/count bs=4096 iflag=direct 2>/dev/null | head -n 1; [ ! -e /ram/torn ]"
	if counted := strings.Fields(g.Shell(stop, nil)); len(counted) != 2 || counted[0] != counted[1] {
		t.Errorf("memory and disk have counted to %q", counted)
	}
}

func TestAFirstPushSendsNoImageOrKernelThatAnotherNodeHasPushed(t *testing.T) {
	r := rig.New(t)
	first, second := r.Create("pioneer", "node-2"), r.Create("follower", "node-1")
	first.Page()
	second.Page()
	data := dataDir(second)
	first.Hibernate()
	sent := int64(r.Increase(second.Hibernate, rig.PushedBytes)[0])

	layersOf := func(g *rig.Guest) []v1.Descriptor {
		manifest := testenv.Value(crane.Manifest(os.Getenv("OCI_REGISTRY") + "/" + g.VMName() + ":hibernate"))(t)
		return testenv.Value(v1.ParseManifest(bytes.NewReader(manifest)))(t).Layers
	}
	var shared, own int64
	earlier := layersOf(first)
	for _, layer := range layersOf(second) {
		if slices.ContainsFunc(earlier, func(d v1.Descriptor) bool { return d.Digest == layer.Digest }) {
			shared += layer.Size
		} else {
			own += layer.Size
		}
	}
	// These two files are compressed already.
	known := testenv.Value(os.Stat(filepath.Join(data, "kernel")))(t).Size() + testenv.Value(os.Stat(filepath.Join(data, "modules")))(t).Size()
	if shared < known*95/100 || sent < own || sent > own+known/20 {
		t.Errorf("it has sent %d bytes for %d of its own, and shares %d where its kernel and modules have %d", sent, own, shared, known)
	}
}

func TestADiskThatLooksLikeAnotherFormatReachesNoHostFile(t *testing.T) {
	r := rig.New(t)
	secret := filepath.Join(t.TempDir(), "secret")
	testenv.Must(t, os.WriteFile(secret, []byte(strings.Repeat("of the host", 1<<16)), 0o600))
	g := r.Create("mimic", "node-1", rig.WithShell("128Mi"))
	// The guest writes the header of a qcow2 overlay on that file into the start of its disk, which ext4 does not use.
	header := fmt.Sprintf(`QFI\373\0\0\0\2\0\0\0\0\0\0\0\110\0\0\0\%o\0\0\0\20\0\0\0\0\0\20\0\0%s%s`, len(secret), strings.Repeat(`\0`, 40), secret)
	const read = "echo 3 >/proc/sys/vm/drop_caches; head -c 1024 /dev/vda | md5sum"
	want := g.Shell("printf '"+header+"' | dd of=/dev/vda conv=fsync 2>/dev/null; "+read, nil)
	data := filepath.Join(g.VMDir(), "data")
	g.Hibernate()
	start := make([]byte, 4)
	disk := testenv.Value(os.Open(filepath.Join(data, "disk")))(t)
	defer disk.Close()
	testenv.Value(disk.Read(start))(t)
	testenv.Must(t, os.RemoveAll(data))
	g.Wake()
	if string(start) != "QFI\xfb" || g.Shell(read, nil) != want {
		t.Errorf("the disk starts with %q, or reads differently after the wake", start)
	}
}

func TestAPrivateRegistryAndEncryption(t *testing.T) {
	r := rig.New(t)
	address, authority := startPrivateRegistry(r)
	asTeam := teamLogin(r, authority)
	testenv.Must(t, crane.Push(testenv.Value(crane.Pull(os.Getenv("LAB_IMAGE")))(t), address+"/image", asTeam...))
	dir := t.TempDir()
	keys := filepath.Join(dir, "keys")
	testenv.Must(t, os.WriteFile(keys, []byte(strings.Repeat("ab", 32)), 0o600))
	settings := []string{"--oci-registry=" + address + "/vms", "--registry-ca=" + authority, "--snapshot-key-file=" + keys}
	r.RestartNode2(append(settings, "--snapshot-budget=0")...)

	g := r.Create("private", "node-2", rig.WithImage(address+"/image"), func(pod *corev1.Pod) {
		pod.Spec.ImagePullSecrets = []corev1.LocalObjectReference{{Name: "login"}}
	})
	g.Await("creating", `secrets "login" not found`)
	login := fmt.Appendf(nil, `{"auths": {%q: {"username": "team", "password": "sesame"}}}`, address)
	secrets := r.Client.CoreV1().Secrets(g.Pod.Namespace)
	testenv.Value(secrets.Create(r.Ctx, &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: "login"}, Type: corev1.SecretTypeDockerConfigJson, Data: map[string][]byte{corev1.DockerConfigJsonKey: login},
	}, metav1.CreateOptions{}))(t)
	token := g.Page()
	g.Hibernate()
	g.AwaitEvent(corev1.EventTypeNormal, "LocalCopyDropped")

	// The torpor command logs in with Docker's configuration, since it cannot read the pod's Secret.
	testenv.Must(t, os.WriteFile(filepath.Join(dir, "config.json"), login, 0o600))
	list := exec.CommandContext(r.Ctx, "torpor", append([]string{"snapshot", "ls", "vk-default-private", "-o", "json", "--state-dir=" + r.Lab.StateDir("node-2")}, settings...)...)
	list.Env = append(os.Environ(), "DOCKER_CONFIG="+dir)
	var listed []struct {
		Name, Pod string
		Node      *struct{}
		Registry  struct{ State, Key string }
	}
	testenv.Must(t, json.Unmarshal(testenv.Value(list.Output())(t), &listed))
	if len(listed) != 1 || listed[0].Pod != "default/private" || listed[0].Node != nil || listed[0].Registry.State != "stored" || listed[0].Registry.Key == "" {
		t.Errorf("listed %+v", listed)
	}

	g.Wake()
	g.WantPage(token)
	// The Secret is deleted before the pod, as happens when a namespace is deleted.
	testenv.Must(t, secrets.Delete(r.Ctx, "login", metav1.DeleteOptions{}))
	g.Remove()
	_, err := crane.Digest(address+"/vms/vk-default-private:hibernate", asTeam...)
	testenv.Refused(t, err, "MANIFEST_UNKNOWN")
}
