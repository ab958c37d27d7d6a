package testenv

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
)

const (
	// noSkipVariable turns every skip into a failure, except for the parts that withoutVariable names.
	noSkipVariable = "TORPOR_TEST_NO_SKIP"
	// withoutVariable lists the parts that a run may lack, separated by spaces.
	withoutVariable = "TORPOR_TEST_WITHOUT"
	// emulatedVariable repeats nested.Variable. Importing that package would keep the guest agent's tests from importing this one.
	emulatedVariable = "TORPOR_EMULATED_HOST"
)

// Part is something that some tests need and that `torpor-lab install` cannot always provide.
// Each target of the Makefile names the parts that it goes without, and needs all the others.
type Part string

// The parts, by their names in TORPOR_TEST_WITHOUT.
const (
	// CloudHypervisorBinary is the real binary, on a host where KVM works.
	CloudHypervisorBinary Part = "cloud-hypervisor"
	// CloudHypervisorFirmware is the UEFI firmware with which Cloud Hypervisor boots disk images.
	CloudHypervisorFirmware Part = "firmware"
	// CSIDriver is the program hostpathplugin of kubernetes-csi/csi-driver-host-path.
	CSIDriver Part = "csi-driver"
	// EmulatedHost has a recent kernel, and cgroups and huge pages that a test may change.
	EmulatedHost Part = "emulated-host"
	// History is this repository's Git history, from which older releases are built.
	History Part = "history"
	// NewerKubernetes is an API server that knows the pod fields which the lab's own does not.
	NewerKubernetes Part = "newer-kubernetes"
	// Operator is the real cocoon-operator with its CRDs.
	Operator Part = "operator"
	// QEMUNodes are lab nodes that run their guests under QEMU.
	QEMUNodes Part = "qemu-nodes"
	// ReferenceFiles are other projects' specifications and output, which this repository does not hold.
	ReferenceFiles Part = "reference-files"
	// Root is the real root user, who can make a Debian system mount overlays and cgroups, and set up loop devices.
	Root Part = "root"
)

var parts = []Part{CloudHypervisorBinary, CloudHypervisorFirmware, CSIDriver, EmulatedHost, History, NewerKubernetes, Operator, QEMUNodes, ReferenceFiles, Root}

// Require ends the test if something is missing: with a failure under TORPOR_TEST_NO_SKIP, and otherwise with a skip.
func Require(t testing.TB, missing error) {
	t.Helper()
	if missing != nil {
		skipOrFail(t, false, missing)
	}
}

// Without ends a test that lacks a part, and says what is missing. It acts like Require,
// but skips under TORPOR_TEST_NO_SKIP too if TORPOR_TEST_WITHOUT names the part.
func Without(t testing.TB, part Part, missing string) {
	t.Helper()
	named := strings.Fields(os.Getenv(withoutVariable))
	for _, name := range named {
		if !slices.Contains(parts, Part(name)) {
			t.Fatalf("%s names %q, which is none of %q", withoutVariable, name, parts)
		}
	}
	// Only `torpor-lab with-kvm` finds out whether a run gets the emulated host, after make has named the parts.
	provided := part == EmulatedHost && os.Getenv(emulatedVariable) != ""
	skipOrFail(t, slices.Contains(named, string(part)) && !provided, fmt.Errorf("%s (the part %q)", missing, part))
}

// skipOrFail is the only place where a test is skipped. The linter forbids any other.
func skipOrFail(t testing.TB, intended bool, missing error) {
	t.Helper()
	if os.Getenv(noSkipVariable) != "" && !intended {
		t.Fatal(missing)
	}
	t.Skip(missing) //nolint:forbidigo // Every other skip comes here.
}
