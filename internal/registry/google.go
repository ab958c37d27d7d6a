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

// googleKeychain uses the host's application default credentials for Google's registries. The
// library's own keychain is not used because it caches its first failure forever.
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
	// If the token cannot be renewed, look for credentials again, because the key may have been
	// replaced.
	if k.found != nil {
		if _, err := k.found.Authorization(); err == nil {
			return k.found, nil
		}
	}
	// Use a background context, because the library keeps it for every renewal of the token.
	found, err := google.NewEnvAuthenticator(context.WithValue(context.Background(), oauth2.HTTPClient, &http.Client{Timeout: tokenTimeout}))
	k.found = nil
	if err != nil && os.Getenv("GOOGLE_APPLICATION_CREDENTIALS") == "" {
		return authn.Anonymous, nil
	} else if err == nil {
		k.found = found
	}
	return found, err
}
