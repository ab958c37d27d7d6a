package kubelet

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/remotecommand"
	"k8s.io/klog/v2"
	"k8s.io/streaming/pkg/httpstream/wsstream"
)

const (
	v4Binary = remotecommand.StreamProtocolV4Name
	v4Base64 = "v4." + wsstream.Base64ChannelWebSocketProtocol

	// idleChannel is an extra channel after those of the protocol. No client writes to it, so a read returns only
	// when the connection ends.
	idleChannel = remotecommand.StreamResize + 1
	// inputGrace is how long a program may go on with its input after the caller has closed the WebSocket.
	// Before version 5, that is the only way to say that the input is complete.
	inputGrace = 30 * time.Second
)

// openWebSocket upgrades the request with one of the protocols. The empty name stands for a caller that names
// none.
func openWebSocket(w http.ResponseWriter, r *http.Request, channels []wsstream.ChannelType, protocols ...string) (conn *wsstream.Conn, protocol string, streams []io.ReadWriteCloser, err error) {
	offered := map[string]wsstream.ChannelProtocolConfig{}
	for _, name := range protocols {
		offered[name] = wsstream.ChannelProtocolConfig{Binary: name != v4Base64 && name != wsstream.Base64ChannelWebSocketProtocol, Channels: channels}
	}
	conn = wsstream.NewConn(offered)
	conn.SetIdleTimeout(idleLimit)
	// The library would log the ordinary end of each connection as an error.
	protocol, streams, err = conn.Open(w, r.WithContext(klog.NewContext(r.Context(), klog.Logger{})))
	return conn, protocol, streams, err
}

// upgradeToWebSocket opens a session over a WebSocket. It sends the status in one message at the end, because
// these clients parse each message separately. They treat a connection that ends without a status as a failure.
func upgradeToWebSocket(w http.ResponseWriter, r *http.Request, want streamOptions) (c connection, upgraded bool) {
	channels := []wsstream.ChannelType{
		remotecommand.StreamStdIn: wsstream.IgnoreChannel, remotecommand.StreamStdOut: wsstream.WriteChannel, remotecommand.StreamStdErr: wsstream.WriteChannel,
		remotecommand.StreamErr: wsstream.WriteChannel, remotecommand.StreamResize: wsstream.ReadChannel, idleChannel: wsstream.ReadChannel,
	}
	if want.stdin {
		channels[remotecommand.StreamStdIn] = wsstream.ReadChannel
	}
	conn, protocol, streams, err := openWebSocket(w, r, channels,
		remotecommand.StreamProtocolV5Name, v4Binary, v4Base64, wsstream.ChannelWebSocketProtocol, wsstream.Base64ChannelWebSocketProtocol, "")
	if err != nil {
		return c, false // The library has sent the error to the caller.
	}

	outcome := streams[remotecommand.StreamErr]
	first := io.Writer(outcome)
	if want.stderr {
		c.stderr = streams[remotecommand.StreamStdErr]
		first = c.stderr
	}
	if want.stdout {
		c.stdout = streams[remotecommand.StreamStdOut]
		first = c.stdout
	}
	if want.stdin {
		c.stdin = streams[remotecommand.StreamStdIn]
	}
	// As on a kubelet, an empty message on the first output says that the session has begun.
	_, _ = first.Write(nil)

	c.resize = streams[remotecommand.StreamResize]
	c.waitForDisconnect = func(ctx context.Context) {
		_, _ = io.Copy(io.Discard, streams[idleChannel])
		if want.stdin && !want.tty {
			select {
			case <-time.After(inputGrace):
			case <-ctx.Done():
			}
		}
	}
	c.finish = func(status metav1.Status) {
		defer conn.Close()
		// A write fails only if the caller has gone.
		if protocol == remotecommand.StreamProtocolV5Name || protocol == v4Binary || protocol == v4Base64 {
			text, _ := json.Marshal(status) // Plain values always encode.
			_, _ = outcome.Write(text)
		} else if status.Status != metav1.StatusSuccess {
			_, _ = io.WriteString(outcome, status.Message)
		}
	}
	return c, true
}
