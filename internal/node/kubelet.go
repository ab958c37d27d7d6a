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
	"os"
	"sync"
	"time"

	"github.com/torpor/torpor/internal/base/textfile"
	"github.com/torpor/torpor/internal/node/config"
	"github.com/torpor/torpor/provider"
)

// rereadCertificate is how long it takes at most until a renewed certificate is served.
const rereadCertificate = 10 * time.Second

func (d *daemon) kubeletPort(ctx context.Context) (port provider.KubeletPort, err error) {
	k := d.Kubelet
	port.ClientCAs, port.Open = k.ClientCAs, k.Auth == config.AuthNone
	if port.Open {
		d.log.Warn("anyone who reaches the kubelet port can run commands in every guest; see --kubelet-auth")
	}
	if _, absent := os.Stat(config.DefaultCertificate); k.Certificate+k.Key == "" && errors.Is(absent, os.ErrNotExist) {
		port.Certificate, err = selfSigned(d.Node)
	} else {
		port.Certificate, err = fromFiles(cmp.Or(k.Certificate, config.DefaultCertificate), cmp.Or(k.Key, config.DefaultKey), d.log)
	}
	if err != nil {
		return port, fmt.Errorf("--tls-cert (VK_TLS_CERT) and --tls-key (VK_TLS_KEY): %w", err)
	}
	if port.Listener, err = new(net.ListenConfig).Listen(ctx, "tcp", fmt.Sprint(":", k.Port)); err != nil {
		return port, fmt.Errorf("--kubelet-port (VK_KUBELET_PORT): %w", err)
	}
	return port, nil
}

type certificateSource = func(*tls.ClientHelloInfo) (*tls.Certificate, error)

// fromFiles keeps the last good pair while the files are being replaced.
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

// selfSigned is what a kubelet falls back to as well. It is made anew at each start.
func selfSigned(node provider.Node) (certificateSource, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: node.Name}, DNSNames: []string{node.Name}, IPAddresses: []net.IP{node.Address.AsSlice()},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().AddDate(10, 0, 0), ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	signed, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	pair := &tls.Certificate{Certificate: [][]byte{signed}, PrivateKey: key}
	return func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return pair, nil }, err
}
