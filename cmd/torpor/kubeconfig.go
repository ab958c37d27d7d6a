package main

import (
	"time"

	"github.com/spf13/cobra"

	"github.com/torpor/torpor/internal/node"
	"github.com/torpor/torpor/internal/node/config"
)

func kubeconfigCommand() *cobra.Command {
	settings := config.New()
	var request node.JoinRequest
	cmd := &cobra.Command{
		Use:   "kubeconfig NODE",
		Short: "Let a node join the cluster, and print its kubeconfig",
		Long: "Let a node join the cluster, and print its kubeconfig.\n\n" +
			"This needs an administrator's credentials, from KUBECONFIG or ~/.kube/config. Apply Torpor's manifests first.\n" +
			"The first run also makes the key that encrypts snapshots. The kubeconfig has a short-lived token, with which\n" +
			"the node gets a certificate of its own. Until that token expires, whoever has it can act as the node.",
		Args: argCount(1, 1),
	}
	apply := settings.DeclareCluster(cmd.Flags())
	cmd.Flags().StringVar(&request.Server, "server", "", "the URL at which the node reaches the API server; the one in the administrator's kubeconfig if unset")
	cmd.Flags().DurationVar(&request.ValidFor, "valid-for", 2*time.Hour, "how long the node has to join")
	cmd.RunE = func(cmd *cobra.Command, names []string) error {
		if err := apply(); err != nil {
			return err
		}
		request.Node, request.Warn = names[0], output{stderr: cmd.ErrOrStderr()}.warn
		text, err := node.Admit(cmd.Context(), settings, request)
		if err == nil {
			_, err = cmd.OutOrStdout().Write(text)
		}
		return err
	}
	return cmd
}
