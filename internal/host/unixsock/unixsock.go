// Package unixsock reaches Unix sockets in directories of any depth. A socket
// address holds only 108 bytes, so the directory is named by a descriptor.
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

// Transport sends each request to the socket at path, on a connection of its own,
// since a hypervisor has room for few.
func Transport(path string) http.RoundTripper {
	return &http.Transport{DisableKeepAlives: true, DisableCompression: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		conn, err := Dial(ctx, path)
		if files, _ := ctx.Value(enclosed{}).([]*os.File); err == nil && len(files) > 0 {
			return &enclosing{conn, files}, nil
		}
		return conn, err
	}}
}

type enclosed struct{}

// Enclosing has a Transport send the files along with a request that is made with the result.
func Enclosing(ctx context.Context, files []*os.File) context.Context {
	return context.WithValue(ctx, enclosed{}, files)
}

// enclosing sends them with its first bytes.
type enclosing struct {
	net.Conn
	files []*os.File
}

func (c *enclosing) Write(p []byte) (int, error) {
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
			// By then the descriptor's number may name another directory.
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
	if sock, err = open(fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), filepath.Base(path))); err != nil {
		return sock, fmt.Errorf("socket %s: %w", path, err)
	}
	return sock, nil
}
