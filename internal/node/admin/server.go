// Package admin is the control socket of a running node, and its client.
//
// Only the node's own user can reach the socket, and no request on it needs the API server to be up.
package admin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"github.com/torpor/torpor/internal/host/unixsock"
	"github.com/torpor/torpor/internal/machine"
)

const headerTimeout = 30 * time.Second

// templateReply is the answer to POST /v2/template?vm=NAME. The directory exists until the client disconnects.
type templateReply struct {
	Dir string `json:"dir"`
}

func socketPath(stateDir string) string { return filepath.Join(stateDir, "control", "control.sock") }

// Serve answers requests on the control socket until ctx ends. The function ready returns the reason why the
// node takes no pods, if there is one.
func Serve(ctx context.Context, stateDir string, machines *machine.Manager, ready func() error) error {
	listener, err := listen(socketPath(stateDir))
	if err != nil {
		return err
	}
	server := &http.Server{
		Handler:           newHandler(ctx, machines, ready),
		ReadHeaderTimeout: headerTimeout,
		BaseContext:       func(net.Listener) context.Context { return ctx },
	}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// listen creates the socket in a directory that only the node's user can enter.
func listen(path string) (net.Listener, error) {
	dir := filepath.Dir(path)
	if err := errors.Join(os.MkdirAll(dir, 0o700), os.Chmod(dir, 0o700)); err != nil {
		return nil, err
	}
	listener, err := unixsock.Listen(path)
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o600); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

// newHandler returns the routes. A request that fails gets the status 409, with the reason as its body.
func newHandler(ctx context.Context, machines *machine.Manager, ready func() error) http.Handler {
	routes := http.NewServeMux()
	route := func(pattern string, do func(out http.ResponseWriter, request *http.Request, name string) error) {
		routes.HandleFunc(pattern, func(out http.ResponseWriter, request *http.Request) {
			if err := do(out, request, request.URL.Query().Get("vm")); err != nil {
				http.Error(out, err.Error(), http.StatusConflict)
			}
		})
	}
	route("POST /v2/template", func(out http.ResponseWriter, request *http.Request, name string) error {
		query := request.URL.Query()
		publication := machine.Publication{Namespaces: query["namespace"], WithSecrets: query.Has("with-secrets")}
		return machines.Template(request.Context(), name, publication, func(dir string) error {
			// Neither fails unless the client has gone, and then the template is not needed.
			encodeErr := json.NewEncoder(out).Encode(templateReply{dir})
			flushErr := http.NewResponseController(out).Flush()
			if encodeErr == nil && flushErr == nil {
				<-request.Context().Done()
			}
			return nil
		})
	})
	route("GET /v1/vms", func(out http.ResponseWriter, _ *http.Request, _ string) error {
		return json.NewEncoder(out).Encode(machines.Accounts())
	})
	route("GET /v1/vm", func(out http.ResponseWriter, _ *http.Request, name string) error {
		account, err := machines.Explain(name)
		if err != nil {
			return err
		}
		if problem := ready(); problem != nil {
			account.Evidence = append(account.Evidence, machine.Fact{Label: "Cluster", Text: "the pod's status may be out of date: " + problem.Error()})
		}
		return json.NewEncoder(out).Encode(account)
	})
	route("DELETE /v1/vm", func(out http.ResponseWriter, request *http.Request, name string) error {
		account, err := machines.Remove(request.Context(), name, request.URL.Query().Has("force"))
		if err != nil {
			return err
		}
		return json.NewEncoder(out).Encode(account)
	})
	route("POST /v1/console", func(out http.ResponseWriter, _ *http.Request, name string) error {
		attach, err := machines.Console(name)
		if err != nil {
			return err
		}
		conn, buffered, err := http.NewResponseController(out).Hijack()
		if err != nil {
			return err
		}
		defer conn.Close()
		fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: console\r\n\r\n")
		if err := attach(ctx, buffered, conn); err != nil {
			fmt.Fprintf(conn, "\r\ntorpor: %v\r\n", err)
		}
		return nil
	})
	return routes
}
