package kubelet

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/websocket"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/remotecommand"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/test/testenv"
)

func serve(t *testing.T, handler http.HandlerFunc) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

func serveProgram(t *testing.T, run program) string {
	return serve(t, func(w http.ResponseWriter, r *http.Request) { serveSession(w, r, run) })
}

func dialWebSocket(t *testing.T, address, protocol string) *websocket.Conn {
	conn := testenv.Value(websocket.Dial("ws"+strings.TrimPrefix(address, "http"), protocol, address))(t)
	t.Cleanup(func() { _ = conn.Close() })
	testenv.Must(t, conn.SetDeadline(time.Now().Add(testenv.Patience)))
	return conn
}

func await(t *testing.T, event <-chan struct{}, otherwise string) {
	t.Helper()
	select {
	case <-event:
	case <-time.After(testenv.Patience):
		t.Fatal(otherwise)
	}
}

type endless struct{}

func (endless) Read(p []byte) (int, error) { return len(p), nil }

func TestAProgramThatLeavesItsInputUnreadStillDeliversAllItsOutput(t *testing.T) {
	const size = 4 << 20
	address := serveProgram(t, func(_ context.Context, session guest.Session, _ bool) (uint8, error) {
		_, err := io.CopyN(session.Stdout, endless{}, size)
		return 0, err
	})
	target := testenv.Value(url.Parse(address + "?input=1&output=1"))(t)
	executor := testenv.Value(remotecommand.NewSPDYExecutor(&rest.Config{}, http.MethodPost, target))(t)
	var output strings.Builder
	err := executor.StreamWithContext(t.Context(), remotecommand.StreamOptions{Stdin: io.LimitReader(endless{}, 16*size), Stdout: &output})
	if err != nil || output.Len() != size {
		t.Errorf("%d bytes came (%v)", output.Len(), err)
	}
}

func TestEachWebSocketProtocolHearsOfAFailure(t *testing.T) {
	address := serveProgram(t, func(context.Context, guest.Session, bool) (uint8, error) { return 0, errors.New("no") })
	for protocol, want := range map[string]string{
		"v5.channel.k8s.io":     "\x03" + `{"metadata":{},"status":"Failure"`,
		"v4.channel.k8s.io":     "\x03" + `{"metadata":{},"status":"Failure"`,
		v4Base64:                "3eyJtZXRhZGF0YSI6",
		"channel.k8s.io":        "\x03Internal error occurred: no",
		"base64.channel.k8s.io": "3SW50ZXJuYWwg",
		"":                      "\x03Internal error occurred: no",
	} {
		conn := dialWebSocket(t, address+"?output=1", protocol)
		var begun, last string
		testenv.Must(t, errors.Join(websocket.Message.Receive(conn, &begun), websocket.Message.Receive(conn, &last)))
		if len(begun) != 1 || !strings.HasPrefix(last, want) {
			t.Errorf("%q hears %q and %q", protocol, begun, last)
		}
	}
}

func TestASilentGuestIsLeftWhenItsCallerClosesTheWebSocket(t *testing.T) {
	begun, ended := make(chan struct{}, 1), make(chan struct{}, 1)
	wait := func(ctx context.Context) error {
		<-ctx.Done()
		ended <- struct{}{}
		return ctx.Err()
	}
	session := serveProgram(t, func(ctx context.Context, _ guest.Session, _ bool) (uint8, error) {
		begun <- struct{}{}
		return 0, wait(ctx)
	})
	tunnel := serve(t, func(w http.ResponseWriter, r *http.Request) {
		forwardOverWebSocket(w, r, func(ctx context.Context, _ uint16, conn io.ReadWriter) error {
			begun <- struct{}{}
			_, _ = io.Copy(io.Discard, conn)
			return wait(ctx)
		})
	})
	for _, address := range []string{session + "?output=1", session + "?input=1&output=1&tty=1", tunnel + "?port=80"} {
		conn := dialWebSocket(t, address, v4Binary)
		// The guest's side may never begin for a caller that leaves during the upgrade.
		await(t, begun, "the guest's side does not begin")
		testenv.Must(t, conn.Close())
		await(t, ended, "the guest's side goes on after its caller has gone")
	}
}

func TestABadRequestForASessionNamesItsFault(t *testing.T) {
	server := new(Server)
	webSocket := http.Header{"Connection": {"Upgrade"}, "Upgrade": {"websocket"}}
	for _, c := range []struct {
		handler http.HandlerFunc
		query   string
		header  http.Header
		says    string
	}{
		{server.exec, "output=1", webSocket, "names no command"},
		{server.exec, "command=true", webSocket, "none of input, output and error"},
		{server.attach, "output=1", http.Header{"X-Stream-Protocol-Version": {"v3.channel.k8s.io"}}, "unable to negotiate protocol"},
		{server.portForward, "", webSocket, "names no port"},
		{server.portForward, "port=80,0", webSocket, `"0" is not a port`},
		{server.portForward, "port=65536", webSocket, `"65536" is not a port`},
		{server.portForward, strings.Repeat("port=80&", 128), webSocket, "at most 127"},
	} {
		request, answer := httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/?"+c.query, nil), httptest.NewRecorder()
		request.Header = c.header
		c.handler(answer, request)
		if answer.Code/100 != 4 || !strings.Contains(answer.Body.String(), c.says) {
			t.Errorf("%.40q gets %d %q", c.query, answer.Code, answer.Body)
		}
	}
}
