package probe

import (
	"bytes"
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
	Port     uint16
	// Path is the path of an HTTP request, or the name of a gRPC service.
	Path    string
	Headers http.Header
}

// Target is the guest that is probed.
type Target struct {
	Address netip.Addr
	Exec    func(ctx context.Context, args []string) error
	// Mark is the socket mark (SO_MARK) of a check's packets. It is left off if the process lacks the
	// privilege.
	Mark int
}

func (t Target) dial(ctx context.Context, network, address string) (net.Conn, error) {
	dialer := net.Dialer{Control: func(_, _ string, socket syscall.RawConn) error {
		return socket.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, t.Mark) })
	}}
	return dialer.DialContext(ctx, network, address)
}

func (t Target) check(ctx context.Context, c Check, timeout time.Duration) (err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	switch {
	case len(c.Args) > 0:
		err = t.Exec(ctx, c.Args)
	case c.Protocol == TCP:
		var conn net.Conn
		conn, err = t.dial(ctx, "tcp", netip.AddrPortFrom(t.Address, c.Port).String())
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

// Request builds the request of an HTTP check. It always goes to address, whatever the path contains.
func (c Check) Request(ctx context.Context, address netip.Addr) (*http.Request, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, fmt.Sprintf("%s://%s/%s", c.Protocol, netip.AddrPortFrom(address, c.Port), strings.TrimPrefix(c.Path, "/")), nil)
	if err != nil {
		return nil, err
	}
	request.Header = http.Header{"User-Agent": {"kube-probe/1.34"}, "Accept": {"*/*"}}
	maps.Copy(request.Header, c.Headers)
	request.Host, request.Close = c.Headers.Get("Host"), true
	return request, nil
}

func (t Target) transport() *http.Transport {
	return &http.Transport{
		DialContext: t.dial, DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: maxAnswer,
		// Like a kubelet, skip verification, because no certificate names a pod's address.
		TLSClientConfig: &tls.Config{InsecureSkipVerify: true},
	}
}

func (t Target) get(ctx context.Context, c Check) error {
	request, err := c.Request(ctx, t.Address)
	if err != nil {
		return err
	}
	client := http.Client{Transport: t.transport(), CheckRedirect: func(next *http.Request, before []*http.Request) error {
		if next.URL.Hostname() != t.Address.String() {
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
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, fmt.Sprintf("http://%s/grpc.health.v1.Health/Check", netip.AddrPortFrom(t.Address, c.Port)), bytes.NewReader(body))
	if err != nil {
		return err
	}
	request.Header = http.Header{"Content-Type": {"application/grpc"}, "Te": {"trailers"}}
	plain := t.transport()
	plain.Protocols = new(http.Protocols)
	plain.Protocols.SetUnencryptedHTTP2(true)
	defer plain.CloseIdleConnections()
	response, err := plain.RoundTrip(request)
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
