package e2e

import (
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/host/process"
	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/provider/api"
	"github.com/torpor/torpor/provider/keys"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

func certificateOf(r *rig.Rig, node string) string {
	return filepath.Join(r.Lab.StateDir(node), "credentials", "client.pem")
}

// asNode returns a function that runs kubectl with a node's certificate, and returns its error.
func asNode(r *rig.Rig, node string) func(args ...string) error {
	flags := []string{
		"--kubeconfig=" + os.DevNull, "--server=https://" + rig.Hub + ":6443", "--certificate-authority=" + filepath.Join(string(r.Lab), "serving.crt"),
		"--client-certificate=" + certificateOf(r, node), "--client-key=" + certificateOf(r, node),
	}
	return func(args ...string) error {
		if got := r.Kubectl("", append(flags, args...)...); got.Code != 0 {
			return errors.New(got.Stderr)
		}
		return nil
	}
}

func TestANodeHasNoPowerOverAnothersPodsSecretsAndVMs(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	inVault := r.InNamespace("vault")
	r.Apply("{apiVersion: v1, kind: Secret, metadata: {name: theirs, namespace: vault}}\n---\n{apiVersion: v1, kind: Secret, metadata: {name: mine}}")
	quick := r.WithSpec("terminationGracePeriodSeconds: 1")
	// That its state ends with a controller gives other nodes no more power over it.
	r.Apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: owner, namespace: vault}}")
	owner := metav1.OwnerReference{APIVersion: "v1", Kind: "ConfigMap", Name: "owner", Controller: new(true)}
	owner.UID = types.UID(r.MustKubectl("get", "configmap/owner", "--namespace=vault", "--output=jsonpath={.metadata.uid}"))
	theirs := r.Create("theirs", "node-2", quick, inVault, r.WithContainer("envFrom: [{secretRef: {name: theirs}}]"),
		rig.Annotated(keys.KeepWithControllerAnnotation, "true"), func(pod *corev1.Pod) { pod.OwnerReferences = []metav1.OwnerReference{owner} })
	defer theirs.Annotate(keys.KeepWithControllerAnnotation, "")
	mine := r.Create("mine", "node-1", quick, r.WithContainer("envFrom: [{secretRef: {name: mine}}]"))
	theirs.Await("ready", "")
	mine.Await("ready", "")
	node1 := asNode(r, "node-1")

	stored := testenv.Value(r.Client.CoordinationV1().Leases("torpor-vms").List(r.Ctx, metav1.ListOptions{LabelSelector: "torpor.vm/namespace=vault"}))(t).Items[0]
	record := stored.Annotations["torpor.vm/deed"]
	const last, editorOf = "}]}", "system:serviceaccount:torpor-vms:torpor-editor-"
	const editor = "--as=" + editorOf + "node-1"
	// These only try a change of that VM's Lease, which stays as it is.
	replaceLease := func(edit func(*metav1.ObjectMeta)) []string {
		lease, path := stored.DeepCopy(), filepath.Join(t.TempDir(), "lease.json")
		edit(&lease.ObjectMeta)
		lease.APIVersion, lease.Kind = "coordination.k8s.io/v1", "Lease"
		testenv.Must(t, os.WriteFile(path, testenv.Value(json.Marshal(lease))(t), 0o600))
		return []string{"replace", editor, "--raw=/apis/coordination.k8s.io/v1/namespaces/torpor-vms/leases/" + stored.Name + "?dryRun=All", "--filename=" + path}
	}
	rewrite := func(old, replacement string) []string {
		if !strings.Contains(record, old) {
			t.Fatalf("%s is not in %s", old, record)
		}
		return replaceLease(func(m *metav1.ObjectMeta) {
			m.Annotations["torpor.vm/deed"] = strings.Replace(record, old, replacement, 1)
		})
	}
	permit := func(text string) string {
		return fmt.Sprintf(`{"metadata": {"annotations": {"permit.torpor.vm/%s": %q}}}`, stored.Name, text+" "+stored.ResourceVersion)
	}
	const account = "namespaces/torpor-vms/serviceaccounts/torpor-editor-"
	// A permit by a pod of another namespace is of no use.
	r.MustKubectl("patch", "serviceaccount", "torpor-editor-node-1", "--namespace=torpor-vms", "--patch", permit("default mine"))
	entry := func(uid, node, more string) string {
		return fmt.Sprintf(`},{"namespaceUid":%q,"node":%q,"machine":"m"%s}]}`, uid, node, more)
	}
	vault := r.MustKubectl("get", "namespace", "vault", "--output=jsonpath={.metadata.uid}")
	extend := `{"metadata": {"annotations": {"torpor.vm/eviction-toleration": "{}"}}}`

	for _, args := range [][]string{
		{"get", "secret", "mine"}, {"get", "pod", "mine"}, {"get", "secret", "torpor-snapshot-keys", "--namespace=torpor-vms"},
		{"get", "pods", "--all-namespaces"},
		rewrite(last, `,"copies":[{"node":"node-1","machine":"m","snapshot":"s"}]`+last),
		rewrite(last, `,"recheck":true`+last), rewrite(last, `,"digest":"sha256:00"`+last),
		rewrite(last, entry("an-earlier-namespace", "node-1", "")),
	} {
		testenv.Must(t, node1(args...))
	}
	for _, args := range [][]string{
		{"get", "secret", "theirs", "--namespace=vault"}, {"get", "secrets", "--all-namespaces"}, {"get", "secrets", "--namespace=torpor-vms"},
		{"delete", "secret", "torpor-snapshot-keys", "--namespace=torpor-vms", "--dry-run=server"},
		{"create", "token", "default", "--namespace=vault"}, {"create", "token", "default"},
		{"get", "pod", "theirs", "--namespace=vault"}, {"delete", "pod", "theirs", "--namespace=vault", "--dry-run=server"},
		{"exec", "theirs", "--namespace=vault", "--", "true"}, {"get", "--raw=/api/v1/nodes/node-2/proxy/pods"},
		{"get", "namespaces", "--as=system:node:node-2"}, {"get", "namespaces", "--as=" + editorOf + "node-2"}, {"get", "namespaces", editor, "--as-group=system:masters"},
		{"delete", "lease", stored.Name, "--namespace=torpor-vms", "--dry-run=server"},
		{"delete", "lease", stored.Name, "--namespace=torpor-vms", "--dry-run=server", editor},
		rewrite(`"node":"node-2"`, `"node":"node-1"`), rewrite(`"node":"node-2"`, `"node":"removed"`), rewrite(string(owner.UID), "ended"),
		rewrite(`,"pod":`, `,"released":true,"discarded":true,"pod":`), rewrite(record, "{}"), rewrite(`"vm":"`, `"vm":"x`),
		rewrite(last, `,"copies":[{"node":"node-3","machine":"m","discarded":true}]`+last),
		rewrite(last, entry(vault, "node-1", "")), rewrite(last, entry("other", "node-1", fmt.Sprintf(`,"namespaceUID":%q`, vault))),
		replaceLease(func(m *metav1.ObjectMeta) { m.Labels["torpor.vm/namespace"] = "default" }), replaceLease(func(m *metav1.ObjectMeta) { m.Labels = nil }),
		replaceLease(func(m *metav1.ObjectMeta) {
			m.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: "gone", UID: "gone"}}
		}),
	} {
		if err := node1(args...); err == nil || !strings.Contains(strings.ToLower(err.Error()), "forbidden") {
			t.Errorf("node-1 runs kubectl %q: %v", args, err)
		}
	}
	mirror := filepath.Join(t.TempDir(), "mirror.json")
	testenv.Must(t, os.WriteFile(mirror, fmt.Appendf(nil, `{"apiVersion": "v1", "kind": "Pod", "spec": {"nodeName": "node-1", "containers": [{"name": "c", "image": "i"}]},
		"metadata": {"name": "mirror", "annotations": {"kubernetes.io/config.mirror": "1"},
			"ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": "node-1", "uid": %q, "controller": true}]}}`,
		r.MustKubectl("get", "node", "node-1", "--output=jsonpath={.metadata.uid}")), 0o600))
	testenv.Refused(t, node1("create", "--raw=/api/v1/namespaces/vault/pods?dryRun=All", "--filename="+mirror), "creates no pods")
	testenv.Must(t, asNode(r, "node-2")("delete", "lease", stored.Name, "--namespace=torpor-vms", "--dry-run=server", "--as="+editorOf+"node-2"))

	wantOwnCheckpointsOnly(r, node1)

	// kubectl would read each object first, which these users may not.
	for _, c := range []struct {
		user, path, patch string
		allowed           bool
	}{
		{editorOf + "node-1", "namespaces/default/pods/mine", extend, true},
		{editorOf + "node-1", "namespaces/vault/pods/theirs", extend, false},
		{editorOf + "node-1", "namespaces/default/pods/mine", `{"metadata": {"labels": {"app": "trusted"}}}`, false},
		{editorOf + "node-1", "namespaces/default/pods/mine", `{"metadata": {"annotations": {"vm.cocoonstack.io/name": "other"}}}`, false},
		{editorOf + "node-1", "namespaces/default/pods/mine", `{"spec": {"containers": [{"name": "main", "image": "other"}]}}`, false},
		{editorOf + "node-1", "nodes/node-1/status", `{"metadata": {"labels": {"node-role.kubernetes.io/cocoon-vm": null}}}`, true},
		{editorOf + "node-1", "nodes/node-1/status", `{"metadata": {"labels": {"node-restriction.kubernetes.io/trusted": ""}}}`, false},
		{editorOf + "node-1", "nodes/node-2/status", `{"metadata": {"labels": {"node-role.kubernetes.io/cocoon-vm": null}}}`, false},
		{"", account + "node-1", permit("vault theirs"), false},
		{"", account + "node-1", permit("vault mine"), false},
		{"", account + "node-1", permit("default mine"), true},
		{"", account + "node-1", `{"metadata": {"labels": {"torpor.vm/node-name": null}}}`, false},
		{"", account + "node-2", permit("default mine"), false},
		{editorOf + "node-1", account + "node-1", permit("vault theirs"), false},
		{"", "namespaces/default/pods/mine/status", `{"status": {"message": "changed"}}`, true},
		{"", "namespaces/vault/pods/theirs/status", `{"status": {"message": "changed"}}`, false},
		{"", "nodes/node-2/status", `{"metadata": {"annotations": {"torpor.vm/subnet": ""}}}`, false},
	} {
		file := certificateOf(r, "node-1")
		client := kubernetes.NewForConfigOrDie(&rest.Config{
			Host: "https://" + rig.Hub + ":6443", Impersonate: rest.ImpersonationConfig{UserName: c.user},
			TLSClientConfig: rest.TLSClientConfig{CAFile: filepath.Join(string(r.Lab), "serving.crt"), CertFile: file, KeyFile: file},
		})
		err := client.CoreV1().RESTClient().Patch(types.StrategicMergePatchType).AbsPath("api/v1", c.path).Param("dryRun", "All").Body([]byte(c.patch)).Do(r.Ctx).Error()
		if c.allowed && err != nil || !c.allowed && !apierrors.IsForbidden(err) {
			t.Errorf("%+v: %v", c, err)
		}
	}
}

