// Package bench measures the targets of docs/reference/performance.md in a lab, and fails if one is missed.
// Most targets are ratios to a baseline that is measured in the same run. `make bench` runs them.
package bench

import (
	"os"
	"testing"

	"github.com/torpor/torpor/internal/host/sandbox"
	"github.com/torpor/torpor/test/rig"
)

func TestMain(m *testing.M) {
	// The scale benchmarks start this program again as a simulated node.
	if dir := os.Getenv(simulatedVariable); dir != "" {
		os.Exit(sandbox.ExitCode(runSimulatedNode(dir)))
	}
	os.Exit(rig.Main(m))
}
