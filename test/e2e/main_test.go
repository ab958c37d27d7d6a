// Package e2e tests Torpor end to end, with real guests in a lab of two nodes.
package e2e

import (
	"os"
	"regexp"
	"testing"

	"github.com/torpor/torpor/test/rig"
)

// secondLab matches the tests that run in a lab of their own, since they mostly wait.
var secondLab = regexp.MustCompile(`^Test(Incident|Chaos|Operating|Sleep|Upgrade)`)

func TestMain(m *testing.M) { os.Exit(rig.Main(m, secondLab)) }
