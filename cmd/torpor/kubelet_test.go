package main

import (
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/client-go/util/cert"

	"github.com/torpor/torpor/internal/testenv"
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

func TestGuestsGetNoNameServerThatOnlyTheHostReaches(t *testing.T) {
	stub, behind := filepath.Join(t.TempDir(), "stub"), filepath.Join(t.TempDir(), "behind")
	testenv.Must(t, os.WriteFile(stub, []byte("nameserver 127.0.0.53\n"), 0o600))
	testenv.Must(t, os.WriteFile(behind, []byte("\ufeffnameserver 10.0.0.1\r\nnameserver fe80::1\r\nsearch office\r\n"), 0o600))
	if got := new(settings).guestResolver([]string{"absent", stub, behind}).String(); got != "search office\nnameserver 10.0.0.1\n" {
		t.Errorf("%q", got)
	}
}
