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
		Short: "Print credentials for nodes, using an administrator's",
		Long: "Print credentials for nodes, using an administrator's from KUBECONFIG or ~/.kube/config.\n\n" +
			"Apply the manifests first. Whoever has the result can read every Secret, so keep it to root.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			text, err := s.NodeCredentials(cmd.Context(), server, output{stderr: cmd.ErrOrStderr()}.warn)
			if err == nil {
				_, err = cmd.OutOrStdout().Write(text)
			}
			return err
		},
	}
	cmd.Flags().StringVar(&s.Kubeconfig, "kubeconfig", config.Variable("KUBECONFIG"), "the administrator's")
	cmd.Flags().StringVar(&server, "server", "", "the API server's URL for nodes, if it is not the administrator's")
	return cmd
}
