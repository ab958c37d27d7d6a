package registry

import (
	"net/http"
	"net/http/httptrace"
	"net/netip"
	"path"
	"slices"
)

var redirects = []int{http.StatusMovedPermanently, http.StatusFound, http.StatusSeeOther, http.StatusTemporaryRedirect, http.StatusPermanentRedirect}

// privateStores follows the redirect of a blob to an object store on a private address.
//
// The library refuses all such redirects, so that a registry on the internet, which any pod can
// name, cannot send the node into its own network. That reason does not apply to the registry that
// the administrator chose, nor to one inside that network. Other redirects are left to the library.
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
		// The address of a proxy says nothing of the registry's.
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

	// The URL is signed, and the registry's credentials are not for the store.
	redirected := request.Clone(request.Context())
	redirected.URL, redirected.Host = target, ""
	redirected.Header.Del("Authorization")
	if response, err = p.next.RoundTrip(redirected); err != nil {
		return nil, err
	}
	// The library would resolve a further redirect against the registry's URL.
	if further, err := response.Location(); err == nil {
		response.Header.Set("Location", further.String())
	}
	return response, nil
}

// allows reports whether host is a private address to which a registry at the given one may
// send the node. A link-local address is never among them.
func (p privateStores) allows(registry netip.Addr, host string) bool {
	store, _ := netip.ParseAddr(host) // A name gives the zero address, which is neither private nor loopback.
	store, registry = store.Unmap(), registry.Unmap()
	if p.trusted || registry.IsLoopback() {
		return store.IsPrivate() || store.IsLoopback()
	}
	return registry.IsPrivate() && store.IsPrivate()
}
