package main

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/torpor/torpor/internal/node"
	"github.com/torpor/torpor/internal/node/config"
	"github.com/torpor/torpor/internal/node/kubeproxy"
)

func nodeCommand() *cobra.Command {
	settings := config.New()
	cmd := &cobra.Command{
		Use:   "node",
		Short: "Register this host as a node, and run its pods as VMs",
		Long: "Register this host as a node, and run its pods as VMs.\n\n" +
			"Every flag has an environment variable, shown in brackets. Guests keep running when this command ends.",
		Args: cobra.NoArgs,
	}
	apply := settings.DeclareAll(cmd.Flags())
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := apply(); err != nil {
			return err
		}
		return node.Run(cmd.Context(), settings)
	}
	return cmd
}

func saveGuestsCommand() *cobra.Command {
	settings := config.New()
	cmd := &cobra.Command{
		Use:   "save-guests",
		Short: "Save every running guest on this node, before the host shuts down",
		Long: "Save every running guest on this node, before the host shuts down.\n\n" +
			"The daemon must be stopped. The guests continue when it next starts. This needs neither the\n" +
			"API server nor the registry, and torpor-shutdown.service runs it at every shutdown and reboot.",
		Args: cobra.NoArgs,
	}
	apply := settings.DeclareStateDir(cmd.Flags())
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		// A mistake in the settings is reported, but must not cost the guests their memory.
		mistakes := apply()
		return errors.Join(mistakes, node.SaveGuests(cmd.Context(), settings))
	}
	return cmd
}

func kubeProxyCommand() *cobra.Command {
	settings := config.New()
	cmd := &cobra.Command{
		Use:   "kube-proxy [-- FLAG...]",
		Short: "Run kube-proxy for this node, on a host that has no kubelet",
		Long: "Run kube-proxy for this node, on a host that has no kubelet.\n\n" +
			"This starts the kube-proxy on PATH with the node's name, credentials and bridge, and any further flags.\n" +
			"torpor-kube-proxy.service runs it.",
	}
	apply := settings.DeclareProxy(cmd.Flags())
	cmd.RunE = func(_ *cobra.Command, flags []string) error {
		if err := apply(); err != nil {
			return err
		}
		return kubeproxy.Exec(settings, flags)
	}
	return cmd
}
