// Package identity gives a node the identity of a kubelet, system:node:NAME, and keeps its certificates fresh.
//
// An administrator makes a kubeconfig with a short-lived bootstrap token. That token may do nothing but act as the one
// node, which then asks for its certificate as a kubelet would renew its own. So the token cannot join as another node.
package identity

import (
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	"k8s.io/client-go/rest"
)

const nodePrefix, nodesGroup = "system:node:", "system:nodes"

// EditorAccount returns the name of a node's editor, the service account as which it makes the writes that
// NodeRestriction forbids a node. The policies in deploy/admission.yaml limit those.
func EditorAccount(node string) string { return "torpor-editor-" + node }

// Dir returns the directory in which a node keeps its certificates and keys.
func Dir(stateDir string) string { return filepath.Join(stateDir, "credentials") }

// Identity is the credentials of one node. It is safe for concurrent use.
type Identity struct {
	// Node is the node's name.
	Node string

	dir string
	// server has no credentials, and bootstrap sends requests with the token.
	server    *rest.Config
	bootstrap http.RoundTripper
	// certified is nil until the node has had a certificate.
	certified atomic.Pointer[certified]
}

type certified struct {
	http.RoundTripper
	expires time.Time
}

// Open returns nil unless the configuration is from a kubeconfig that Issue has made. It writes nothing.
func Open(config *rest.Config, stateDir string) (*Identity, error) {
	node, isNode := strings.CutPrefix(config.Impersonate.UserName, nodePrefix)
	if !isNode {
		return nil, nil //nolint:nilnil // Other credentials are no error.
	}
	bootstrap, err := rest.TransportFor(config)
	if err != nil {
		return nil, err
	}
	i := &Identity{Node: node, dir: Dir(stateDir), server: rest.AnonymousClientConfig(config), bootstrap: bootstrap}
	if pair, err := i.clientStore().Current(); err == nil {
		return i, i.use(pair)
	}
	return i, nil
}

// Config returns a client configuration that uses the node's newest certificate, or the token while it has none.
func (i *Identity) Config() *rest.Config {
	return &rest.Config{Host: i.server.Host, Transport: i, QPS: i.server.QPS, Burst: i.server.Burst, UserAgent: i.server.UserAgent}
}

// EditorConfig is like Config, for the node's editor in the Leases' namespace.
func (i *Identity) EditorConfig(namespace string) *rest.Config {
	config := i.Config()
	config.Impersonate.UserName = "system:serviceaccount:" + namespace + ":" + EditorAccount(i.Node)
	return config
}

// Expires returns when the node's certificate ends, or the zero time if it has never had one.
func (i *Identity) Expires() time.Time {
	if current := i.certified.Load(); current != nil {
		return current.expires
	}
	return time.Time{}
}

// RoundTrip turns a refusal of the credentials into an error that says how to get new ones.
func (i *Identity) RoundTrip(request *http.Request) (*http.Response, error) {
	transport, refusal := i.bootstrap, "the node has no certificate, and its bootstrap token is not valid"
	if current := i.certified.Load(); current != nil && time.Now().Before(current.expires) {
		transport, refusal = current, "the cluster refuses the node's certificate; if that lasts, remove "+i.clientStore().path
	} else if current != nil {
		refusal = "the node's certificate expired at " + current.expires.Format(time.RFC3339)
	}
	response, err := transport.RoundTrip(request)
	if err != nil || response.StatusCode != http.StatusUnauthorized {
		return response, err
	}
	_ = response.Body.Close()
	return nil, fmt.Errorf("%s; to rejoin, run `torpor kubeconfig %s` as an administrator, put its output in the node's kubeconfig file, and restart the daemon", refusal, i.Node)
}
