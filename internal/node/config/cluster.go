package config

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/node/identity"
	"github.com/torpor/torpor/internal/node/keys"
	"github.com/torpor/torpor/provider"
	"github.com/torpor/torpor/provider/api"
)

// restConfig loads the kubeconfig. It fails if a named file is missing, where client-go would silently look
// elsewhere.
func (s *Settings) restConfig() (*rest.Config, error) {
	rules := &clientcmd.ClientConfigLoadingRules{Precedence: []string{clientcmd.RecommendedHomeFile}}
	if s.Kubeconfig != "" {
		rules.Precedence = filepath.SplitList(s.Kubeconfig)
		for _, path := range rules.Precedence {
			if _, err := os.Stat(path); err != nil && path != "" {
				return nil, err
			}
		}
	}
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{})
	// client-go silently sends no credentials to a server whose URL begins with a space.
	raw, _ := loader.RawConfig() // ClientConfig returns the same error below.
	for _, cluster := range raw.Clusters {
		cluster.Server = strings.TrimSpace(cluster.Server)
	}
	config, err := loader.ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, errors.New("no cluster is configured; name a kubeconfig file")
	}
	if err != nil {
		return nil, err
	}
	config.BearerToken = strings.TrimSpace(config.BearerToken)
	provider.Tune(config)
	return config, nil
}

// credentials are what the kubeconfig has. Identity is nil unless it is from `torpor kubeconfig`.
type credentials struct {
	config   *rest.Config
	identity *identity.Identity
}

func (s *Settings) loadCredentials() (c credentials, err error) {
	c.config, err = s.restConfig()
	if err == nil {
		c.identity, err = identity.Open(c.config, s.StateDir)
	}
	if err != nil {
		return credentials{}, fmt.Errorf("--kubeconfig (KUBECONFIG): %w", err)
	}
	return c, nil
}

// Identity returns nil if the node has other credentials than a kubelet's identity, or none.
func (s *Settings) Identity() *identity.Identity {
	c, _ := s.credentials() // Client reports the error.
	return c.identity
}

// Server returns the API server's address and CA, without credentials.
func (s *Settings) Server() (*rest.Config, error) {
	c, err := s.credentials()
	if err != nil {
		return nil, err
	}
	return rest.AnonymousClientConfig(c.config), nil
}

// Client returns a new client for the API server. Each client has its own rate limit.
func (s *Settings) Client() (kubernetes.Interface, error) {
	return s.client((*identity.Identity).Config)
}

// Editor is like Client, for the writes that NodeRestriction forbids a node.
func (s *Settings) Editor() (kubernetes.Interface, error) {
	return s.client(func(own *identity.Identity) *rest.Config { return own.EditorConfig(s.LeaseNamespace) })
}

// Cluster returns the API server as the owners of VM names see it.
func (s *Settings) Cluster() (ownership.Cluster, error) {
	client, err := s.Client()
	if err != nil {
		return nil, err
	}
	var editor provider.Editor
	if own := s.Identity(); own != nil {
		editor.Account = identity.EditorAccount(own.Node)
		editor.Client, err = s.Editor()
	}
	return provider.NewCluster(client, editor, s.LeaseNamespace), err
}

// API is like Client, for Torpor's own objects.
func (s *Settings) API() (*api.Client, error) {
	return newClient(s, (*identity.Identity).Config, api.NewClient)
}

func (s *Settings) client(as func(*identity.Identity) *rest.Config) (kubernetes.Interface, error) {
	return newClient(s, as, func(config *rest.Config) (kubernetes.Interface, error) { return kubernetes.NewForConfig(config) })
}

func newClient[T any](s *Settings, as func(*identity.Identity) *rest.Config, open func(*rest.Config) (T, error)) (none T, err error) {
	c, err := s.credentials()
	if err != nil {
		return none, err
	}
	if c.identity != nil {
		c.config = as(c.identity)
	}
	client, err := open(c.config)
	if err != nil {
		return none, fmt.Errorf("--kubeconfig (KUBECONFIG): %w", err)
	}
	return client, nil
}

// TakeNameFromKubeconfig sets the node's name to the one that its credentials are for, if they are for one.
func (s *Settings) TakeNameFromKubeconfig() error {
	own := s.Identity()
	if own == nil {
		return nil
	}
	if s.Node.Name != "" && s.Node.Name != own.Node {
		return fmt.Errorf("--node-name (VK_NODE_NAME) is %s, and the kubeconfig is for the node %.80s; make one with `torpor kubeconfig %[1]s`", s.Node.Name, own.Node)
	}
	s.Node.Name = own.Node
	return nil
}

// SharedKeys returns the cluster's keys for snapshots. The node uses them unless it has a KeyFile.
func (s *Settings) SharedKeys() keys.Shared {
	return keys.Shared{Client: s.Client, Namespace: s.LeaseNamespace, Copy: filepath.Join(identity.Dir(s.StateDir), "snapshot-keys")}
}

// Keys returns the text of the keys that the node uses for snapshots.
func (s *Settings) Keys(ctx context.Context) (string, error) {
	if s.KeyFile != "" {
		return keys.ReadFile(s.KeyFile)
	}
	return s.SharedKeys().Read(ctx)
}
