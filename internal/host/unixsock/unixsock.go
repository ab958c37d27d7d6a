// Package unixsock uses Unix sockets at paths of any length. A socket address holds only 108 bytes, so
// the socket or its directory is referred to through /proc/self/fd.
package unixsock

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
)

// Dial connects to the socket at path. It follows no link there, which a hypervisor could point at another VM's socket.
func Dial(ctx context.Context, path string) (net.Conn, error) {
	socket, err := os.OpenFile(path, unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	conn, err := new(net.Dialer).DialContext(ctx, "unix", fmt.Sprint("/proc/self/fd/", socket.Fd()))
	if err != nil {
		return nil, fmt.Errorf("socket %s: %w", path, err)
	}
	return conn, nil
}

// Transport sends HTTP requests to the socket at path. It closes the connection after each request,
// because a hypervisor accepts only a few connections.
func Transport(path string) http.RoundTripper {
	return &http.Transport{DisableKeepAlives: true, DisableCompression: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		conn, err := Dial(ctx, path)
		if files, _ := ctx.Value(filesKey{}).([]*os.File); err == nil && len(files) > 0 {
			return &filesConn{conn, files}, nil
		}
		return conn, err
	}}
}

type filesKey struct{}

// WithFiles returns a context that makes a Transport pass the given file descriptors along with the
// request.
func WithFiles(ctx context.Context, files []*os.File) context.Context {
	return context.WithValue(ctx, filesKey{}, files)
}

// filesConn sends file descriptors with its first write.
type filesConn struct {
	net.Conn
	files []*os.File
}

func (c *filesConn) Write(p []byte) (int, error) {
	if len(c.files) == 0 {
		return c.Conn.Write(p)
	}
	var descriptors []int
	for _, file := range c.files {
		descriptors = append(descriptors, int(file.Fd()))
	}
	c.files = nil
	n, _, err := c.Conn.(*net.UnixConn).WriteMsgUnix(p, syscall.UnixRights(descriptors...), nil)
	return n, err
}

// Listen replaces whatever is at path with a listening socket. Closing the
// listener leaves the file behind.
func Listen(path string) (*net.UnixListener, error) {
	if err := os.RemoveAll(path); err != nil {
		return nil, err
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), filepath.Base(path))})
	if err != nil {
		return nil, fmt.Errorf("socket %s: %w", path, err)
	}
	// By the time it is closed, the descriptor's number in its path may refer to another directory.
	listener.SetUnlinkOnClose(false)
	return listener, nil
}
