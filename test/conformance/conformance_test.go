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
	ran, passed := runUpstream(t, "Conformance && NodeConformance", "")
	if *focus == "" && (ran != all || passed < least) {
		t.Errorf("%d of %d pass, and at least %d of %d must", passed, ran, least, all)
	}
}

// The tests that are marked Serial stop a kubelet, or call its container runtime.
func TestContainerLifecycles(t *testing.T) {
	runUpstream(t, "!Serial", "lifecycle_test.go")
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

// runUpstream runs the tests with the labels, in the file if one is named. Only those that the manual lists may fail.
func runUpstream(t *testing.T, labels, file string) (ran, passed int) {
	if *suite == "" {
		testenv.Require(t, errors.New("missing: Kubernetes' tests; `make conformance` builds and runs them"))
	}
	r := rig.New(t)
	// The upstream pods tolerate no taint.
	r.MustKubectl("taint", "nodes", "--all", "--overwrite", "virtual-kubelet.io/provider=cocoon:PreferNoSchedule")
	r.Kubectl("", "taint", "nodes", "--all", "virtual-kubelet.io/provider:NoSchedule-") // An earlier test may have removed it.

	report := filepath.Join(*suite, t.Name()+".json")
	testenv.Must(t, os.RemoveAll(report))
	args := []string{"--no-color", "--silence-skips", "--timeout=110m", fmt.Sprint("--procs=", *procs), "--json-report=" + report, "--label-filter=" + labels}
	if *focus != "" {
		args = append(args, "--focus="+*focus)
	}
	if file != "" {
		args = append(args, "--focus-file=/upstream/"+file)
	}
	cmd := exec.CommandContext(t.Context(), filepath.Join(*suite, "ginkgo"), append(args, filepath.Join(*suite, "suite.test"))...)
	cmd.Env = append(os.Environ(), "KUBE_TEST_REPO_LIST="+pushStandIns(r))
	log := testenv.Value(os.Create(filepath.Join(*suite, t.Name()+".log")))(t)
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	fmt.Println("The tests write to", log.Name())
	_ = cmd.Run() // The report says which tests have failed.

	var suites []struct{ SpecReports []result }
	testenv.Must(t, json.Unmarshal(testenv.Value(os.ReadFile(report))(t), &suites))
	excused := excusedTests(t)
	for _, one := range suites[0].SpecReports {
		if one.LeafNodeText == "" || one.State == "skipped" && one.Failure.Message == "" {
			continue
		}
		ran++
		switch listed := slices.ContainsFunc(excused, func(part string) bool { return strings.Contains(one.name(), part) }); {
		case one.State == "passed":
			passed++
			if listed {
				t.Errorf("the manual lists a test that passes: %s", one.name())
			}
		case listed:
			fmt.Println("fails, as the manual says:", one.name())
		default:
			t.Errorf("%s: %s: %.600s", one.State, one.name(), one.Failure.Message)
		}
	}
	fmt.Printf("%d of %d pass, with stand-in images\n", passed, ran)
	if ran == 0 {
		t.Error("no test ran")
	}
	r.MissedTarget = true // The nodes' logs would not explain a failure.
	return ran, passed
}

// excusedTests returns what the manual has in backticks in the first column of a table.
func excusedTests(t *testing.T) (parts []string) {
	for _, match := range regexp.MustCompile("(?m)^\\| `([^`]+)` \\|").FindAllSubmatch(testenv.Value(os.ReadFile(manual))(t), -1) {
		parts = append(parts, string(match[1]))
	}
	return parts
}
