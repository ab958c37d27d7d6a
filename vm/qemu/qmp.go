package qemu

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"syscall"

	"github.com/torpor/torpor/internal/host/unixsock"
)

// monitor is one QMP connection. Each operation opens its own, so that a late reply to a call that
// timed out cannot be read by the next call.
type monitor struct {
	conn    *net.UnixConn
	replies *json.Decoder
	unwatch func() bool
}

type command struct {
	Execute   string      `json:"execute"`
	ID        string      `json:"id"`
	Arguments *parameters `json:"arguments,omitempty"`
}

// parameters holds the arguments of every command that the driver sends.
type parameters struct {
	URI          string       `json:"uri,omitempty"`
	Capabilities []capability `json:"capabilities,omitempty"`
	Name         string       `json:"name,omitempty"`
	Descriptor   string       `json:"fdname,omitempty"`
	Up           *bool        `json:"up,omitempty"`
	Bandwidth    int64        `json:"max-bandwidth,omitempty"`
	Device       string       `json:"device,omitempty"`
	Size         int64        `json:"size,omitempty"`
}

type capability struct {
	Name  string `json:"capability"`
	State bool   `json:"state"`
}

// result holds the fields of query-status and query-migrate that are used.
type result struct {
	Status string `json:"status"`
	Error  string `json:"error-desc"`
}

func dialMonitor(ctx context.Context, path string) (*monitor, error) {
	conn, err := unixsock.Dial(ctx, path)
	if err != nil {
		return nil, err
	}
	m := &monitor{conn: conn.(*net.UnixConn), replies: json.NewDecoder(conn)}
	m.unwatch = context.AfterFunc(ctx, func() { _ = conn.Close() })
	// Wait for the greeting, because QEMU can drop an earlier command along with the previous client's
	// input.
	var greeting struct{ QMP json.RawMessage }
	for err == nil && greeting.QMP == nil {
		err = m.replies.Decode(&greeting)
	}
	if err == nil {
		err = m.run("qmp_capabilities", nil)
	}
	if err != nil {
		m.close()
		return nil, fmt.Errorf("greet QEMU's monitor: %w", err)
	}
	return m, nil
}

func (m *monitor) close() {
	m.unwatch()
	_ = m.conn.Close()
}

func (m *monitor) run(name string, args *parameters) error {
	_, err := m.call(name, args)
	return err
}

// call runs a command and returns its result. It passes the given file descriptors to QEMU.
func (m *monitor) call(name string, args *parameters, descriptors ...int) (result, error) {
	request, err := json.Marshal(command{Execute: name, ID: name, Arguments: args})
	if err != nil {
		return result{}, err
	}
	var rights []byte
	if len(descriptors) > 0 {
		rights = syscall.UnixRights(descriptors...)
	}
	if _, _, err := m.conn.WriteMsgUnix(request, rights, nil); err != nil {
		return result{}, fmt.Errorf("send %s: %w", name, err)
	}
	for {
		var reply struct {
			ID     string `json:"id"`
			Return result `json:"return"`
			Error  *struct {
				Desc string `json:"desc"`
			} `json:"error"`
		}
		err := m.replies.Decode(&reply)
		switch {
		case err != nil:
			return result{}, fmt.Errorf("await the answer to %s: %w", name, err)
		case reply.ID != name:
			// Skip events, and replies that were meant for an earlier client.
		case reply.Error != nil:
			return result{}, fmt.Errorf("%s: %s", name, reply.Error.Desc)
		default:
			return reply.Return, nil
		}
	}
}
