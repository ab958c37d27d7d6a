package lab

import (
	"cmp"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	kubeconfig "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"github.com/torpor/torpor/deploy"
)

const etcdURL = "http://127.0.0.1:2379"

// featureGates turns on the pod fields that later releases of Kubernetes have by default.
const featureGates = "ImageVolume=true,EnvFiles=true,ContainerRestartRules=true,ClusterTrustBundle=true,ClusterTrustBundleProjection=true"

// auditPolicy records which Secrets and ConfigMaps the nodes ask for, and what they write.
const auditPolicy = `apiVersion: audit.k8s.io/v1
kind: Policy
rules:
  - {level: Metadata, userGroups: ["system:nodes", "system:serviceaccounts:torpor-vms"], resources: [{resources: [secrets, configmaps]}]}
  - {level: Metadata, userGroups: ["system:nodes", "system:serviceaccounts:torpor-vms"], verbs: [create, update, patch, delete], omitStages: [RequestReceived]}
`

// Start runs the control plane, the registry and the nodes in a new sandbox. It returns when the nodes accept pods.
func (in *Inside) Start(ctx context.Context, out io.Writer) error {
	if err := errors.Join(createHub(), in.writeCredentials()); err != nil {
		return fmt.Errorf("prepare the lab: %w", err)
	}
	client, err := Client()
	if err != nil {
		return err
	}
	fmt.Fprintln(out, "Starting etcd, the API server and the registry...")
	api, err := in.startAPIServer(ctx)
	if err != nil {
		return err
	}
	if err := in.startRegistry(ctx); err != nil {
		return err
	}
	if err := api.await(ctx, func(ctx context.Context) error {
		return client.CoreV1().RESTClient().Get().AbsPath("/readyz").Do(ctx).Error()
	}); err != nil {
		return err
	}
	if err := os.CopyFS(in.path("deploy"), deploy.Manifests); err != nil {
		return err
	}
	if err := runQuietly(exec.CommandContext(ctx, "kubectl", "create", "--validate=false", "--kustomize", in.path("deploy"))); err != nil {
		return err
	}

	if err := runQuietly(exec.CommandContext(ctx, "kubectl", "annotate", "storageclass", "torpor", "storageclass.kubernetes.io/is-default-class=true")); err != nil {
		return err
	}
	fmt.Fprintln(out, "Starting the scheduler, the controller manager, CoreDNS and the nodes...")
	dns, err := in.startDNS(ctx)
	if err != nil {
		return err
	}
	if err := in.startControllers(ctx, client); err != nil {
		return err
	}
	if err := in.startNodes(ctx, client, out); err != nil {
		return err
	}
	return dns.await(ctx, answers("http://"+dnsReadyAddress+"/ready"))
}

// Client returns an administrator's client for the lab that the caller has entered.
func Client() (kubernetes.Interface, error) {
	config, err := clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG"))
	if err != nil {
		return nil, err
	}
	config.QPS = -1
	return kubernetes.NewForConfig(config)
}

// writeCredentials writes the cluster's keys, and a kubeconfig for an administrator.
func (in *Inside) writeCredentials() error {
	serving, servingKey, servingErr := cert.GenerateSelfSignedCertKey(hubAddress, []net.IP{net.ParseIP(apiService)},
		[]string{"kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local"})
	accountKey, accountErr := keyutil.MakeEllipticPrivateKeyPEM()
	authority, client, key, clientErr := kubeletClient()
	const user = "admin"
	token := rand.Text()
	err := errors.Join(servingErr, accountErr, clientErr, clientcmd.WriteToFile(kubeconfig.Config{
		Clusters:       map[string]*kubeconfig.Cluster{"lab": {Server: "https://" + hubAddress + ":" + apiPort, CertificateAuthorityData: serving}},
		AuthInfos:      map[string]*kubeconfig.AuthInfo{user: {Token: token}},
		Contexts:       map[string]*kubeconfig.Context{"lab": {Cluster: "lab", AuthInfo: user}},
		CurrentContext: "lab",
	}, in.path(user+".kubeconfig")))
	for name, content := range map[string][]byte{
		"serving.crt": serving, "serving.key": servingKey, "accounts.key": accountKey, "tokens.csv": fmt.Appendf(nil, "%s,%s,%[2]s,system:masters\n", token, user),
		"clients.crt": authority, "clients.key": key, "kubelet-client.crt": client, "kubelet-client.key": key, "audit.yaml": []byte(auditPolicy),
	} {
		err = errors.Join(err, os.WriteFile(in.path(name), content, 0o600))
	}
	return err
}

