package registry

import (
	"context"
	"os"
	"strings"
	"sync"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/v1/google"
)

// googleKeychain gives Google's registries the host's application default
// credentials. The library's own would keep its first failure for good.
type googleKeychain struct {
	mu    sync.Mutex
	found authn.Authenticator
}

func (k *googleKeychain) Resolve(target authn.Resource) (authn.Authenticator, error) {
	if host := "." + target.RegistryStr(); !strings.HasSuffix(host, ".gcr.io") && !strings.HasSuffix(host, ".pkg.dev") {
		return authn.Anonymous, nil
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.found != nil {
		return k.found, nil
	}
	// The context outlives this call, in every renewal of the token.
	found, err := google.NewEnvAuthenticator(context.Background())
	if err != nil && os.Getenv("GOOGLE_APPLICATION_CREDENTIALS") == "" {
		return authn.Anonymous, nil
	} else if err == nil {
		k.found = found
	}
	return found, err
}
