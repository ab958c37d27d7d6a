package kubelet

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/remotecommand"
	"k8s.io/streaming/pkg/httpstream/wsstream"

	"github.com/torpor/torpor/internal/guest"
)

// The node serves Kubernetes' remote command protocol itself, because the libraries for it write to a
// session's error stream only at the end. A session that is cut short then reads as a success.

// maxResizeBytes is how much a session may send about its terminal's size. The rest is ignored.
const maxResizeBytes = 1 << 20

// streamOptions says which streams a caller asks for.
type streamOptions struct{ stdin, stdout, stderr, tty bool }

// connection is an upgraded connection from a caller, over SPDY or a WebSocket. A stream that was not asked for is
// nil.
type connection struct {
	stdin, resize  io.Reader
	stdout, stderr io.Writer
	// waitForDisconnect returns when the caller has gone, or ctx ends.
	waitForDisconnect func(ctx context.Context)
	// finish tells the caller how the session ended, and closes the connection.
	finish func(metav1.Status)
}

// program is the guest's side of a session.
type program func(ctx context.Context, session guest.Session, tty bool) (exitCode uint8, err error)

// serveSession upgrades a request for exec or attach, and connects it to run.
func serveSession(w http.ResponseWriter, r *http.Request, run program) {
	has := func(parameter string) bool { return r.URL.Query().Get(parameter) == "1" }
	want := streamOptions{stdin: has(corev1.ExecStdinParam), stdout: has(corev1.ExecStdoutParam), tty: has(corev1.ExecTTYParam)}
	want.stderr = has(corev1.ExecStderrParam) && !want.tty // A terminal has only one output.
	if !want.stdin && !want.stdout && !want.stderr {
		http.Error(w, "the request asks for none of input, output and error", http.StatusBadRequest)
		return
	}
	upgrade := upgradeToSPDY
	if wsstream.IsWebSocketRequest(r) {
		upgrade = upgradeToWebSocket
	}
	conn, upgraded := upgrade(w, r, want)
	if !upgraded {
		return
	}

	// Only the upgraded connection knows when the caller has gone.
	ctx, cancel := context.WithCancel(context.WithoutCancel(r.Context()))
	defer cancel()
	go func() {
		conn.waitForDisconnect(ctx)
		cancel()
	}()
	sizes := make(chan guest.TerminalSize, 1)
	if conn.resize != nil {
		go readSizes(conn.resize, sizes)
	}
	session := guest.Session{Stdin: conn.stdin, Stdout: conn.stdout, Stderr: conn.stderr, Sizes: sizes}
	exitCode, err := run(ctx, session, want.tty)
	conn.finish(statusOf(exitCode, err))
}

// readSizes decodes terminal sizes and keeps only the latest in sizes, so that a session which reads none blocks
// nothing.
func readSizes(from io.Reader, sizes chan guest.TerminalSize) {
	var size struct{ Width, Height uint16 }
	decoder := json.NewDecoder(io.LimitReader(from, maxResizeBytes))
	for decoder.Decode(&size) == nil {
		select {
		case <-sizes:
		default:
		}
		sizes <- guest.TerminalSize{Rows: size.Height, Columns: size.Width}
	}
	_, _ = io.Copy(io.Discard, from)
}

// statusOf describes the end of a session as a kubelet does.
func statusOf(exitCode uint8, err error) metav1.Status {
	switch {
	case err != nil:
		return apierrors.NewInternalError(err).Status()
	case exitCode != 0:
		return metav1.Status{
			Status: metav1.StatusFailure, Reason: remotecommand.NonZeroExitCodeReason,
			Message: fmt.Sprintf("command terminated with non-zero exit code: exit code %d", exitCode),
			Details: &metav1.StatusDetails{Causes: []metav1.StatusCause{{Type: remotecommand.ExitCodeCauseType, Message: fmt.Sprint(exitCode)}}},
		}
	default:
		return metav1.Status{Status: metav1.StatusSuccess}
	}
}
