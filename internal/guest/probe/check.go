package probe

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	maxRedirects = 10
	// maxAnswer bounds the headers and the body that are read from a guest.
	maxAnswer = 64 << 10
)

// ErrNotMade marks a probe that the node could not run. It counts as neither a success nor a failure.
var ErrNotMade = errors.New("could not be made")

// Protocol is how a port is checked.
type Protocol string

// These are the protocols that a Check can use.
const (
	TCP   Protocol = "tcp"
	HTTP  Protocol = "http"
	HTTPS Protocol = "https"
	GRPC  Protocol = "grpc"
)

// Check is the action of a probe. It runs a program if Args is set, and otherwise connects to Port.
type Check struct {
	Args     []string
	Protocol Protocol
	// Host is the guest itself if it is empty.
	Host string
	Port uint16
	// HTTP2 makes an HTTP or HTTPS check use that version, and TLS makes a gRPC check use that.
	HTTP2, TLS bool
	// Path is the path of an HTTP request, or the name of a gRPC service.
	Path    string
	Headers http.Header
}

// Target is the guest that is probed.
type Target struct {
	Address netip.Addr
	Exec    func(ctx context.Context, args []string) error
	// DialInGuest connects from within the guest, for a check that names a host.
	DialInGuest func(ctx context.Context, host string, port uint16) (net.Conn, error)
	// Mark is the socket mark (SO_MARK) of a check's packets. It is left off if the process lacks the
	// privilege.
	Mark int
}

// dial connects to a port of the check's host. The connection is of no use once ctx has ended.
func (t Target) dial(ctx context.Context, c Check, port uint16) (net.Conn, error) {
	if c.Host != "" {
		return t.DialInGuest(ctx, c.Host, port)
	}
	dialer := net.Dialer{Control: func(_, _ string, socket syscall.RawConn) error {
		return socket.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, t.Mark) })
	}}
	return dialer.DialContext(ctx, "tcp", netip.AddrPortFrom(t.Address, port).String())
}

func (t Target) check(ctx context.Context, c Check, timeout time.Duration) (err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	switch {
	case len(c.Args) > 0:
		err = t.Exec(ctx, c.Args)
	case c.Protocol == TCP:
		var conn net.Conn
		conn, err = t.dial(ctx, c, c.Port)
		if err == nil {
			_ = conn.Close()
		}
	case c.Protocol == GRPC:
		err = t.health(ctx, c)
	default:
		err = t.get(ctx, c)
	}
	// Drop the addresses from the error, because the node's random source port would make every
	// message differ.
	if failed, ok := errors.AsType[*net.OpError](err); ok {
		err = failed.Err
	}
	switch {
	case err != nil && ctx.Err() != nil:
		return fmt.Errorf("no answer within %s", timeout)
	case errors.Is(err, unix.EMFILE), errors.Is(err, unix.ENFILE), errors.Is(err, unix.ENOBUFS), errors.Is(err, unix.EADDRNOTAVAIL):
		return fmt.Errorf("%w: %w", ErrNotMade, err)
	}
	return err
}

// Request builds the request of an HTTP check. It goes to the check's host, or else to address, whatever the path contains.
func (c Check) Request(ctx context.Context, address netip.Addr) (*http.Request, error) {
	server := url.URL{Scheme: string(c.Protocol), Host: net.JoinHostPort(cmp.Or(c.Host, address.String()), fmt.Sprint(c.Port))}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, server.String()+"/"+strings.TrimPrefix(c.Path, "/"), nil)
	if err != nil {
		return nil, err
	}
	request.Header = http.Header{"User-Agent": {"kube-probe/1.34"}, "Accept": {"*/*"}}
	maps.Copy(request.Header, c.Headers)
	request.Host, request.Close = c.Headers.Get("Host"), true
	return request, nil
}

// transport reaches only the check's host, whichever host a request names.
func (t Target) transport(ctx context.Context, c Check) *http.Transport {
	protocols := new(http.Protocols)
	http2 := c.HTTP2 || c.Protocol == GRPC
	protocols.SetHTTP1(!http2)
	protocols.SetHTTP2(http2)
	protocols.SetUnencryptedHTTP2(http2)
	dial := func(_ context.Context, _, address string) (net.Conn, error) {
		_, text, _ := net.SplitHostPort(address) // The transport has checked the address.
		port, err := strconv.ParseUint(text, 10, 16)
		if err != nil {
			return nil, err
		}
		return t.dial(ctx, c, uint16(port))
	}
	return &http.Transport{
		DialContext: dial, Protocols: protocols, DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: maxAnswer,
		// Like a kubelet, skip verification, because no certificate names a pod's address.
		TLSClientConfig: &tls.Config{InsecureSkipVerify: true},
	}
}

func (t Target) get(ctx context.Context, c Check) error {
	request, err := c.Request(ctx, t.Address)
	if err != nil {
		return err
	}
	transport := t.transport(ctx, c)
	defer transport.CloseIdleConnections()
	client := http.Client{Transport: transport, CheckRedirect: func(next *http.Request, before []*http.Request) error {
		if next.URL.Hostname() != request.URL.Hostname() {
			// A guest must not be able to redirect the node to another host.
			return http.ErrUseLastResponse
		} else if len(before) >= maxRedirects {
			return fmt.Errorf("over %d redirects", maxRedirects)
		}
		return nil
	}}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	// Read the body, because some servers log an error when a client leaves early.
	_, _ = io.CopyN(io.Discard, response.Body, maxAnswer)
	if response.StatusCode < http.StatusOK || response.StatusCode >= http.StatusBadRequest {
		return fmt.Errorf("HTTP status %d", response.StatusCode)
	}
	return nil
}

// health calls grpc.health.v1.Health/Check. The request and the response have one field each, so they
// are encoded here without a gRPC library.
func (t Target) health(ctx context.Context, c Check) error {
	const nameField, serving = "\x0a", "\x00\x00\x00\x00\x02\x08\x01"
	message := append(binary.AppendUvarint([]byte(nameField), uint64(len(c.Path))), c.Path...)
	body := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))), message...)
	scheme := HTTP
	if c.TLS {
		scheme = HTTPS
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, fmt.Sprintf("%s://%s/grpc.health.v1.Health/Check", scheme, netip.AddrPortFrom(t.Address, c.Port)), bytes.NewReader(body))
	if err != nil {
		return err
	}
	request.Header = http.Header{"Content-Type": {"application/grpc"}, "Te": {"trailers"}}
	transport := t.transport(ctx, c)
	defer transport.CloseIdleConnections()
	response, err := transport.RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(io.LimitReader(response.Body, maxAnswer))
	if status := response.Header.Get("Grpc-Status") + response.Trailer.Get("Grpc-Status"); err == nil && (status != "0" || string(answer) != serving) {
		return fmt.Errorf("the service is not SERVING, with gRPC status %.10q", status)
	}
	return err
}
