package tools

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
)

func TestADownloadMustMatchItsChecksum(t *testing.T) {
	release := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case strings.HasSuffix(r.URL.Path, ".sha256"):
			fmt.Fprintf(w, "%x\n", sha256.Sum256([]byte("program")))
		case r.URL.Path == "/tampered/kubectl":
			fmt.Fprint(w, "something else")
		default:
			fmt.Fprint(w, "program")
		}
	}))
	defer release.Close()
	for path, says := range map[string]string{"/good": "<nil>", "/tampered": "has the checksum"} {
		cache := Cache(t.TempDir())
		if err := os.Mkdir(cache.path("bin"), 0o700); err != nil {
			t.Fatal(err)
		}
		err := cache.downloadKubernetes(t.Context(), release.URL+path)
		if !strings.Contains(fmt.Sprint(err), says) || exists(cache.path("bin", "kubectl")) != (err == nil) {
			t.Errorf("%s: %v", path, err)
		}
	}
}
