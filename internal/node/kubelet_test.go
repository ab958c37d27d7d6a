package node

import (
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/client-go/util/cert"

	"github.com/torpor/torpor/test/testenv"
)

func TestARenewedCertificateIsServedAndAHalfWrittenOneIsNot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		write := func(name string, text []byte) string {
			path := filepath.Join(dir, name)
			testenv.Must(t, os.WriteFile(path, []byte("\ufeff"+strings.ReplaceAll(string(text), "\n", "\r\n")), 0o600))
			return path
		}
		public, private, err := cert.GenerateSelfSignedCertKey("old", nil, nil)
		testenv.Must(t, err)
		source := testenv.Value(fromFiles(write("crt", public), write("key", private), slog.New(slog.DiscardHandler)))(t)
		want := func(name string) {
			t.Helper()
			time.Sleep(rereadCertificate)
			if got := testenv.Value(source(nil))(t).Leaf.DNSNames[0]; got != name {
				t.Errorf("it serves the %s one, want the %s", got, name)
			}
		}
		public, private, err = cert.GenerateSelfSignedCertKey("new", nil, nil)
		testenv.Must(t, err)
		write("crt", public)
		want("old")
		write("key", private)
		want("new")
	})
}
