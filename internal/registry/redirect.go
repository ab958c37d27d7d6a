package registry

import (
	"net/http"
	"net/http/httptrace"
	"net/netip"
	"path"
	"slices"
)

var redirects = []int{http.StatusMovedPermanently, http.StatusFound, http.StatusSeeOther, http.StatusTemporaryRedirect, http.StatusPermanentRedirect}

// privateStores follows a blob's redirect to an object store at a private address.
//
// The library refuses all such redirects. Any pod can name a registry on the internet, and that
// registry must not be able to send the node into its own network. That risk does not apply to the
// registry that the administrator chose, nor to one inside that network. Other redirects are left to
// the library.
type privateStores struct {
	next    http.RoundTripper
	trusted bool
}

func (p privateStores) RoundTrip(request *http.Request) (*http.Response, error) {
	if path.Base(path.Dir(request.URL.Path)) != "blobs" || request.Method != http.MethodGet && request.Method != http.MethodHead {
		return p.next.RoundTrip(request)
	}
	var peer netip.AddrPort
	trace := &httptrace.ClientTrace{GotConn: func(got httptrace.GotConnInfo) {
		// Leave peer unset behind a proxy, whose address says nothing about the registry's.
		if proxy, err := http.ProxyFromEnvironment(request); proxy == nil && err == nil {
			peer, _ = netip.ParseAddrPort(got.Conn.RemoteAddr().String())
		}
	}}
	response, err := p.next.RoundTrip(request.WithContext(httptrace.WithClientTrace(request.Context(), trace)))
	if err != nil || !slices.Contains(redirects, response.StatusCode) {
		return response, err
	}
	target, err := request.URL.Parse(response.Header.Get("Location"))
	if err != nil || target.Hostname() == request.URL.Hostname() || !p.allows(peer.Addr(), target.Hostname()) {
		return response, nil //nolint:nilerr // The library reports a bad Location.
	}
	_ = response.Body.Close()

	// The store's URL is signed, and the registry's credentials must not be sent to it.
	redirected := request.Clone(request.Context())
	redirected.URL, redirected.Host = target, ""
	redirected.Header.Del("Authorization")
	response, err = p.next.RoundTrip(redirected)
	if err != nil {
		return nil, err
	}
	// Make any further redirect absolute, because the library would resolve it against the registry's
	// URL.
	if further, err := response.Location(); err == nil {
		response.Header.Set("Location", further.String())
	}
	return response, nil
}

// allows reports whether host is a private address to which the registry may redirect the node. It
// never allows a link-local address.
func (p privateStores) allows(registry netip.Addr, host string) bool {
	// A host name parses as the zero address, which is neither private nor loopback.
	store, _ := netip.ParseAddr(host)
	store, registry = store.Unmap(), registry.Unmap()
	if p.trusted || registry.IsLoopback() {
		return store.IsPrivate() || store.IsLoopback()
	}
	return registry.IsPrivate() && store.IsPrivate()
}
