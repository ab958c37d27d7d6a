package node

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/torpor/torpor/internal/node/config"
	"github.com/torpor/torpor/internal/node/identity"
	"github.com/torpor/torpor/internal/node/keys"
)

// JoinRequest says which node an administrator lets join.
type JoinRequest struct {
	Node string
	// Server is the API server's URL for the node. If it is empty, the node gets the administrator's.
	Server   string
	ValidFor time.Duration
	Warn     func(error)
}

// Admit prepares the cluster for a node, and returns the node's kubeconfig. The settings must have an administrator's credentials.
func Admit(ctx context.Context, s *config.Settings, request JoinRequest) ([]byte, error) {
	if _, err := config.NodeName(request.Node); err != nil {
		return nil, fmt.Errorf("%.80q is no name for a node: %w", request.Node, err)
	}
	if request.ValidFor <= 0 {
		return nil, errors.New("--valid-for must be a positive duration, such as 2h")
	}
	client, err := s.Client()
	if err != nil {
		return nil, err
	}
	grant := identity.Grant{Node: request.Node, LeaseNamespace: s.LeaseNamespace, ValidFor: request.ValidFor}
	if err := grant.Check(ctx, client); err != nil {
		return nil, err
	}
	switch made, err := keys.Ensure(ctx, client, s.LeaseNamespace); {
	case errors.Is(err, keys.ErrLost):
		// A node must be able to rejoin all the same, not least because it has a copy.
		request.Warn(err)
	case err != nil:
		return nil, fmt.Errorf("make the key for snapshots: %w", err)
	case made:
		request.Warn(fmt.Errorf("the Secret %s/%s now has the key for snapshots; back it up, because no snapshot opens without it", s.LeaseNamespace, keys.SecretName))
	}

	server, err := s.Server()
	if err != nil {
		return nil, err
	}
	if request.Server != "" {
		server.Host = request.Server
	} else if strings.Contains(server.Host, "//127.") || strings.Contains(server.Host, "//localhost") || strings.Contains(server.Host, "//[::1]") {
		request.Warn(fmt.Errorf("only this machine reaches %s; for other hosts, give --server", server.Host))
	}
	return grant.Issue(ctx, client, server)
}