// kubeletClient creates the client certificate that the API server presents to nodes, and the CA that signs it and
// the nodes' own. The two share a key.
func kubeletClient() (authority, client, clientKey []byte, err error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, nil, err
	}
	parent, err := cert.NewSelfSignedCACert(cert.Config{CommonName: "lab", NotBefore: time.Now().Add(-time.Hour)}, key)
	if err != nil {
		return nil, nil, nil, err
	}
	signed, signErr := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject:   pkix.Name{CommonName: "kube-apiserver", Organization: []string{"system:masters"}},
		NotBefore: parent.NotBefore, NotAfter: parent.NotAfter, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}, parent, key.Public(), key)
	clientKey, err = keyutil.MarshalPrivateKeyToPEM(key)
	encode := func(der []byte) []byte {
		return pem.EncodeToMemory(&pem.Block{Type: cert.CertificateBlockType, Bytes: der})
	}
	return encode(parent.Raw), encode(signed), clientKey, errors.Join(signErr, err)
}

func (in *Inside) startAPIServer(ctx context.Context) (service, error) {
	// etcd does not sync, because a lab need not survive a crash and guests keep the disk busy.
	etcd, err := in.start("etcd", nil, "etcd", "--data-dir=data", "--unsafe-no-fsync",
		"--listen-client-urls="+etcdURL, "--advertise-client-urls="+etcdURL, "--listen-peer-urls=http://127.0.0.1:2380")
	if err == nil {
		err = etcd.await(ctx, answers(etcdURL+"/health"))
	}
	if err != nil {
		return service{}, err
	}
	program := strings.Fields(cmp.Or(os.Getenv(APIServerVariable), "kube-apiserver"))
	return in.start("kube-apiserver", nil, append(program, "--etcd-servers="+etcdURL,
		"--bind-address="+hubAddress, "--advertise-address="+hubAddress, "--secure-port="+apiPort,
		"--tls-cert-file=../serving.crt", "--tls-private-key-file=../serving.key",
		"--client-ca-file=../clients.crt", "--kubelet-client-certificate=../kubelet-client.crt", "--kubelet-client-key=../kubelet-client.key",
		"--audit-policy-file=../audit.yaml", "--audit-log-path="+in.Log("audit"), "--allow-privileged",
		"--token-auth-file=../tokens.csv", "--enable-bootstrap-token-auth", "--authorization-mode=Node,RBAC", "--enable-admission-plugins=NodeRestriction",
		"--service-account-key-file=../accounts.key", "--service-account-signing-key-file=../accounts.key",
		"--service-account-issuer=https://kubernetes.default.svc", "--service-cluster-ip-range="+serviceCIDR,
		"--feature-gates="+featureGates, "--runtime-config=certificates.k8s.io/v1beta1=true")...)
}

func (in *Inside) startControllers(ctx context.Context, client kubernetes.Interface) error {
	common := []string{"--kubeconfig=../admin.kubeconfig", "--leader-elect=false"}
	scheduler, err := in.start("kube-scheduler", nil, append([]string{"kube-scheduler", "--secure-port=0"}, common...)...)
	if err != nil {
		return err
	}
	manager, err := in.start("kube-controller-manager", nil, append([]string{"kube-controller-manager", "--secure-port=0",
		"--service-account-private-key-file=../accounts.key", "--root-ca-file=../serving.crt", "--flex-volume-plugin-dir=plugins",
		"--cluster-signing-cert-file=../clients.crt", "--cluster-signing-key-file=../clients.key",
		"--allocate-node-cidrs", "--cluster-cidr=" + podCIDRs}, common...)...)
	if err != nil {
		return err
	}
	// The API server admits no pod until its namespace has the default ServiceAccount.
	hasAccount := func(ctx context.Context) error {
		_, err := client.CoreV1().ServiceAccounts(metav1.NamespaceDefault).Get(ctx, "default", metav1.GetOptions{})
		return err
	}
	if err := manager.await(ctx, hasAccount); err != nil {
		return err
	}
	return scheduler.await(ctx, hasAccount) // This only notices if the scheduler has exited.
}
