package registry_test

import (
	"bytes"
	"io"
	"os"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"

	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/test/testenv"
)

func TestMain(m *testing.M) { os.Exit(testenv.Main(m.Run)) }

// Images are pulled with an untrusted client, which decides by the address at which it reached the
// registry.
func TestAPrivateRegistryThatAPodNamesMayRedirectToItsStore(t *testing.T) {
	hosted := testenv.NewHosted(t, testenv.Harbor)
	repository := testenv.Value(name.NewRepository(hosted.Address + "/project/image"))(t)
	access := registry.Access{Repository: repository, Scopes: []string{repository.Scope(transport.PushScope)}, Keychains: []authn.Keychain{hosted.Login(testenv.Owner)}}
	var got bytes.Buffer
	testenv.Must(t, registry.New(registry.Options{}).Use(t.Context(), access, func(s *registry.Session) error {
		digest, size, err := s.Upload(t.Context(), func(w io.Writer) error {
			_, err := io.WriteString(w, "a layer")
			return err
		})
		testenv.Must(t, err)
		return s.Read(t.Context(), digest, size, func(r io.Reader) error {
			_, err := got.ReadFrom(r)
			return err
		}, func(error) bool { return false })
	}))
	if got.String() != "a layer" {
		t.Errorf("the blob is %q", &got)
	}
}
