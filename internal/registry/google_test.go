package registry

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
)

func TestGooglesCredentialsGoOnlyToItsRegistriesAndAFailureIsNotKept(t *testing.T) {
	tokens := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, `{"access_token":"granted","expires_in":3600}`)
	}))
	defer tokens.Close()
	path, keychain := filepath.Join(t.TempDir(), "account.json"), &googleKeychain{}
	t.Setenv("GOOGLE_APPLICATION_CREDENTIALS", path)
	resolve := func(host string) (authn.Authenticator, error) {
		registry, _ := name.NewRegistry(host)
		return keychain.Resolve(registry)
	}
	if _, err := resolve("europe-docker.pkg.dev"); err == nil {
		t.Error("a missing file is no error")
	}

	key, _ := rsa.GenerateKey(rand.Reader, 2048)
	account, _ := json.Marshal(map[string]string{
		"type": "service_account", "client_email": "node@example.com", "token_uri": tokens.URL,
		"private_key": string(pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)})),
	})
	if err := os.WriteFile(path, account, 0o600); err != nil {
		t.Fatal(err)
	}
	for host, want := range map[string]string{"europe-docker.pkg.dev": "granted", "gcr.io": "granted", "notgcr.io": "", "pkg.dev.example.com": ""} {
		auth, err := resolve(host)
		if err != nil {
			t.Fatal(err)
		}
		if login, err := auth.Authorization(); err != nil || login.Password != want {
			t.Errorf("%s gets %+v (%v)", host, login, err)
		}
	}
}
