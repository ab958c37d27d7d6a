package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/cobra"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/host/process"
	"github.com/torpor/torpor/internal/hypervisor"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/metrics"
)

func saveGuestsCommand() *cobra.Command {
	s := &settings{stateDir: defaultStateDir}
	cmd := &cobra.Command{
		Use:   "save-guests",
		Short: "Save every running guest on this node, before the host shuts down",
		Long: "Save every running guest on this node, before the host shuts down.\n\n" +
			"The daemon must be stopped. The guests continue when it next starts. This needs neither the\n" +
			"API server nor the registry, and torpor-shutdown.service runs it at every shutdown and reboot.",
		Args: cobra.NoArgs,
	}
	apply := declare(cmd.Flags(), s.placeTable())
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		// A mistake in the settings is reported, but must not cost the guests their memory.
		mistakes := apply(cmd, args)
		return errors.Join(mistakes, saveGuests(cmd.Context(), s))
	}
	return cmd
}

func saveGuests(ctx context.Context, s *settings) error {
	log := slog.New(slog.NewTextHandler(os.Stderr, nil))
	lock, err := process.Lock(s.stateDir)
	switch {
	case errors.Is(err, os.ErrNotExist):
		log.Info("no node has run here, so there is no guest to save", "state-dir", s.stateDir)
		return nil
	case errors.Is(err, process.ErrRunning):
		return fmt.Errorf("a node uses %s, and would wake its guests again; stop it first", s.stateDir)
	case err != nil:
		return fmt.Errorf("--state-dir (TORPOR_STATE_DIR): %w", err)
	}
	defer lock.Close()

	machines, err := machine.Open(machine.Config{
		Dir: s.machines(), Driver: hypervisor.AdoptOnly, Network: network.Untouched{}, Reserve: sparse.Reserve,
		Metrics: metrics.New(prometheus.NewRegistry(), "", lifecycle.Reasons()), Log: log,
	})
	if err != nil {
		return err
	}
	saved, err := machines.SaveAll(ctx)
	log.Info("saved guests continue when the daemon next starts", "saved", saved)
	return err
}
