package provider

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/google/go-containerregistry/pkg/authn"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/provider/internal/apicall"
)

// PullSecret returns the credentials in one of a pod's imagePullSecrets. The Secret is read each time they are
// needed. If it cannot be read, its last content is used, so that a VM can be saved while its namespace is being
// deleted.
func PullSecret(client kubernetes.Interface, namespace, name string) authn.Keychain {
	return &pullSecret{client: client, namespace: namespace, name: name}
}

type pullSecret struct {
	client          kubernetes.Interface
	namespace, name string
	last            atomic.Pointer[registry.Logins]
}

func (s *pullSecret) Resolve(target authn.Resource) (authn.Authenticator, error) {
	return s.ResolveContext(context.Background(), target)
}

func (s *pullSecret) ResolveContext(ctx context.Context, target authn.Resource) (authn.Authenticator, error) {
	if logins, err := s.read(ctx); err == nil {
		s.last.Store(&logins)
	} else if s.last.Load() == nil {
		return nil, fmt.Errorf("the pull secret %.253q: %w", s.name, err)
	}
	return s.last.Load().Resolve(target)
}

func (s *pullSecret) read(ctx context.Context) (registry.Logins, error) {
	ctx, cancel := context.WithTimeout(ctx, apicall.Timeout)
	defer cancel()
	secret, err := s.client.CoreV1().Secrets(s.namespace).Get(ctx, s.name, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	switch secret.Type {
	case corev1.SecretTypeDockerConfigJson:
		return registry.ParseLogins(secret.Data[corev1.DockerConfigJsonKey])
	case corev1.SecretTypeDockercfg:
		return registry.ParseLogins(secret.Data[corev1.DockerConfigKey])
	default:
		return nil, errors.New("its type is not " + string(corev1.SecretTypeDockerConfigJson))
	}
}
