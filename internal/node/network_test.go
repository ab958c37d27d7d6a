package node

import (
	"io"
	"log/slog"
	"net/netip"
	"os"
	"os/exec"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/torpor/torpor/internal/node/config"
	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/test/testenv"
)

func TestNATThatCannotBeTurnedOffStopsTheStart(t *testing.T) {
	testenv.Tools(t)
	// The kernel lets only the owner of a table remove it, for as long as that program runs.
	owner := exec.CommandContext(t.Context(), "nft", "--interactive")
	commands := testenv.Value(owner.StdinPipe())(t)
	stopOwner := testenv.Start(t, owner)
	testenv.Value(io.WriteString(commands, "add table ip torpor-owned0 { flags owner; }\n"))(t)
	testenv.Eventually(t, func() error {
		return exec.CommandContext(t.Context(), "nft", "list", "table", "ip", "torpor-owned0").Run()
	})

	s := &daemon{Settings: config.New(), tasks: new(errgroup.Group), log: slog.New(slog.DiscardHandler)}
	s.Bridge, s.StateDir = "owned0", t.TempDir()
	_, err := s.openNetworks(t.Context(), netip.MustParsePrefix("10.213.9.0/24"))
	testenv.Refused(t, err, "--nat", "operation not permitted")

	// The table goes with its owner, and having nothing to remove is no error.
	stopOwner()
	own := testenv.Value(bridge.Join("owned0"))(t)
	testenv.Eventually(t, func() error {
		_, err := newRouting(s.Settings, own)
		return err
	})
}

func TestMain(m *testing.M) { os.Exit(testenv.Main(m.Run)) }
