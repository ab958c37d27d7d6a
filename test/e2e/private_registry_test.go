package e2e

import (
	"net"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/crane"
	"golang.org/x/crypto/bcrypt"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/cert"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// startPrivateRegistry starts a registry that requires TLS and the password of the user "team". It returns the address and
// the path of the CA certificate.
func startPrivateRegistry(r *rig.Rig) (address, authority string) {
	host, _, _ := strings.Cut(os.Getenv("OCI_REGISTRY"), ":")
	dir := r.TempDir()
	chain, key, err := cert.GenerateSelfSignedCertKey(host, []net.IP{net.ParseIP(host)}, nil)
	testenv.Must(r, err)
	hash := testenv.Value(bcrypt.GenerateFromPassword([]byte("sesame"), bcrypt.MinCost))(r)
	for name, content := range map[string][]byte{"chain": chain, "key": key, "users": append([]byte("team:"), hash...)} {
		testenv.Must(r, os.WriteFile(filepath.Join(dir, name), content, 0o600))
	}
	testenv.Serve(r, host+":5443", "REGISTRY_HTTP_TLS_CERTIFICATE="+dir+"/chain", "REGISTRY_HTTP_TLS_KEY="+dir+"/key",
		"REGISTRY_AUTH=htpasswd", "REGISTRY_AUTH_HTPASSWD_REALM=test", "REGISTRY_AUTH_HTPASSWD_PATH="+dir+"/users")
	return host + ":5443", dir + "/chain"
}

// teamLogin returns the options with which crane logs in to the private registry.
func teamLogin(r *rig.Rig, authority string) []crane.Option {
	trusting := testenv.Value(rest.TransportFor(&rest.Config{TLSClientConfig: rest.TLSClientConfig{CAFile: authority}}))(r)
	return []crane.Option{crane.WithTransport(trusting), crane.WithAuth(&authn.Basic{Username: "team", Password: "sesame"})}
}
