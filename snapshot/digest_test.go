package snapshot

import (
	"errors"
	"net/http"
	"testing"

	"github.com/torpor/torpor/test/testenv"
)

func TestTagDigestFetchesNoManifest(t *testing.T) {
	r := newRig(t)
	if _, err := r.TagDigest(t.Context(), "desk"); !errors.Is(err, ErrAbsent) {
		t.Errorf("before the first push: %v", err)
	}
	stored, _ := r.hibernate(newGuest(t, 1, mib))
	seen := r.watch(nil)
	if digest := testenv.Value(r.TagDigest(t.Context(), "desk"))(t); digest != stored.Digest {
		t.Errorf("the digest is %s, want %s", digest, stored.Digest)
	}
	if seen.count(http.MethodHead, "/manifests/") != 1 || seen.count(http.MethodGet, "/manifests/") != 0 {
		t.Errorf("the requests were %q", seen.requests)
	}
	r.server.Break(when(http.MethodHead, "/manifests/", testenv.Status(http.StatusBadGateway)))
	if _, err := r.TagDigest(t.Context(), "desk"); err == nil || errors.Is(err, ErrAbsent) {
		t.Errorf("behind a broken proxy: %v", err)
	}
}
