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

// wanted is the set of streams that a caller asks for.
type wanted struct{ stdin, stdout, stderr, tty bool }

// connection is a caller's, over SPDY or a WebSocket. A stream that was not asked for is nil.
type connection struct {
	stdin, resize  io.Reader
	stdout, stderr io.Writer
	// awaitLeaving returns when the caller has gone, or ctx ends.
	awaitLeaving func(ctx context.Context)
	// finish tells the caller how the session ended, and closes the connection.
	finish func(metav1.Status)
}

// program is the guest's side of a session.
type program func(ctx context.Context, session guest.Session, tty bool) (exitCode uint8, err error)

// serveSession upgrades a request for exec or attach, and connects it to run.
func serveSession(w http.ResponseWriter, r *http.Request, run program) {
	has := func(parameter string) bool { return r.URL.Query().Get(parameter) == "1" }
	want := wanted{stdin: has(corev1.ExecStdinParam), stdout: has(corev1.ExecStdoutParam), tty: has(corev1.ExecTTYParam)}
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
		conn.awaitLeaving(ctx)
		cancel()
	}()
	sizes := make(chan guest.TerminalSize, 1)
	if conn.resize != nil {
		go readSizes(conn.resize, sizes)
	}
	conn.finish(statusOf(run(ctx, guest.Session{Stdin: conn.stdin, Stdout: conn.stdout, Stderr: conn.stderr, Sizes: sizes}, want.tty)))
}

// readSizes leaves only the latest in sizes, so that a session which takes none holds nothing up.
func readSizes(from io.Reader, sizes chan guest.TerminalSize) {
	var size struct{ Width, Height uint16 }
	for decoder := json.NewDecoder(io.LimitReader(from, maxResizeBytes)); decoder.Decode(&size) == nil; {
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
