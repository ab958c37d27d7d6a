// Package e2e tests Torpor end to end, with real guests in a lab of two nodes.
package e2e

import (
	"os"
	"regexp"
	"testing"

	"github.com/torpor/torpor/test/rig"
)

// The tests run in three labs at once, so that the waits of one overlap with the work of the others.
var (
	// waitingLab has the tests that spend most of their time waiting for a timer of the node, the cluster or Prometheus.
	waitingLab = regexp.MustCompile(`^Test(Incident|ALateLease|ADeletedNode|OperatingPrometheus|GuestsFollowTheUplinks|ANodeWhoseSubnet)`)
	// secondLab has enough of the other tests that cannot run in parallel to take about as long as the main lab.
	secondLab = regexp.MustCompile(`^Test(Chaos|Operating|Sleep|Upgrade|FlowsOf|GuestsJoin|ASessionThatIsCut|LogsAre|AGuestKeepsIts|OnlyAPublished|APolicyHolds)`)
)

func TestMain(m *testing.M) { os.Exit(rig.Main(m, waitingLab, secondLab)) }
