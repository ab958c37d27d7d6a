package registry

import (
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
)

func TestLoginsMatchAsOnAKubelet(t *testing.T) {
	for _, text := range []string{"\ufeff" + `{"auths": ` + logins + `, "credsStore": "ignored"}`, logins} {
		keychain, err := ParseLogins([]byte(text))
		if err != nil {
			t.Fatal(err)
		}
		for repository, want := range map[string]string{
			"r.example/a": "host", "r.example/team/a": "team", "r.example/teammate": "host", "r.example:5000/a": "port", "r.example:5001/a": "",
			"eu.cloud.example/a": "star", "a.eu.cloud.example/a": "", "eu.cloud.example:444/a": "", "r.example.evil.example/a": "", "busybox": "hub",
		} {
			target, _ := name.NewRepository(repository)
			auth, _ := keychain.Resolve(target)
			if login, _ := auth.Authorization(); login.Username != want {
				t.Errorf("%s gets the login %q, want %q", repository, login.Username, want)
			}
		}
	}
	if _, err := ParseLogins([]byte(`{"auths": {"r.example": {"auth": "hunter2!"}}}`)); err == nil || strings.Contains(err.Error(), "hunter2") {
		t.Error(err)
	}
}

const logins = `{
	"https://r.example/v2/": {"auth": "aG9zdDpzZWNyZXQ="}, "r.example/team": {"username": "team"}, "r.example:5000": {"username": "port"},
	"*.cloud.example": {"username": "star"}, "https://index.docker.io/v1/": {"username": "hub"}}`

type answering func(*http.Request) *http.Response

func (a answering) RoundTrip(r *http.Request) (*http.Response, error) { return a(r), nil }

func get(t *testing.T, path string, answer answering) *http.Response {
	request, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, "https://r.example"+path, nil)
	response, err := throttleRetrier{answer}.RoundTrip(request)
	if err != nil {
		t.Fatal(err)
	}
	return response
}

func TestThrottlingIsWaitedOutAsAskedAndThenReported(t *testing.T) {
	for header, wait := range map[string]time.Duration{"": 0, "soon": 0, "20": 20 * time.Second, "99999999999": maxRetryAfter, "Fri, 01 Jan 2100 00:00:00 GMT": maxRetryAfter} {
		synctest.Test(t, func(t *testing.T) {
			began := time.Now()
			response := get(t, "/v2/", func(*http.Request) *http.Response {
				return &http.Response{StatusCode: http.StatusTooManyRequests, Header: http.Header{"Retry-After": {header}}, Body: http.NoBody}
			})
			defer response.Body.Close()
			if each := time.Since(began) / maxThrottled; each <= wait || each > wait+throttleDelay.Max || response.StatusCode != http.StatusTooManyRequests {
				t.Errorf("Retry-After %q: %s between attempts", header, each)
			}
		})
	}
}

func TestAHugeManifestIsNotRead(t *testing.T) {
	for path, want := range map[string]error{"/v2/vm/manifests/hibernate": ErrHugeManifest, "/v2/manifests/blobs/sha256:00": nil} {
		response := get(t, path, func(*http.Request) *http.Response {
			return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(strings.NewReader(strings.Repeat(" ", maxManifest+1)))}
		})
		if _, err := io.ReadAll(response.Body); !errors.Is(errors.Join(err, response.Body.Close()), want) {
			t.Errorf("%s: %v", path, err)
		}
	}
}

func TestNothingIsFetchedFromALinkLocalAddress(t *testing.T) {
	for address, allowed := range map[string]bool{
		"169.254.7.7:80": false, "[::ffff:169.254.7.7]:80": false, "[fe80::7%eth0]:443": false, "10.0.0.7:5000": true, "127.0.0.1:5000": true,
	} {
		if err := notLinkLocal("tcp", address, nil); (err == nil) != allowed {
			t.Errorf("%s: %v", address, err)
		}
	}
}
