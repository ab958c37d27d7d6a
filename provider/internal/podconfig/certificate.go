package podconfig

import (
	"cmp"
	"context"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/keyutil"
	"k8s.io/utils/ptr"
)

// certificateRetry is how often the node looks at a request for a pod's next certificate.
const certificateRetry = 10 * time.Second

var errAwaitsSigner = errors.New("its signer has not answered yet")

// credential is a private key and its certificates, in PEM.
type credential struct {
	key, chain     []byte
	renew, expires time.Time
}

// podCertificate is the state of one podCertificate source.
type podCertificate struct {
	current credential
	// request names the PodCertificateRequest that is open, and requestKey is the key that it is for.
	request    string
	requestKey []byte
}

// certificate returns a credential that a signer has issued for the pod. If it cannot be renewed, the old one is
// used until it expires. Where names the source among the pod's volumes.
func (b builder) certificate(where string, want *corev1.PodCertificateProjection) (credential, error) {
	held := cmp.Or(b.certificates[where], &podCertificate{})
	b.certificates[where] = held
	if time.Now().Before(held.current.renew) {
		return held.current, nil
	}
	err := b.requests.Within(b.ctx, requestTimeout, func(ctx context.Context) error {
		if held.request == "" {
			return cmp.Or(b.requestCertificate(ctx, held, want), errAwaitsSigner)
		}
		return b.collectCertificate(ctx, held)
	})
	if err != nil && !time.Now().Before(held.current.expires) {
		return credential{}, wrap("the certificate from "+want.SignerName, err)
	}
	if soonest := time.Now().Add(certificateRetry); held.current.renew.Before(soonest) {
		held.current.renew = soonest
	}
	time.AfterFunc(time.Until(held.current.renew), notifier(b.changed))
	return held.current, nil
}

func (b builder) requestCertificate(ctx context.Context, held *podCertificate, want *corev1.PodCertificateProjection) error {
	account, accountErr := b.Client.CoreV1().ServiceAccounts(b.pod.Namespace).Get(ctx, b.pod.Spec.ServiceAccountName, metav1.GetOptions{})
	node, nodeErr := b.Client.CoreV1().Nodes().Get(ctx, b.pod.Spec.NodeName, metav1.GetOptions{})
	if err := cmp.Or(accountErr, nodeErr); err != nil {
		return err
	}
	key, err := generateKey(want.KeyType)
	if err != nil {
		return err
	}
	proof, proofErr := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, key)
	encoded, encodeErr := x509.MarshalPKCS8PrivateKey(key)
	if err := cmp.Or(proofErr, encodeErr); err != nil {
		return err
	}
	request, err := b.Client.CertificatesV1().PodCertificateRequests(b.pod.Namespace).Create(ctx, &certificatesv1.PodCertificateRequest{
		ObjectMeta: metav1.ObjectMeta{
			GenerateName: "torpor-", OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Pod", Name: b.pod.Name, UID: b.pod.UID}},
		},
		Spec: certificatesv1.PodCertificateRequestSpec{
			SignerName: want.SignerName, MaxExpirationSeconds: want.MaxExpirationSeconds, UnverifiedUserAnnotations: want.UserAnnotations,
			PodName: b.pod.Name, PodUID: b.pod.UID, ServiceAccountName: account.Name, ServiceAccountUID: account.UID,
			NodeName: types.NodeName(node.Name), NodeUID: node.UID, StubPKCS10Request: proof,
		},
	}, metav1.CreateOptions{})
	if apierrors.IsNotFound(err) {
		return fmt.Errorf("%w; pod certificates need Kubernetes 1.37", err)
	}
	if err == nil {
		held.request, held.requestKey = request.Name, pem.EncodeToMemory(&pem.Block{Type: keyutil.PrivateKeyBlockType, Bytes: encoded})
	}
	return err
}

// collectCertificate makes the answer to the open request the current credential. A request that was refused stays
// open until the cluster removes it, so that a signer is not asked again and again.
func (b builder) collectCertificate(ctx context.Context, held *podCertificate) error {
	request, err := b.Client.CertificatesV1().PodCertificateRequests(b.pod.Namespace).Get(ctx, held.request, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		held.request = ""
	}
	if err != nil {
		return err
	}
	status := request.Status
	for _, c := range status.Conditions {
		switch c.Type {
		case certificatesv1.PodCertificateRequestConditionTypeIssued:
			issued := credential{key: held.requestKey, chain: []byte(status.CertificateChain)}
			issued.renew, issued.expires = ptr.Deref(status.BeginRefreshAt, metav1.Time{}).Time, ptr.Deref(status.NotAfter, metav1.Time{}).Time
			*held = podCertificate{current: issued}
			return nil
		case certificatesv1.PodCertificateRequestConditionTypeDenied, certificatesv1.PodCertificateRequestConditionTypeFailed:
			return fmt.Errorf("its request is %s: %.100s: %.400s", c.Type, c.Reason, c.Message)
		}
	}
	return errAwaitsSigner
}

func generateKey(kind string) (crypto.Signer, error) {
	if bits := map[string]int{"RSA3072": 3072, "RSA4096": 4096}[kind]; bits > 0 {
		return rsa.GenerateKey(rand.Reader, bits)
	}
	if curve := map[string]elliptic.Curve{"ECDSAP256": elliptic.P256(), "ECDSAP384": elliptic.P384(), "ECDSAP521": elliptic.P521()}[kind]; curve != nil {
		return ecdsa.GenerateKey(curve, rand.Reader)
	}
	if kind == "ED25519" {
		_, key, err := ed25519.GenerateKey(rand.Reader)
		return key, err
	}
	return nil, fmt.Errorf("the node cannot make a key of the type %.40q", kind)
}
