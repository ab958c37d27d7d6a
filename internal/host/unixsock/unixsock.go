// Package unixsock uses Unix sockets at paths of any length. A socket address holds only 108 bytes, so
// the socket's directory is referred to through /proc/self/fd.
package unixsock

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"syscall"
)

// Dial connects to the socket at path.
func Dial(ctx context.Context, path string) (net.Conn, error) {
	return viaDir(path, func(short string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", short)
	})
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
	return viaDir(path, func(short string) (*net.UnixListener, error) {
		l, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: short})
		if err == nil {
			// Do not unlink on close, because by then the descriptor number in the path may refer to
			// another directory.
			l.SetUnlinkOnClose(false)
		}
		return l, err
	})
}

func viaDir[T any](path string, open func(short string) (T, error)) (sock T, err error) {
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return sock, err
	}
	defer dir.Close()
	sock, err = open(fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), filepath.Base(path)))
	if err != nil {
		return sock, fmt.Errorf("socket %s: %w", path, err)
	}
	return sock, nil
}
