package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"syscall"

	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/unixsock"
)

// The control socket is in a directory that only the node's user can enter.
const (
	controlDir, controlSocket = "control", "control.sock"
	maxControlAnswer          = 64 << 10
)

// lentTemplate is the answer to POST /v1/template?vm=NAME. Its directory lasts until the caller hangs up.
type lentTemplate struct {
	Dir string `json:"dir"`
}

func (s *settings) control() string { return filepath.Join(s.stateDir, controlDir, controlSocket) }

// serveControl lets a node run without the socket, as on a full disk.
func (s *settings) serveControl(ctx context.Context, machines *machine.Manager, log *slog.Logger) error {
	routes := http.NewServeMux()
	routes.HandleFunc("POST /v1/template", func(out http.ResponseWriter, request *http.Request) {
		err := machines.Template(request.Context(), request.URL.Query().Get("vm"), func(dir string) error {
			if json.NewEncoder(out).Encode(lentTemplate{dir}) == nil && http.NewResponseController(out).Flush() == nil {
				<-request.Context().Done()
			}
			return nil
		})
		if err != nil {
			http.Error(out, err.Error(), http.StatusConflict)
		}
	})
	err := os.MkdirAll(filepath.Dir(s.control()), 0o700)
	listener, listenErr := unixsock.Listen(s.control())
	if err = errors.Join(err, listenErr); err == nil {
		server := &http.Server{Handler: routes, ReadHeaderTimeout: webTimeout}
		defer context.AfterFunc(ctx, func() { _ = server.Close() })()
		err = server.Serve(listener)
	}
	if !errors.Is(err, http.ErrServerClosed) {
		log.Error("no template can be published until the node restarts", "error", err)
	}
	return nil
}

// withTemplate calls use with a directory in which the running node holds a template of the named VM.
func (s *settings) withTemplate(ctx context.Context, name string, use func(dir string) error) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://node/v1/template?vm="+url.QueryEscape(name), nil)
	if err != nil {
		return err
	}
	response, err := unixsock.Transport(s.control()).RoundTrip(request)
	if errors.Is(err, os.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED) {
		return fmt.Errorf("no node runs in %s (--state-dir); run this on the VM's node", s.stateDir)
	} else if err != nil {
		return err
	}
	defer response.Body.Close()
	body := io.LimitReader(response.Body, maxControlAnswer)
	if response.StatusCode != http.StatusOK {
		why, _ := bufio.NewReader(body).ReadString('\n')
		return errors.New(why[:max(len(why)-1, 0)])
	}
	var lent lentTemplate
	if err := json.NewDecoder(body).Decode(&lent); err != nil {
		return fmt.Errorf("read the node's answer: %w", err)
	}
	return use(lent.Dir)
}
