package registry

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/torpor/torpor/internal/host/destination"
)

func fetch(t *testing.T, through http.RoundTripper, url string) error {
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
	if err != nil {
		t.Fatal(err)
	}
	response, err := (&http.Client{Transport: through}).Do(request)
	if err != nil {
		return err
	}
	return response.Body.Close()
}

// This test connects to nothing.
func TestAFenceClosesTheHostItsGuestsAndLinkLocalAddresses(t *testing.T) {
	fence := Fence{Guests: netip.MustParsePrefix("10.213.0.0/20"), Open: []destination.Range{{Network: netip.MustParsePrefix("127.0.0.1/32"), Port: 5000}}}
	for address, allowed := range map[string]bool{
		"169.254.7.7:80": false, "[::ffff:169.254.7.7]:80": false, "[fe80::7%eth0]:443": false, "[fd77::7]:80": false,
		"127.0.0.1:5001": false, "127.9.9.9:5000": false, "[::1]:80": false, "0.0.0.0:80": false, "[::]:80": false, "[::ffff:127.0.0.1]:80": false,
		"10.213.0.7:80": false, "192.0.2.7:5000": true, "127.0.0.1:5000": true,
	} {
		if err := fence.check(netip.MustParseAddrPort(address)); (err == nil) != allowed {
			t.Errorf("%s: %v", address, err)
		}
	}
}

func TestNeitherANameNorARedirectGetsAroundAFence(t *testing.T) {
	var reached atomic.Int32
	private := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { reached.Add(1) }))
	defer private.Close()
	named := httptest.NewServer(http.RedirectHandler(private.URL, http.StatusFound))
	defer named.Close()
	fence := &Fence{Registries: []string{named.Listener.Addr().String()}}
	client := New(Options{Fence: fence})
	for _, url := range []string{private.URL, strings.Replace(private.URL, "127.0.0.1", "localhost", 1), named.URL, named.URL + "/v2/a/blobs/sha256:00"} {
		for _, through := range []http.RoundTripper{client.Downloads(), client.transport, client.sessions, client.polling} {
			if err := fetch(t, through, url); err == nil || !strings.Contains(err.Error(), "--open-destinations") || reached.Load() > 0 {
				t.Fatalf("%s: %v", url, err)
			}
		}
	}
	fence.Open = []destination.Range{destination.One(netip.MustParseAddr("127.0.0.1"), 0)}
	if err := fetch(t, New(Options{Fence: fence}).Downloads(), named.URL); err != nil || reached.Load() != 1 {
		t.Errorf("an open destination is not reached: %v", err)
	}
}

func TestPlainHTTPIsOnlyForLoopbackAndTheListedHosts(t *testing.T) {
	ok := answering(func(*http.Request) *http.Response {
		return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}
	})
	client := New(Options{Transport: ok, Insecure: []string{"10.0.0.7:5000"}})
	for url, allowed := range map[string]bool{
		"http://127.0.0.1:5000": true, "http://localhost": true, "http://[::1]:5000": true, "http://10.0.0.7:5000": true, "https://10.0.0.8": true,
		"http://10.0.0.7:5001": false, "http://192.168.0.7": false, "http://registry.local": false, "http://localhost.example": false,
	} {
		for _, through := range []http.RoundTripper{client.transport, client.sessions, client.polling} {
			if err := fetch(t, through, url); (err == nil) != allowed || !allowed && !strings.Contains(err.Error(), "--insecure-registries") {
				t.Errorf("%s: %v", url, err)
			}
		}
	}

	// The library does not even try plain HTTP with a public host.
	plain := httptest.NewServer(http.NotFoundHandler())
	defer plain.Close()
	err := fetch(t, tlsOnly{next: redirected{plain.Listener.Addr().String()}}, "https://r.example")
	if !strings.Contains(fmt.Sprint(err), "plain HTTP to r.example is refused") {
		t.Error(err)
	}
}

// redirected sends every request to one address.
type redirected struct{ address string }

func (r redirected) RoundTrip(request *http.Request) (*http.Response, error) {
	request = request.Clone(request.Context())
	request.URL.Host = r.address
	return new(http.Transport).RoundTrip(request)
}
