package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/unixsock"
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

// call returns the body of the running node's answer.
func (s *settings) call(ctx context.Context, method, path string, query url.Values) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, method, "http://node"+path+"?"+query.Encode(), nil)
	if err != nil {
		return nil, err
	}
	response, err := unixsock.Transport(s.control()).RoundTrip(request)
	switch {
	case errors.Is(err, os.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
		return nil, fmt.Errorf("no node runs in %s (--state-dir); run this on the VM's node, once its daemon has started", s.stateDir)
	case errors.Is(err, os.ErrPermission):
		return nil, fmt.Errorf("only root may ask the node in %s; use sudo", s.stateDir)
	case err != nil:
		return nil, err
	case response.StatusCode == http.StatusOK, response.StatusCode == http.StatusSwitchingProtocols:
		return response.Body, nil
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusConflict {
		return nil, errors.New("the daemon is older than this program; restart it")
	}
	why, _ := bufio.NewReader(io.LimitReader(response.Body, maxControlError)).ReadString('\n')
	return nil, errors.New(strings.TrimSpace(why))
}

// ask calls use with the running node's answer, while the call lasts.
func ask[T lentTemplate | machine.Account | []machine.Account](ctx context.Context, s *settings, method, path string, query url.Values, use func(T) error) error {
	body, err := s.call(ctx, method, path, query)
	if err != nil {
		return err
	}
	defer body.Close()
	var answer T
	if err := json.NewDecoder(io.LimitReader(body, maxControlAnswer)).Decode(&answer); err != nil {
		return fmt.Errorf("read the node's answer: %w", err)
	}
	return use(answer)
}

// withTemplate calls use with a directory in which the running node holds a template of the named VM.
func (s *settings) withTemplate(ctx context.Context, name string, use func(dir string) error) error {
	return ask(ctx, s, http.MethodPost, "/v1/template", url.Values{"vm": {name}}, func(lent lentTemplate) error { return use(lent.Dir) })
}
