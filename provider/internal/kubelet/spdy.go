package kubelet

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/remotecommand"
	"k8s.io/streaming/pkg/httpstream"
	"k8s.io/streaming/pkg/httpstream/spdy"
)

// statusOpening is the start of the JSON status, and is sent before the program runs. client-go, and with it
// the API server, takes an empty error stream for success, even if the connection broke. An unfinished one
// is an error that quotes this text. In a finished status it is an unknown field, which is ignored.
const statusOpening = `{"note":"the connection to the node was lost before the session ended",`

// maxSPDYStreams is the number of stream types: error, stdin, stdout, stderr and resize.
const maxSPDYStreams = 5

// upgradeToSPDY accepts only version 4 of the protocol and later. In earlier ones, success looks like a broken
// connection.
func upgradeToSPDY(w http.ResponseWriter, r *http.Request, want streamOptions) (c connection, upgraded bool) {
	if _, err := httpstream.Handshake(r, w, []string{remotecommand.StreamProtocolV5Name, remotecommand.StreamProtocolV4Name}); err != nil {
		return c, false // The library has sent the error to the caller.
	}
	offers := make(chan offer, maxSPDYStreams)
	conn := spdy.NewResponseUpgrader().UpgradeResponse(w, r, func(stream httpstream.Stream, accepted <-chan struct{}) error {
		select {
		case offers <- offer{stream, accepted}:
			return nil
		default:
			return errors.New("the session has all its streams")
		}
	})
	if conn == nil {
		return c, false
	}
	conn.SetIdleTimeout(idleLimit)
	streams, complete := collectStreams(conn, offers, want)
	if !complete {
		_ = conn.Close()
		return c, false
	}
	return connection{
		stdin: streams[corev1.StreamTypeStdin], resize: streams[corev1.StreamTypeResize],
		stdout: streams[corev1.StreamTypeStdout], stderr: streams[corev1.StreamTypeStderr],
		waitForDisconnect: func(ctx context.Context) {
			select {
			case <-conn.CloseChan():
			case <-ctx.Done():
			}
		},
		finish: func(status metav1.Status) { finishSPDY(conn, streams, status) },
	}, true
}

// offer is a stream that the caller has opened. It can be written to once accepted is closed.
type offer struct {
	stream   httpstream.Stream
	accepted <-chan struct{}
}

// collectStreams returns the wanted streams by their type, and begins the status on the error stream.
func collectStreams(conn httpstream.Connection, offers <-chan offer, want streamOptions) (streams map[string]httpstream.Stream, complete bool) {
	missing := map[string]bool{corev1.StreamTypeError: true}
	for kind, asked := range map[string]bool{
		corev1.StreamTypeStdin: want.stdin, corev1.StreamTypeStdout: want.stdout, corev1.StreamTypeStderr: want.stderr, corev1.StreamTypeResize: want.tty,
	} {
		if asked {
			missing[kind] = true
		}
	}
	streams = map[string]httpstream.Stream{}
	overdue := time.After(setupLimit)
	for len(missing) > 0 {
		select {
		case <-overdue:
			return nil, false
		case <-conn.CloseChan():
			return nil, false
		case next := <-offers:
			<-next.accepted
			kind := next.stream.Headers().Get(corev1.StreamType)
			if !missing[kind] {
				_ = next.stream.Close() // The stream was not asked for, so the caller reads its end at once.
				continue
			}
			streams[kind] = next.stream
			delete(missing, kind)
			if kind != corev1.StreamTypeError {
				continue
			}
			if _, err := io.WriteString(next.stream, statusOpening); err != nil {
				return nil, false
			}
		}
	}
	return streams, true
}

// finishSPDY completes the status and waits for the caller to disconnect. If the node closed first, input that is
// still in flight would make the kernel reset the connection and drop the last of the output.
func finishSPDY(conn httpstream.Connection, streams map[string]httpstream.Stream, status metav1.Status) {
	defer conn.Close()
	text, _ := json.Marshal(status) // Plain values always encode.
	// A write fails only if the caller has gone.
	_, _ = streams[corev1.StreamTypeError].Write(text[len("{"):])
	for kind, stream := range streams {
		if kind == corev1.StreamTypeStdin || kind == corev1.StreamTypeResize {
			_ = stream.Reset()
		} else {
			_ = stream.Close()
		}
	}
	select {
	case <-conn.CloseChan():
	case <-time.After(setupLimit):
	}
}
