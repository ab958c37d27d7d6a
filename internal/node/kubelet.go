package node

import (
	"cmp"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/torpor/torpor/internal/base/textfile"
	"github.com/torpor/torpor/internal/node/config"
	"github.com/torpor/torpor/provider"
)

// rereadCertificate is how long it takes at most until a renewed certificate is served.
const rereadCertificate = 10 * time.Second

// kubeletPort opens the port on which the kubelet API is served.
func (d *daemon) kubeletPort(ctx context.Context) (port provider.KubeletPort, err error) {
	port.ClientCAs = d.Kubelet.ClientCAs
	port.Open = d.Kubelet.Auth == config.AuthNone
	if port.Open {
		d.log.Warn("anyone who reaches the kubelet port can run commands in every guest; see --kubelet-auth")
	}
	port.Certificate, err = d.certificate()
	if err != nil {
		return port, fmt.Errorf("--tls-cert (VK_TLS_CERT) and --tls-key (VK_TLS_KEY): %w", err)
	}
	port.Listener, err = new(net.ListenConfig).Listen(ctx, "tcp", fmt.Sprint(":", d.Kubelet.Port))
	if err != nil {
		return port, fmt.Errorf("--kubelet-port (VK_KUBELET_PORT): %w", err)
	}
	return port, nil
}

// servingCertificate uses the configured files, or else the default files. Without either it asks the cluster, until
// ctx ends, and serves a self-signed certificate while that awaits approval.
func servingCertificate(ctx context.Context, s *config.Settings, log *slog.Logger) (certificateSource, error) {
	k := s.Kubelet
	if k.HasFiles() {
		return fromFiles(cmp.Or(k.Certificate, config.DefaultCertificate), cmp.Or(k.Key, config.DefaultKey), log)
	}
	meanwhile, err := selfSigned(s.Node)
	if err != nil || s.Identity() == nil {
		return meanwhile, err
	}
	issued, err := s.Identity().Serving(ctx, s.Node.Address)
	return func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		if pair := issued(); pair != nil {
			return pair, nil
		}
		return meanwhile(hello)
	}, err
}

type certificateSource = func(*tls.ClientHelloInfo) (*tls.Certificate, error)

// fromFiles serves the certificate and key in the given files, and notices when they are renewed. While the files
// cannot be loaded, as in the middle of a renewal, it serves the last good pair.
func fromFiles(certificate, key string, log *slog.Logger) (certificateSource, error) {
	load := func() (*tls.Certificate, error) {
		public, publicErr := textfile.Read(certificate, config.MaxPEMFile)
		private, privateErr := textfile.Read(key, config.MaxPEMFile)
		if err := errors.Join(publicErr, privateErr); err != nil {
			return nil, err
		}
		pair, err := tls.X509KeyPair([]byte(public), []byte(private))
		return &pair, err
	}
	var mu sync.Mutex
	loaded := time.Now()
	pair, err := load()
	return func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
		mu.Lock()
		defer mu.Unlock()
		if time.Since(loaded) >= rereadCertificate {
			if newer, err := load(); err == nil {
				pair = newer
			} else {
				log.Warn("cannot read the kubelet port's certificate; the last one stays", "error", err)
			}
			loaded = time.Now()
		}
		return pair, nil
	}, err
}

// selfSigned makes a new certificate for the node's name and address, as a kubelet does when it is given none.
func selfSigned(node provider.Node) (certificateSource, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:     pkix.Name{CommonName: node.Name},
		DNSNames:    []string{node.Name},
		IPAddresses: []net.IP{node.Address.AsSlice()},
		NotBefore:   time.Now().Add(-time.Hour),
		NotAfter:    time.Now().AddDate(10, 0, 0),
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	signed, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	pair := &tls.Certificate{Certificate: [][]byte{signed}, PrivateKey: key}
	return func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return pair, nil }, err
}
