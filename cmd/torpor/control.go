package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"

	"github.com/torpor/torpor/internal/host/unixsock"
	"github.com/torpor/torpor/internal/machine"
)

// The control socket is in a directory that only the node's user can enter.
const (
	controlDir, controlSocket = "control", "control.sock"
	// maxControlAnswer holds the list of a node with the most pods.
	maxControlAnswer = 256 << 20
	maxControlError  = 64 << 10
)

// lentTemplate is the answer to POST /v1/template?vm=NAME. Its directory lasts until the caller hangs up.
type lentTemplate struct {
	Dir string `json:"dir"`
}

func (s *settings) control() string { return filepath.Join(s.stateDir, controlDir, controlSocket) }

// serveControl lets a node run without the socket, as on a full disk. Ready says why the node takes no pods.
func (s *settings) serveControl(ctx context.Context, machines *machine.Manager, ready func() error, log *slog.Logger) error {
	routes := http.NewServeMux()
	route := func(pattern string, do func(out http.ResponseWriter, request *http.Request, which string) error) {
		routes.HandleFunc(pattern, func(out http.ResponseWriter, request *http.Request) {
			if err := do(out, request, request.URL.Query().Get("vm")); err != nil {
				http.Error(out, err.Error(), http.StatusConflict)
			}
		})
	}
	route("POST /v1/template", func(out http.ResponseWriter, request *http.Request, which string) error {
		return machines.Template(request.Context(), which, func(dir string) error {
			if json.NewEncoder(out).Encode(lentTemplate{dir}) == nil && http.NewResponseController(out).Flush() == nil {
				<-request.Context().Done()
			}
			return nil
		})
	})
	route("GET /v1/vms", func(out http.ResponseWriter, _ *http.Request, _ string) error {
		return json.NewEncoder(out).Encode(machines.Accounts())
	})
	route("GET /v1/vm", func(out http.ResponseWriter, _ *http.Request, which string) error {
		account, err := machines.Explain(which)
		if err != nil {
			return err
		}
		if problem := ready(); problem != nil {
			account.Evidence = append(account.Evidence, machine.Fact{Label: "Cluster", Text: "the pod's status may be out of date: " + problem.Error()})
		}
		return json.NewEncoder(out).Encode(account)
	})
	route("DELETE /v1/vm", func(out http.ResponseWriter, request *http.Request, which string) error {
		account, err := machines.Remove(request.Context(), which, request.URL.Query().Has("force"))
		if err != nil {
			return err
		}
		return json.NewEncoder(out).Encode(account)
	})
	route("POST /v1/console", func(out http.ResponseWriter, _ *http.Request, which string) error {
		join, err := machines.Console(which)
		if err != nil {
			return err
		}
		conn, buffered, err := http.NewResponseController(out).Hijack()
		if err != nil {
			return err
		}
		defer conn.Close()
		fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: console\r\n\r\n")
		if err := join(ctx, buffered, conn); err != nil {
			fmt.Fprintf(conn, "\r\ntorpor: %v\r\n", err)
		}
		return nil
	})

	dir := filepath.Dir(s.control())
	err := errors.Join(os.MkdirAll(dir, 0o700), os.Chmod(dir, 0o700))
	listener, listenErr := unixsock.Listen(s.control())
	if err = errors.Join(err, listenErr, os.Chmod(s.control(), 0o600)); err == nil {
		server := &http.Server{Handler: routes, ReadHeaderTimeout: webTimeout, BaseContext: func(net.Listener) context.Context { return ctx }}
		defer context.AfterFunc(ctx, func() { _ = server.Close() })()
		err = server.Serve(listener)
	}
	if !errors.Is(err, http.ErrServerClosed) {
		log.Error("torpor vm and torpor snapshot publish do not work until the node restarts", "error", err)
	}
	return nil
}
