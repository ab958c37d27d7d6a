package admin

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

const (
	// maxReply is large enough for the list of a node with the most pods.
	maxReply = 256 << 20
	maxError = 64 << 10
)

// Client talks to the node that runs in StateDir. Its methods take a VM's name, its ID, or its pod as NAMESPACE/POD.
type Client struct{ StateDir string }

// List returns every VM on the node.
func (c Client) List(ctx context.Context) ([]machine.Account, error) {
	return fetch[[]machine.Account](ctx, c, http.MethodGet, "/v1/vms", nil)
}

// Describe returns one VM with its evidence and its timeline.
func (c Client) Describe(ctx context.Context, name string) (machine.Account, error) {
	return fetch[machine.Account](ctx, c, http.MethodGet, "/v1/vm", url.Values{"vm": {name}})
}

// Remove removes a VM from the node. With force it also discards the only copy of the VM's state.
func (c Client) Remove(ctx context.Context, name string, force bool) (machine.Account, error) {
	query := url.Values{"vm": {name}}
	if force {
		query.Set("force", "true")
	}
	return fetch[machine.Account](ctx, c, http.MethodDelete, "/v1/vm", query)
}

// Console is a connection to a VM's serial console. After CloseWrite, the node disconnects.
type Console interface {
	io.ReadWriteCloser
	CloseWrite() error
}

// Console connects to a VM's serial console.
func (c Client) Console(ctx context.Context, name string) (Console, error) {
	body, err := c.call(ctx, http.MethodPost, "/v1/console", url.Values{"vm": {name}})
	if err != nil {
		return nil, err
	}
	console, ok := body.(Console)
	if !ok {
		return nil, errors.Join(errors.New("the node did not open the console; see its log"), body.Close())
	}
	return console, nil
}

// WithTemplate has the node capture a VM as a template, and calls use with its directory.
// The node removes the directory once use has returned.
func (c Client) WithTemplate(ctx context.Context, name string, p machine.Publication, use func(dir string) error) error {
	query := url.Values{"vm": {name}, "namespace": p.Namespaces}
	if p.WithSecrets {
		query.Set("with-secrets", "true")
	}
	// A daemon that would ignore these choices lacks the route.
	body, err := c.call(ctx, http.MethodPost, "/v2/template", query)
	if err != nil {
		return err
	}
	defer body.Close()
	template, err := decode[templateReply](body)
	if err != nil {
		return err
	}
	return use(template.Dir)
}

// call sends a request to the node, and returns the body of a successful answer.
func (c Client) call(ctx context.Context, method, path string, query url.Values) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, method, "http://node"+path+"?"+query.Encode(), nil)
	if err != nil {
		return nil, err
	}
	response, err := unixsock.Transport(socketPath(c.StateDir)).RoundTrip(request)
	switch {
	case errors.Is(err, os.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
		return nil, fmt.Errorf("no node runs in %s (--state-dir); run this on the VM's node, once its daemon has started", c.StateDir)
	case errors.Is(err, os.ErrPermission):
		return nil, fmt.Errorf("only root may ask the node in %s; use sudo", c.StateDir)
	case err != nil:
		return nil, err
	case response.StatusCode == http.StatusOK, response.StatusCode == http.StatusSwitchingProtocols:
		return response.Body, nil
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusConflict {
		return nil, errors.New("the daemon is older than this program; restart it")
	}
	why, _ := bufio.NewReader(io.LimitReader(response.Body, maxError)).ReadString('\n')
	return nil, errors.New(strings.TrimSpace(why))
}

type reply interface {
	templateReply | machine.Account | []machine.Account
}

func fetch[T reply](ctx context.Context, c Client, method, path string, query url.Values) (value T, err error) {
	body, err := c.call(ctx, method, path, query)
	if err != nil {
		return value, err
	}
	defer body.Close()
	return decode[T](body)
}

func decode[T reply](body io.Reader) (value T, err error) {
	if err := json.NewDecoder(io.LimitReader(body, maxReply)).Decode(&value); err != nil {
		return value, fmt.Errorf("read the node's answer: %w", err)
	}
	return value, nil
}
