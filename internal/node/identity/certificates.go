package identity

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	certificatesv1 "k8s.io/api/certificates/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	kubeconfig "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/certificate"
	"k8s.io/client-go/util/keyutil"

	"github.com/torpor/torpor/internal/base/durable"
)

// store keeps a certificate and its key in one file. Unlike client-go's store, it syncs that file and keeps no earlier keys.
type store struct {
	path, commonName string
	// stored is called with each new pair.
	stored func(*tls.Certificate) error
}

// Current takes a damaged file, or another node's, for none.
func (s store) Current() (*tls.Certificate, error) {
	pair, err := tls.LoadX509KeyPair(s.path, s.path)
	if err != nil || pair.Leaf.Subject.CommonName != s.commonName {
		return nil, new(certificate.NoCertKeyError("there is no certificate in " + s.path))
	}
	return &pair, nil
}

func (s store) Update(public, private []byte) (*tls.Certificate, error) {
	pair, err := tls.X509KeyPair(public, private)
	if err == nil {
		err = writePrivate(s.path, slices.Concat(public, []byte("\n"), private))
	}
	if err == nil && s.stored != nil {
		err = s.stored(&pair)
	}
	return &pair, err
}

func writePrivate(path string, content []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return durable.WriteFile(path, content)
}

func (i *Identity) clientStore() store {
	return store{filepath.Join(i.dir, "client.pem"), nodePrefix + i.Node, i.use}
}

// use sends later requests with the certificate, over new connections.
func (i *Identity) use(pair *tls.Certificate) (err error) {
	config := rest.CopyConfig(i.server)
	for _, der := range pair.Certificate {
		config.CertData = append(config.CertData, pem.EncodeToMemory(&pem.Block{Type: cert.CertificateBlockType, Bytes: der})...)
	}
	config.KeyData, err = keyutil.MarshalPrivateKeyToPEM(pair.PrivateKey)
	if err != nil {
		return err
	}
	transport, err := rest.TransportFor(config)
	if err == nil {
		i.certified.Store(&certified{transport, pair.Leaf.NotAfter})
	}
	return err
}

// manage requests a certificate in the background, and renews it until ctx ends.
func (i *Identity) manage(ctx context.Context, config certificate.Config, addresses ...net.IP) (certificate.Manager, error) {
	config.Ctx = &ctx
	config.Template = &x509.CertificateRequest{Subject: pkix.Name{CommonName: nodePrefix + i.Node, Organization: []string{nodesGroup}}, IPAddresses: addresses}
	config.ClientsetFn = func(*tls.Certificate) (kubernetes.Interface, error) { return kubernetes.NewForConfig(i.Config()) }
	manager, err := certificate.NewManager(&config)
	if err == nil {
		manager.Start()
	}
	return manager, err
}

// Renew gets the node's certificate in the background, and renews it until ctx ends.
func (i *Identity) Renew(ctx context.Context) error {
	_, err := i.manage(ctx, certificate.Config{
		Name: "client", SignerName: certificatesv1.KubeAPIServerClientKubeletSignerName, GetUsages: certificate.DefaultKubeletClientGetUsages, CertificateStore: i.clientStore(),
	})
	return err
}

// Serving requests a certificate for the kubelet port, which waits for an administrator's approval. The returned
// function gives nil until then.
func (i *Identity) Serving(ctx context.Context, address netip.Addr) (func() *tls.Certificate, error) {
	manager, err := i.manage(ctx, certificate.Config{
		Name: "serving", SignerName: certificatesv1.KubeletServingSignerName, GetUsages: certificate.DefaultKubeletServingGetUsages, CertificateStore: i.servingStore(),
	}, address.AsSlice())
	if err != nil {
		return nil, err
	}
	return manager.Current, nil
}

func (i *Identity) servingStore() store {
	return store{path: filepath.Join(i.dir, "serving.pem"), commonName: nodePrefix + i.Node}
}

// HasServing reports whether the cluster has issued a certificate for the kubelet port.
func (i *Identity) HasServing() bool {
	_, err := i.servingStore().Current()
	return err == nil
}

// Kubeconfig returns a kubeconfig with the node's certificate, for another program. A client of client-go notices
// when the certificate is renewed.
func (i *Identity) Kubeconfig() ([]byte, error) {
	if i.Expires().IsZero() {
		return nil, errors.New("the node has no certificate yet; start it first")
	}
	file := i.clientStore().path
	return writeKubeconfig(i.server, &kubeconfig.AuthInfo{ClientCertificate: file, ClientKey: file})
}

func writeKubeconfig(server *rest.Config, user *kubeconfig.AuthInfo) ([]byte, error) {
	server = rest.AnonymousClientConfig(server)
	if err := rest.LoadTLSFiles(server); err != nil {
		return nil, err
	}
	const name = "torpor"
	return clientcmd.Write(kubeconfig.Config{
		Clusters: map[string]*kubeconfig.Cluster{name: {
			Server: server.Host, CertificateAuthorityData: server.CAData, TLSServerName: server.ServerName, InsecureSkipTLSVerify: server.Insecure,
		}},
		AuthInfos:      map[string]*kubeconfig.AuthInfo{name: user},
		Contexts:       map[string]*kubeconfig.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	})
}
