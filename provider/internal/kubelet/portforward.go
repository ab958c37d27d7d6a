package kubelet

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"strconv"
	"strings"
	"sync"

	"github.com/virtual-kubelet/virtual-kubelet/node/api"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/streaming/pkg/httpstream/wsstream"
)

// maxWebSocketPorts follows from the protocol, which has two channels for each port and one byte to number them.
const maxWebSocketPorts = 127

// forwarder connects conn to a port of one pod.
type forwarder func(ctx context.Context, port uint16, conn io.ReadWriter) error

func (s *Server) portForward(w http.ResponseWriter, r *http.Request) {
	forward := func(ctx context.Context, port uint16, conn io.ReadWriter) error {
		_, g, leave, err := s.enter(ctx, r)
		if err != nil {
			return err
		}
		defer leave()
		return g.Forward(ctx, port, conn)
	}
	if wsstream.IsWebSocketRequest(r) {
		forwardOverWebSocket(w, r, forward)
	} else {
		forwardOverSPDY(w, r, forward)
	}
}

// forwardOverSPDY uses the library's handler. It passes the same value for both time-outs, because the library
// swaps them, and it ends every forwarded connection when the request ends.
func forwardOverSPDY(w http.ResponseWriter, r *http.Request, forward forwarder) {
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	api.HandlePortForward(func(_ context.Context, _, _ string, port int32, conn io.ReadWriteCloser) error {
		if port < 1 || port > math.MaxUint16 {
			return fmt.Errorf("there is no port %d", port)
		}
		return forward(ctx, uint16(port), conn)
	}, api.WithPortForwardStreamIdleTimeout(idleLimit), api.WithPortForwardCreationTimeout(idleLimit))(w, r)
}

// forwardOverWebSocket makes one connection to each port that the request names. The library's handler does not
// read those ports, and would close the WebSocket without an error.
func forwardOverWebSocket(w http.ResponseWriter, r *http.Request, forward forwarder) {
	ports, err := requestedPorts(r)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	var channels []wsstream.ChannelType
	for range ports {
		channels = append(channels, wsstream.ReadWriteChannel, wsstream.WriteChannel)
	}
	conn, _, streams, err := openWebSocket(w, r, channels, v4Binary, v4Base64, "")
	if err != nil {
		return // The library has sent the error to the caller.
	}
	defer conn.Close()

	var connections sync.WaitGroup
	for n, port := range ports {
		data, problems := streams[2*n], streams[2*n+1]
		// Each channel begins with its port's number. A write fails only if the caller has gone.
		number := binary.LittleEndian.AppendUint16(nil, port)
		_, _ = data.Write(number)
		_, _ = problems.Write(number)
		connections.Go(func() {
			ctx, cancel := context.WithCancel(r.Context())
			defer cancel()
			// Closing the channel keeps data that the caller still sends to this port from blocking the other
			// ports.
			defer data.Close()
			if err := forward(ctx, port, cancelAtEnd{data, cancel}); err != nil {
				_, _ = fmt.Fprintf(problems, "error forwarding port %d: %v", port, err)
			}
		})
	}
	connections.Wait()
}

// cancelAtEnd cancels a forward when the caller's data ends. A WebSocket channel cannot be half closed, so the end
// means that the caller has gone, and a guest that keeps its side open must not stay awake for it.
type cancelAtEnd struct {
	io.ReadWriter
	cancel context.CancelFunc
}

func (c cancelAtEnd) Read(p []byte) (int, error) {
	n, err := c.ReadWriter.Read(p)
	if err != nil {
		c.cancel()
	}
	return n, err
}

func requestedPorts(r *http.Request) (ports []uint16, err error) {
	for _, list := range r.URL.Query()[corev1.PortHeader] {
		for text := range strings.SplitSeq(list, ",") {
			port, err := strconv.ParseUint(text, 10, 16)
			if err != nil || port == 0 {
				return nil, fmt.Errorf("%.16q is not a port from 1 to 65535", text)
			}
			ports = append(ports, uint16(port))
		}
	}
	if len(ports) == 0 {
		return nil, errors.New("the request names no port")
	}
	if len(ports) > maxWebSocketPorts {
		return nil, fmt.Errorf("the request names %d ports, and one WebSocket carries at most %d", len(ports), maxWebSocketPorts)
	}
	return ports, nil
}
