package test

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/crane"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"golang.org/x/crypto/bcrypt"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/cert"

	"github.com/torpor/torpor/test/testenv"
)

func withImage(reference string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) { pod.Spec.Containers[0].Image = reference }
}

// counting goes on until /ram/stop exists. It counts in memory and, past every
// cache, on the disk, and notes if it ever reads back another number than it wrote.
const counting = `(n=0; until [ -e /ram/stop ]; do n=$((n+1)); echo $n | dd of=/count bs=4096 conv=sync,notrunc oflag=direct; ` +
	`[ "$(dd if=/count bs=4096 iflag=direct | head -n 1)" = $n ] || echo $n >>/ram/torn; done; echo $n >/ram/stopped) </dev/null >/dev/null 2>&1 & ` +
	`until [ -s /count ]; do :; done`

func TestASnapshotCostsWhatChangedAndNeedsNothingElse(t *testing.T) {
	r := newRig(t)
	image := os.Getenv("LAB_IMAGE") + "-moving"
	testenv.Must(t, crane.Copy(os.Getenv("LAB_IMAGE"), image))
	g := r.create("thrifty", "node-1", withShell("256Mi"), withImage(image))
	const sums = "sync; echo 1 >/proc/sys/vm/drop_caches; md5sum /ram/noise /noise /more /bin/busybox"
	g.shell("head -c 4000000 /dev/urandom >/ram/noise; head -c 4000000 /dev/urandom >/noise; sync", nil)
	first := r.rise(g.hibernate, pushedBytes, logicalBytes)

	g.wake()
	want := g.shell("head -c 1000000 /dev/urandom >/more; "+sums, nil)
	g.shell(counting, nil)
	before := r.registryBytes()
	second := r.rise(g.hibernate, pushedBytes, changedBytes)
	if stored := r.registryBytes() - before; second[0] < 1e6 || second[0] > first[0]/8 || second[1] > first[1]/4 || stored != second[0] {
		t.Errorf("first %.0f bytes were sent of %.0f; then %.0f for %.0f changed, and %.0f arrived", first[0], first[1], second[0], second[1], stored)
	}

	// The image's tag moves, and the registry forgets that image and the first snapshot.
	g.remove()
	testenv.Must(t, crane.Push(empty.Image, image))
	r.collectGarbage()
	g = r.create("thrifty", "node-2", withShell("256Mi"), withImage(image))
	if got := g.shell(sums, nil); got != want {
		t.Errorf("the files were\n%s and are\n%s", want, got)
	}
	const stop = "touch /ram/stop; until [ -s /ram/stopped ]; do :; done; cat /ram/stopped; dd if=/count bs=4096 iflag=direct 2>/dev/null | head -n 1; [ ! -e /ram/torn ]"
	if counted := strings.Fields(g.shell(stop, nil)); len(counted) != 2 || counted[0] != counted[1] {
		t.Errorf("memory and disk have counted to %q", counted)
	}
}

func TestADiskThatLooksLikeAnotherFormatReachesNoHostFile(t *testing.T) {
	r := newRig(t)
	secret := filepath.Join(t.TempDir(), "secret")
	testenv.Must(t, os.WriteFile(secret, []byte(strings.Repeat("of the host", 1<<16)), 0o600))
	g := r.create("mimic", "node-1", withShell("128Mi"))
	// The header of a qcow2 overlay on that file, where ext4 keeps nothing.
	header := fmt.Sprintf(`QFI\373\0\0\0\2\0\0\0\0\0\0\0\110\0\0\0\%o\0\0\0\20\0\0\0\0\0\20\0\0%s%s`, len(secret), strings.Repeat(`\0`, 40), secret)
	const read = "echo 3 >/proc/sys/vm/drop_caches; head -c 1024 /dev/vda | md5sum"
	want := g.shell("printf '"+header+"' | dd of=/dev/vda conv=fsync 2>/dev/null; "+read, nil)
	data := filepath.Join(g.files(), "data")
	g.hibernate()
	start := make([]byte, 4)
	disk := testenv.Value(os.Open(filepath.Join(data, "disk")))(t)
	defer disk.Close()
	testenv.Value(disk.Read(start))(t)
	testenv.Must(t, os.RemoveAll(data))
	if g.wake(); string(start) != "QFI\xfb" || g.shell(read, nil) != want {
		t.Errorf("the disk starts with %q, or reads differently after the wake", start)
	}
}

