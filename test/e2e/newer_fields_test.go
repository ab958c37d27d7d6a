package e2e

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/cert"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

func newAuthority(t *testing.T) (*x509.Certificate, *ecdsa.PrivateKey) {
	key := testenv.Value(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))(t)
	return testenv.Value(cert.NewSelfSignedCACert(cert.Config{CommonName: "test"}, key))(t), key
}

func asPEM(der []byte) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: cert.CertificateBlockType, Bytes: der}))
}

func TestTrustBundlesHugePagesAndAHookThatCannotRun(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	authority, _ := newAuthority(t)
	anchor := asPEM(authority.Raw)
	g := r.Create("trusting", "node-2", r.WithSpec(`
terminationGracePeriodSeconds: 1
volumes:
  - {name: huge, emptyDir: {medium: HugePages}}
  - name: trust
    projected:
      sources:
        - clusterTrustBundle: {path: all, signerName: example.com/signer, labelSelector: {}}
        - clusterTrustBundle: {path: none, name: absent, optional: true}`),
		r.WithContainer("volumeMounts: [{name: trust, mountPath: /trust}, {name: huge, mountPath: /huge}]"),
		r.WithOthers(`containers: [{name: hooked, command: [sleep, "99999"], lifecycle: {postStart: {tcpSocket: {port: 80}}}, resources: {limits: {memory: 32Mi}}}]`))
	g.Await("creating", "selects no ClusterTrustBundle")
	for _, name := range []string{"one", "two"} {
		r.Apply(fmt.Sprintf(`{apiVersion: certificates.k8s.io/v1beta1, kind: ClusterTrustBundle, metadata: {name: "example.com:signer:%s"},
			spec: {signerName: example.com/signer, trustBundle: %q}}`, name, anchor))
	}
	g.Until("running", func() bool { return g.Container().Ready && g.Named("hooked").LastTerminationState.Terminated != nil })
	g.WantShIn("main", "cat /trust/all /trust/none", strings.TrimSpace(anchor))
	g.WantShIn("main", "fallocate -l 8M /huge/pages && awk '/HugePages_Total/ {print $2}' /proc/meminfo", "4")
	if said := g.Named("hooked").LastTerminationState.Terminated.Message; !strings.Contains(said, "the postStart hook failed: only exec") {
		t.Errorf("the container ended with %q", said)
	}
}

func TestFieldsOfANewerKubernetes(t *testing.T) {
	if os.Getenv(lab.APIServerVariable) == "" {
		testenv.Without(t, testenv.NewerKubernetes, "missing: kube-apiserver 1.37; `make test-newer-kubernetes` takes its path")
	}
	r := rig.New(t)
	g := r.Create("newer", "node-1", rig.Script("echo main >>/shared/order; exec sleep 99999"), r.WithSpec(`
restartPolicy: Never
terminationGracePeriodSeconds: 1
volumes:
  - {name: shared, emptyDir: {medium: Memory, mode: 0750}}
  - {name: identity, projected: {sources: [{podCertificate: {signerName: example.com/signer, keyType: ECDSAP256, credentialBundlePath: bundle}}]}}`),
		r.WithContainer("volumeMounts: [{name: shared, mountPath: /shared, bindMountOptions: [noexec]}, {name: identity, mountPath: /identity}]"),
		r.WithOthers(`
initContainers:
  - {name: first, command: [sh, -c, "echo first | tee -a /shared/order"], volumeMounts: [{name: shared, mountPath: /shared}], resources: {limits: {memory: 32Mi}}}
containers:
  - name: watcher
    command: [sh, -c, "until rm /fail; do sleep 0.1; done 2>/dev/null; exit 88"]
    restartPolicy: Never
    restartPolicyRules: [{action: RestartAllContainers, exitCodes: {operator: In, values: [88]}}]
    resources: {limits: {memory: 32Mi}}`))

	g.Await("creating", "its signer has not answered")
	requests := r.Client.CertificatesV1().PodCertificateRequests(g.Pod.Namespace)
	open := testenv.Value(requests.List(r.Ctx, metav1.ListOptions{}))(t).Items
	if len(open) != 1 {
		t.Fatalf("the node has made %d requests", len(open))
	}
	request := &open[0]
	authority, key := newAuthority(t)
	begin := time.Now().Truncate(time.Second)
	at := func(after time.Duration) *metav1.Time { return &metav1.Time{Time: begin.Add(after)} }
	asked := testenv.Value(x509.ParseCertificateRequest(request.Spec.StubPKCS10Request))(t)
	leaf := testenv.Value(x509.CreateCertificate(rand.Reader, &x509.Certificate{NotBefore: begin, NotAfter: at(time.Hour).Time}, authority, asked.PublicKey, key))(t)
	request.Status = certificatesv1.PodCertificateRequestStatus{
		CertificateChain: asPEM(leaf), NotBefore: at(0), BeginRefreshAt: at(time.Hour / 2), NotAfter: at(time.Hour),
		Conditions: []metav1.Condition{{Type: "Issued", Status: metav1.ConditionTrue, Reason: "Issued", LastTransitionTime: *at(0)}},
	}
	testenv.Value(requests.UpdateStatus(r.Ctx, request, metav1.UpdateOptions{}))(t)
	g.AwaitColumns("2/2 Running")
	bundle := []byte(g.ShIn("main", "cat /identity/bundle"))
	testenv.Value(tls.X509KeyPair(bundle, bundle))(t)
	g.WantShIn("main", "stat -c %a /shared; grep -c '/shared .*noexec' /proc/mounts", "750\n1")

	g.ShIn("watcher", "touch /fail")
	g.Until("restarted", func() bool {
		return g.IsReady() && g.Container().RestartCount == 1 && g.Named("watcher").RestartCount == 1
	})
	g.WantShIn("main", "xargs </shared/order", "first main first main")
	testenv.Must(t, rig.Same("the init container", fmt.Sprint(g.Named("first").RestartCount, " ", g.Logs("--container=first", "--previous")), "1 first\n"))

	// The second restart has a back-off, which a deletion does not wait for.
	g.ShIn("watcher", "touch /fail")
	g.AwaitColumns("0/2 CrashLoopBackOff")
	g.Remove()
}
