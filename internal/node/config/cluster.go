package config

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/torpor/torpor/provider"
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

// Client returns a new client for the API server. Each client has its own rate limit.
func (s *Settings) Client() (client kubernetes.Interface, err error) {
	config, err := s.restConfig()
	if err == nil {
		client, err = kubernetes.NewForConfig(config)
	}
	if err != nil {
		return nil, fmt.Errorf("--kubeconfig (KUBECONFIG): %w", err)
	}
	return client, nil
}
