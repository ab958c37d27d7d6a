package main

import (
	"github.com/spf13/cobra"

	"github.com/torpor/torpor/internal/node/config"
)

func kubeconfigCommand() *cobra.Command {
	s := config.New()
	var server string
	cmd := &cobra.Command{
		Use:   "kubeconfig",
		Short: "Print a kubeconfig for nodes",
		Long: "Print a kubeconfig for nodes. This needs an administrator's credentials, from KUBECONFIG or ~/.kube/config.\n\n" +
			"Apply Torpor's manifests first. The result can read every Secret, so store it where only root can read it.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			text, err := s.NodeCredentials(cmd.Context(), server, output{stderr: cmd.ErrOrStderr()}.warn)
			if err == nil {
				_, err = cmd.OutOrStdout().Write(text)
			}
			return err
		},
	}
	cmd.Flags().StringVar(&s.Kubeconfig, "kubeconfig", config.Variable("KUBECONFIG"), "the administrator's kubeconfig")
	cmd.Flags().StringVar(&server, "server", "", "the URL at which nodes reach the API server; the one in the administrator's kubeconfig if unset")
	return cmd
}