// private starts a registry that wants TLS and the password of "team".
func (r *rig) private() (address, authority string) {
	host, _, _ := strings.Cut(os.Getenv("OCI_REGISTRY"), ":")
	dir := r.TempDir()
	chain, key, err := cert.GenerateSelfSignedCertKey(host, []net.IP{net.ParseIP(host)}, nil)
	testenv.Must(r, err)
	hash := testenv.Value(bcrypt.GenerateFromPassword([]byte("sesame"), bcrypt.MinCost))(r)
	for name, content := range map[string][]byte{"chain": chain, "key": key, "users": append([]byte("team:"), hash...)} {
		testenv.Must(r, os.WriteFile(filepath.Join(dir, name), content, 0o600))
	}
	testenv.Serve(r, host+":5443", "REGISTRY_HTTP_TLS_CERTIFICATE="+dir+"/chain", "REGISTRY_HTTP_TLS_KEY="+dir+"/key",
		"REGISTRY_AUTH=htpasswd", "REGISTRY_AUTH_HTPASSWD_REALM=test", "REGISTRY_AUTH_HTPASSWD_PATH="+dir+"/users")
	return host + ":5443", dir + "/chain"
}

func (r *rig) asTeam(authority string) []crane.Option {
	trusting := testenv.Value(rest.TransportFor(&rest.Config{TLSClientConfig: rest.TLSClientConfig{CAFile: authority}}))(r)
	return []crane.Option{crane.WithTransport(trusting), crane.WithAuth(&authn.Basic{Username: "team", Password: "sesame"})}
}

func TestAPrivateRegistryAndEncryption(t *testing.T) {
	r := newRig(t)
	address, authority := r.private()
	asTeam := r.asTeam(authority)
	testenv.Must(t, crane.Push(testenv.Value(crane.Pull(os.Getenv("LAB_IMAGE")))(t), address+"/image", asTeam...))
	dir := t.TempDir()
	keys := filepath.Join(dir, "keys")
	testenv.Must(t, os.WriteFile(keys, []byte(strings.Repeat("ab", 32)), 0o600))
	settings := []string{"--oci-registry=" + address + "/vms", "--registry-ca=" + authority, "--snapshot-key-file=" + keys}
	r.reconfigure(append(settings, "--snapshot-budget=0")...)

	g := r.create("private", "node-2", withImage(address+"/image"), func(pod *corev1.Pod) {
		pod.Spec.ImagePullSecrets = []corev1.LocalObjectReference{{Name: "login"}}
	})
	g.await("creating", `secrets "login" not found`)
	login := fmt.Appendf(nil, `{"auths": {%q: {"username": "team", "password": "sesame"}}}`, address)
	secrets := r.client.CoreV1().Secrets(g.pod.Namespace)
	testenv.Value(secrets.Create(r.ctx, &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: "login"}, Type: corev1.SecretTypeDockerConfigJson, Data: map[string][]byte{corev1.DockerConfigJsonKey: login},
	}, metav1.CreateOptions{}))(t)
	token := g.page()
	g.hibernate()
	g.awaitEvent(corev1.EventTypeNormal, "LocalCopyDropped")

	// The command has Docker's configuration in place of the pod's secret.
	testenv.Must(t, os.WriteFile(filepath.Join(dir, "config.json"), login, 0o600))
	list := exec.CommandContext(r.ctx, "torpor", append([]string{"snapshot", "ls", "vk-default-private", "-o", "json", "--state-dir=" + r.dir.StateDir("node-2")}, settings...)...)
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

	g.wake()
	g.wantPage(token)
	// As when a namespace is deleted, the secret goes before the pod.
	testenv.Must(t, secrets.Delete(r.ctx, "login", metav1.DeleteOptions{}))
	g.remove()
	_, err := crane.Digest(address+"/vms/vk-default-private:hibernate", asTeam...)
	testenv.Refused(t, err, "MANIFEST_UNKNOWN")
}
