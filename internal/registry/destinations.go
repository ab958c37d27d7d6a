package registry

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/host/destination"
)

// Fence keeps a client that fetches what pods name away from the places that their guests cannot reach.
type Fence struct {
	// Guests is the subnet of the node's guests, whose NetworkPolicies let the node pass.
	Guests netip.Prefix
	// Open are the exceptions that the node's owner has made.
	Open []destination.Range
	// Registries are those that the node's owner has named, as host[:port]. They may be anywhere.
	Registries []string
}

// check says why a pod may not have the node connect to an address.
func (f Fence) check(to netip.AddrPort) error {
	var place string
	switch address := to.Addr().Unmap(); {
	case destination.Covers(f.Open, to):
		return nil
	case address.IsLinkLocalUnicast():
		place = "a link-local address"
	case address.Is6() && address.IsPrivate():
		// Guests have no IPv6, and some clouds have a metadata service at such an address.
		return errors.New("the node fetches nothing for a pod from a private IPv6 address, unless that host is in --oci-registry or --insecure-registries")
	case destination.IsHost(address):
		place = "its own host"
	case f.Guests.Contains(address):
		place = "one of its guests"
	default:
		return nil
	}
	return fmt.Errorf("the node fetches nothing for a pod from %s, unless that is in --open-destinations (TORPOR_OPEN_DESTINATIONS)", place)
}

// control checks an address once it is resolved, so that neither a name nor a redirect gets around the fence.
func (f Fence) control(_, address string, socket syscall.RawConn) error {
	to, err := netip.ParseAddrPort(address)
	if err != nil || destination.Covers(f.Open, to) {
		return err
	}
	if err := f.check(to); err != nil {
		return err
	}
	// A Service's address may lead to a guest, which only the host's firewall sees.
	// A process that may not set the mark has no such firewall either.
	return socket.Control(func(fd uintptr) {
		_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, destination.FetchMark)
	})
}

// fenced sends a request through the guarded transport, unless the node's owner has chosen where it goes first.
type fenced struct {
	Fence
	guarded, free http.RoundTripper
}

func (f fenced) RoundTrip(request *http.Request) (*http.Response, error) {
	if slices.Contains(f.Registries, request.URL.Host) {
		return f.free.RoundTrip(request)
	}
	if proxy, _ := http.ProxyFromEnvironment(request); proxy == nil { // The transport reports an invalid proxy.
		return f.guarded.RoundTrip(request)
	}
	// The proxy resolves names, so only a literal address can be checked.
	port := cmp.Or(request.URL.Port(), map[string]string{"http": "80", "https": "443"}[request.URL.Scheme])
	if to, bad := netip.ParseAddrPort(strings.TrimSuffix(request.URL.Host, ":"+port) + ":" + port); bad == nil {
		if err := f.check(to); err != nil {
			return refuse(request, err)
		}
	}
	return f.free.RoundTrip(request)
}

func refuse(request *http.Request, err error) (*http.Response, error) {
	if request.Body != nil {
		_ = request.Body.Close()
	}
	return nil, err
}

// tlsOnly refuses plain HTTP, except to loopback and to the listed hosts. The library would allow it for every private address.
type tlsOnly struct {
	next     http.RoundTripper
	insecure []string
}

func (t tlsOnly) RoundTrip(request *http.Request) (*http.Response, error) {
	if isLoopback(request.URL) || slices.Contains(t.insecure, request.URL.Host) {
		return t.next.RoundTrip(request)
	}
	needsSetting := fmt.Errorf("plain HTTP to %.260s is refused unless that is in --insecure-registries (TORPOR_INSECURE_REGISTRIES)", request.URL.Host)
	if request.URL.Scheme == "http" {
		return refuse(request, needsSetting)
	}
	response, err := t.next.RoundTrip(request)
	if record, ok := errors.AsType[tls.RecordHeaderError](err); ok && string(record.RecordHeader[:]) == "HTTP/" {
		err = needsSetting
	}
	return response, err
}

func isLoopback(u *url.URL) bool {
	address, _ := netip.ParseAddr(u.Hostname()) // A name gives the zero address.
	return address.Unmap().IsLoopback() || u.Hostname() == "localhost"
}
