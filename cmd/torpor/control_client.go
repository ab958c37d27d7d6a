package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"syscall"

	"github.com/torpor/torpor/internal/host/unixsock"
	"github.com/torpor/torpor/internal/machine"
)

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
