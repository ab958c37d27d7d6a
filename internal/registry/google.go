package registry

import (
	"context"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/v1/google"
	"golang.org/x/oauth2"
)

const tokenTimeout = 15 * time.Second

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
	// A token that cannot be renewed may be that of a key which has been replaced.
	if k.found != nil {
		if _, err := k.found.Authorization(); err == nil {
			return k.found, nil
		}
	}
	// The context outlives this call, in every renewal of the token.
	found, err := google.NewEnvAuthenticator(context.WithValue(context.Background(), oauth2.HTTPClient, &http.Client{Timeout: tokenTimeout}))
	if k.found = nil; err != nil && os.Getenv("GOOGLE_APPLICATION_CREDENTIALS") == "" {
		return authn.Anonymous, nil
	} else if err == nil {
		k.found = found
	}
	return found, err
}