// reissue replaces a node's certificate by one that the cluster has signed a year before it ends.
func reissue(r *rig.Rig, node string, ends time.Time) {
	authority := testenv.Value(tls.LoadX509KeyPair(filepath.Join(string(r.Lab), "clients.crt"), filepath.Join(string(r.Lab), "clients.key")))(r)
	pair := testenv.Value(tls.LoadX509KeyPair(certificateOf(r, node), certificateOf(r, node)))(r)
	pair.Leaf.NotBefore, pair.Leaf.NotAfter = ends.AddDate(-1, 0, 0), ends
	signed := testenv.Value(x509.CreateCertificate(rand.Reader, pair.Leaf, authority.Leaf, pair.Leaf.PublicKey, authority.PrivateKey))(r)
	text := append(pem.EncodeToMemory(&pem.Block{Type: cert.CertificateBlockType, Bytes: signed}), testenv.Value(keyutil.MarshalPrivateKeyToPEM(pair.PrivateKey))(r)...)
	testenv.Must(r, os.WriteFile(certificateOf(r, node), text, 0o600))
}

func TestIncidentOfACertificateThatEnds(t *testing.T) {
	r := rig.New(t)
	g := r.Create("patient", "node-2", r.WithSpec("terminationGracePeriodSeconds: 1"))
	token := g.Page()
	awaitFresh := func() {
		testenv.Eventually(t, func() error {
			pair, err := tls.LoadX509KeyPair(certificateOf(r, "node-2"), certificateOf(r, "node-2"))
			return errors.Join(err, rig.Same("the certificate is fresh", err == nil && time.Until(pair.Leaf.NotAfter) > 24*time.Hour, true))
		})
	}

	// A token can ask only for its own node's certificate.
	own := r.Admit("node-2")
	r.Cleanup(func() {
		r.Run("cp", r.Admit("node-2", "--valid-for=720h"), r.Lab.Kubeconfig("node-2"))
		r.RestartNode2()
	})
	testenv.Eventually(t, func() error {
		return rig.Same("the token works", r.Kubectl("", "--kubeconfig="+own, "get", "nodes").Code, 0)
	})
	r.WantRefusal("forbidden", "--kubeconfig="+own, "--as=system:node:node-1", "--as-group=system:nodes", "get", "nodes")
	key := testenv.Value(keyutil.ParsePrivateKeyPEM(testenv.Value(keyutil.MakeEllipticPrivateKeyPEM())(t)))(t)
	for _, as := range []rest.ImpersonationConfig{{}, {UserName: "system:node:node-2", Groups: []string{"system:nodes"}}} {
		config := testenv.Value(clientcmd.BuildConfigFromFlags("", own))(t)
		config.Impersonate = as
		request := testenv.Value(cert.MakeCSR(key, &pkix.Name{CommonName: "system:node:node-1", Organization: []string{"system:nodes"}}, nil, nil))(t)
		_, err := kubernetes.NewForConfigOrDie(config).CertificatesV1().CertificateSigningRequests().Create(r.Ctx, &certificatesv1.CertificateSigningRequest{
			ObjectMeta: metav1.ObjectMeta{Name: "usurper"},
			Spec:       certificatesv1.CertificateSigningRequestSpec{Request: request, SignerName: certificatesv1.KubeAPIServerClientKubeletSignerName, Usages: []certificatesv1.KeyUsage{"client auth", "digital signature"}},
		}, metav1.CreateOptions{})
		testenv.Refused(t, err, "forbidden")
	}

	// The node renews its certificate without a token.
	expired := r.Admit("node-2", "--valid-for=1ns")
	r.Run("torpor-lab", "node", "stop", "node-2")
	reissue(r, "node-2", time.Now().Add(time.Hour))
	r.Run("torpor-lab", "node", "start", "node-2", "--", "--kubeconfig="+expired)
	awaitFresh()

	r.Run("torpor-lab", "node", "stop", "node-2")
	reissue(r, "node-2", time.Now().Add(-time.Hour))
	daemon := r.StartDaemon([]string{"TORPOR_GUEST_KERNEL=" + testenv.Value(testenv.Tools(t).Kernel())(t)}, "nsenter", "--net="+r.NetNS("node-2"), "torpor", "node",
		"--state-dir="+r.Lab.StateDir("node-2"), "--subnet=10.201.2.0/24", "--kubeconfig="+expired, "--cgroup=off")
	r.AwaitOnNode2("certificate expired at .* run `torpor kubeconfig node-2`", "vm", "describe", g.VMName())
	r.WantRefusalOnNode2("to rejoin, run `torpor kubeconfig node-2`", "doctor", "--kubeconfig="+expired, "--qemu=off", "--oci-registry=")
	testenv.Must(t, rig.Same("the page", testenv.Value(lab.Get(r.Ctx, "http://"+g.Pod.Status.PodIP))(t), token))
	testenv.Must(t, daemon.Process.Signal(os.Interrupt))
	testenv.Eventually(t, func() error { return rig.Same("the daemon has ended", daemonIsGone(r), true) })

	r.Run("torpor-lab", "node", "start", "node-2", "--", "--kubeconfig="+r.Admit("node-2"))
	awaitFresh()
	g.Hibernate()
	g.Wake()
	g.WantPage(token)

	// The kubelet port has worked all along, and has the cluster's certificate once that is approved.
	g.WantSh("echo reached", "reached")
	requests := r.MustKubectl("get", "csr", "--field-selector=spec.signerName="+certificatesv1.KubeletServingSignerName, `--output=jsonpath={.items[?(@.spec.username=="system:node:node-2")].metadata.name}`)
	r.MustKubectl(append([]string{"certificate", "approve"}, strings.Fields(requests)...)...)
	verifying := &tls.Dialer{Config: &tls.Config{RootCAs: testenv.Value(cert.NewPool(filepath.Join(string(r.Lab), "clients.crt")))(t)}}
	testenv.Eventually(t, func() error {
		conn, err := verifying.DialContext(r.Ctx, "tcp", "10.200.0.12:10250")
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

// daemonIsGone reports whether node-2's state directory is free for another daemon.
func daemonIsGone(r *rig.Rig) bool {
	lock, err := process.Lock(r.Lab.StateDir("node-2"))
	return err == nil && lock.Close() == nil
}

// wantOwnCheckpointsOnly is for a node that has the pod mine in the default namespace, and no pod in the namespace vault.
func wantOwnCheckpointsOnly(r *rig.Rig, node func(...string) error) {
	manifest := func(namespace, name, kind, proof string) string {
		return fmt.Sprintf(`{apiVersion: torpor.vm/v1, kind: VMCheckpoint, spec: {pod: absent%s},
  metadata: {namespace: %s, name: %s, annotations: {torpor.vm/written-for: %s}}}`, kind, namespace, name, proof)
	}
	const scheduled = ", kind: scheduled"
	r.Apply(manifest("vault", "auto", scheduled, "theirs"))
	r.Apply(manifest("default", "held-auto", scheduled, "mine"))
	r.Apply(manifest("default", "held-named", "", "mine"))
	create := func(namespace, proof string) []string {
		path := filepath.Join(r.TempDir(), "checkpoint.yaml")
		testenv.Must(r, os.WriteFile(path, []byte("---\n"+manifest(namespace, "new", scheduled, proof)), 0o600))
		return []string{"create", "--validate=false", "--filename=" + path}
	}
	replace := func(namespace, name, part string, edit func(*api.VMCheckpoint)) []string {
		var object api.VMCheckpoint
		testenv.Must(r, json.Unmarshal([]byte(r.MustKubectl("get", "vmcheckpoint", name, "--namespace="+namespace, "--output=json")), &object))
		edit(&object)
		path := filepath.Join(r.TempDir(), "checkpoint.json")
		testenv.Must(r, os.WriteFile(path, testenv.Value(json.Marshal(object))(r), 0o600))
		return []string{"replace", "--validate=false", "--subresource=" + part, "--filename=" + path}
	}
	label := func(c *api.VMCheckpoint) { c.Labels = map[string]string{"a": "b"} }
	for _, c := range []struct {
		allowed bool
		args    []string
	}{
		{true, create("default", "mine")}, {false, create("vault", "theirs")}, {false, create("vault", "mine")},
		{true, replace("default", "held-named", "", label)}, {false, replace("vault", "auto", "", label)},
		{false, replace("default", "held-named", "status", func(c *api.VMCheckpoint) { c.Status.Snapshot = "forged" })},
		{false, replace("default", "held-named", "", func(c *api.VMCheckpoint) {
			c.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Pod", Name: "gone", UID: "gone"}}
		})},
		{true, []string{"delete", "vmcheckpoint", "held-auto"}}, {false, []string{"delete", "vmcheckpoint", "held-named"}},
		{false, []string{"delete", "vmcheckpoint", "auto", "--namespace=vault"}},
	} {
		if err := node(append(c.args, "--dry-run=server")...); (err == nil) != c.allowed || err != nil && !strings.Contains(err.Error(), "torpor-checkpoints") {
			r.Errorf("the node runs kubectl %q: %v", c.args, err)
		}
	}
}
