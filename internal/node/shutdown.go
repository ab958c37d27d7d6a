package node

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/host/process"
	"github.com/torpor/torpor/internal/hypervisor"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/internal/node/config"
	"github.com/torpor/torpor/metrics"
)

// SaveGuests saves every running guest to the state directory, so that it survives a shutdown of the host.
// It fails while a node runs there, and needs neither the API server nor the registry.
func SaveGuests(ctx context.Context, s *config.Settings) error {
	log := slog.New(slog.NewTextHandler(os.Stderr, nil))
	lock, err := process.Lock(s.StateDir)
	switch {
	case errors.Is(err, os.ErrNotExist):
		log.Info("no node has run here, so there is no guest to save", "state-dir", s.StateDir)
		return nil
	case errors.Is(err, process.ErrRunning):
		return fmt.Errorf("a node uses %s, and would wake its guests again; stop it first", s.StateDir)
	case err != nil:
		return fmt.Errorf("--state-dir (TORPOR_STATE_DIR): %w", err)
	}
	defer lock.Close()

	machines, err := machine.Open(machine.Config{
		Dir: s.VMDir(), DeviceDir: s.DeviceDir(), Driver: hypervisor.AdoptOnly, Network: network.Untouched{}, Reserve: sparse.Reserve,
		Metrics: metrics.New(prometheus.NewRegistry(), "", lifecycle.Reasons()), Log: log,
	})
	if err != nil {
		return err
	}
	saved, err := machines.SaveAll(ctx)
	log.Info("saved guests continue when the daemon next starts", "saved", saved)
	return err
}
