package conformance

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

var (
	suite = flag.String("suite", "", "the directory that `make upstream-suite` fills")
	focus = flag.String("focus", "", "a pattern that picks among the tests")
	procs = flag.Int("procs", 4, "how many tests run at once")
)

// manual lists each test that does not pass, with its reason.
const manual = "../../docs/reference/conformance.md"

func TestMain(m *testing.M) { os.Exit(rig.Main(m)) }

func TestNodeConformance(t *testing.T) {
	const all, least = 140, 135
	r := prepare(t)
	ran, passed := runUpstream(r, pushStandIns(r, nil, bashAsShell(r)...), excusedTests(t), "--label-filter=Conformance && NodeConformance")
	if *focus == "" && (ran != all || passed < least) {
		t.Errorf("%d of %d pass, and at least %d of %d must", passed, ran, least, all)
	}
}

// The tests of ephemeral containers begin by checking that nobody has edited their pod.
func TestNodeConformanceOfEphemeralContainersWithTolerationsLeftAlone(t *testing.T) {
	r := prepare(t)
	for _, node := range rig.Nodes {
		r.RestartNode(node, "--eviction-toleration-seconds=300")
	}
	runUpstream(r, pushStandIns(r, nil), nil, "--label-filter=Conformance && NodeConformance", "--focus-file=ephemeral_containers.go")
}

// The tests that are marked Serial stop a kubelet, or call its container runtime.
func TestContainerLifecycles(t *testing.T) {
	r := prepare(t)
	runUpstream(r, pushStandIns(r, nil), excusedTests(t), "--label-filter=!Serial", "--focus-file=/upstream/lifecycle_test.go")
}

func TestNetworkServicesAndDNS(t *testing.T) {
	r := prepare(t)
	runUpstream(r, pushStandIns(r, networkTools(r)), excusedTests(t), "--label-filter=Conformance", "--focus-file=/e2e/network/(dns|service).go")
}

// Each of these tests has nine guests or more, so they run one at a time.
func TestNetworkPolicies(t *testing.T) {
	r := prepare(t)
	images := pushStandIns(r, []rig.File{rig.Text("agnhost", suiteFile(r, "small-agnhost"))})
	// Without a label filter, the suite skips every test that needs a feature.
	runUpstream(r, images, excusedTests(t), "--label-filter=sig-network", "--focus-file=/netpol/network_policy.go", "--procs=1", "--timeout=6h")
}

// storageDriver describes the class torpor to Kubernetes' tests of a storage driver.
const storageDriver = `
StorageClass: {FromExistingClassName: torpor}
DriverInfo:
  Name: torpor.vm
  SupportedSizeRange: {Min: 64Mi}
  SupportedMountOption: {noatime: {}}
  Capabilities: {persistence: true, block: true, fsGroup: true, exec: true, readWriteOncePod: true,
    controllerExpansion: true, nodeExpansion: true, offlineExpansion: false}
`

// The suite skips what a driver does not claim to do. The manual lists that, and what the filter leaves out.
func TestStorage(t *testing.T) {
	r := prepare(t)
	driver := filepath.Join(t.TempDir(), "driver.yaml")
	testenv.Must(t, os.WriteFile(driver, []byte(storageDriver), 0o600))
	runUpstream(r, pushStandIns(r, nil), excusedTests(t), "--label-filter=!Disruptive && !Serial && Feature: isEmpty",
		"--focus-file=/storage/testsuites/", "--", "--storage.testdriver="+driver)
}

// prepare lets pods run on the lab's nodes that tolerate no taint, as the upstream ones do not.
func prepare(t *testing.T) *rig.Rig {
	if *suite == "" {
		testenv.Require(t, errors.New("missing: Kubernetes' tests; `make conformance` builds and runs them"))
	}
	r := rig.New(t)
	r.Kubectl("", "taint", "nodes", "--all", "virtual-kubelet.io/provider-") // An earlier test may have removed it.
	r.MissedTarget = true                                                    // The nodes' logs would not explain a failure.
	return r
}

// result is one test in Ginkgo's report.
type result struct {
	ContainerHierarchyTexts []string
	LeafNodeText, State     string
	Failure                 struct{ Message string }
}

func (r result) name() string {
	return strings.Join(append(r.ContainerHierarchyTexts, r.LeafNodeText), " ")
}

// runUpstream runs the tests that the filters select, with the images of a KUBE_TEST_REPO_LIST. A test may
// fail only if its name contains one of excused, and skip itself only if its name or its reason contains one.
// What follows "--" among the filters is for the suite itself.
func runUpstream(r *rig.Rig, images string, excused []string, filters ...string) (ran, passed int) {
	t := r.TB
	report := filepath.Join(*suite, t.Name()+".json")
	testenv.Must(t, os.RemoveAll(report))
	var suiteFlags []string
	if n := slices.Index(filters, "--"); n >= 0 {
		filters, suiteFlags = filters[:n], filters[n:]
	}
	args := append([]string{"--no-color", "--silence-skips", "--timeout=110m", fmt.Sprint("--procs=", *procs), "--json-report=" + report}, filters...)
	if *focus != "" {
		args = append(args, "--focus="+*focus)
	}
	cmd := exec.CommandContext(t.Context(), filepath.Join(*suite, "ginkgo"), slices.Concat(args, []string{filepath.Join(*suite, "suite.test")}, suiteFlags)...)
	cmd.Env = append(os.Environ(), "KUBE_TEST_REPO_LIST="+images)
	log := testenv.Value(os.Create(filepath.Join(*suite, t.Name()+".log")))(t)
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	fmt.Println("The tests write to", log.Name())
	_ = cmd.Run() // The report says which tests have failed.

	var suites []struct{ SpecReports []result }
	testenv.Must(t, json.Unmarshal(testenv.Value(os.ReadFile(report))(t), &suites))
	listed := func(text string) bool {
		return slices.ContainsFunc(excused, func(part string) bool { return strings.Contains(text, part) })
	}
	for _, one := range suites[0].SpecReports {
		if one.LeafNodeText == "" || one.State == "skipped" && one.Failure.Message == "" {
			continue
		}
		if one.State == "skipped" && listed(one.Failure.Message) {
			fmt.Println("skips itself, as the manual says:", one.name())
			continue
		}
		ran++
		switch {
		case one.State == "passed":
			passed++
		case listed(one.name()):
			fmt.Println("fails, as the manual says:", one.name())
		default:
			t.Errorf("%s: %s: %.600s", one.State, one.name(), one.Failure.Message)
		}
	}
	fmt.Printf("%d of %d pass, with stand-in images\n", passed, ran)
	if ran == 0 && *focus == "" {
		t.Error("no test ran")
	}
	return ran, passed
}

// excusedTests returns what the manual has in backticks in the first column of a table.
func excusedTests(t *testing.T) (parts []string) {
	for _, match := range regexp.MustCompile("(?m)^\\| `([^`]+)` \\|").FindAllSubmatch(testenv.Value(os.ReadFile(manual))(t), -1) {
		parts = append(parts, string(match[1]))
	}
	return parts
}
