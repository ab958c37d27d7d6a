package guides

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

var update = flag.Bool("update", false, "write the real output into a guide wherever it shows something else")

// updatePatience is how long -update repeats a command before it concludes that the guide is out of date.
const updatePatience = 5 * time.Second

func TestMain(m *testing.M) {
	os.Exit(testenv.Main(m.Run, "torpor", "torpor-guest", "torpor-lab", "kubectl-torpor"))
}

// The guides share one lab and run one after another, so each must leave the lab as it found it.
func TestGuides(t *testing.T) {
	startLab(t)
	found := false
	for _, path := range testenv.Value(filepath.Glob("../../docs/guides/*.md"))(t) {
		lines := strings.Split(string(testenv.Value(os.ReadFile(path))(t)), "\n")
		steps, err := parse(lines)
		if err != nil {
			t.Fatalf("%s: %v", path, err)
		}
		if len(steps) == 0 {
			continue
		}
		found = true
		if !t.Run(filepath.Base(path), func(t *testing.T) { follow(t, path, lines, steps) }) {
			t.Fatal("the remaining guides are not run, because this one did not clean up")
		}
	}
	if !found {
		t.Fatal("no guide has a console block")
	}
}

// startLab starts the lab of two nodes that the guides ask their reader to start.
func startLab(t *testing.T) {
	t.Helper()
	testenv.Tools(t)
	_, err := exec.LookPath("curl")
	testenv.Require(t, err)

	// t.TempDir may be in memory, and its long name may not leave room for the paths of sockets.
	parent := testenv.Value(os.MkdirTemp(cmp.Or(os.Getenv("TMPDIR"), "/var/tmp"), "torpor-guides-"))(t) //nolint:usetesting // See above.
	t.Cleanup(func() { _ = os.RemoveAll(parent) })
	t.Setenv(lab.DirVariable, filepath.Join(parent, "lab"))
	// The guides show the output of emulated guests, which every host can run.
	t.Setenv("TORPOR_ACCELERATOR", "tcg")

	control := func(args ...string) {
		cmd := exec.CommandContext(context.WithoutCancel(t.Context()), testenv.Program("torpor-lab"), args...)
		if printed, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%s: %v\n%s", cmd, err, printed)
		}
	}
	t.Cleanup(func() { control("down") })
	control("up", "--nodes", "2")
}

// follow runs the steps of one guide in one shell.
func follow(t *testing.T, path string, lines []string, steps []step) {
	session := openShell(t)
	values := bindings{}
	// Updates change the page's length, which moves the later steps by this many lines.
	shift := 0
	for _, s := range steps {
		printed, err := attempt(t, session, s, values)
		transcript := fmt.Sprintf("%s:%d:\n$ %s\n%s", path, s.outputAt, s.command, strings.Join(printed, "\n"))
		if err == nil {
			continue
		}
		if !*update || errors.Is(err, errFailed) {
			t.Fatalf("%s\n\n%v", transcript, err)
		}
		t.Logf("updating %s", transcript)
		at := s.outputAt + shift
		lines = slices.Replace(lines, at, at+len(s.output), printed...)
		shift += len(printed) - len(s.output)
		testenv.Must(t, os.WriteFile(path, []byte(strings.Join(lines, "\n")), 0o644))
	}
}

var errFailed = errors.New("the command failed")

// attempt runs a step and checks its output. It repeats a step that only reads until the output matches.
func attempt(t *testing.T, session *shell, s step, values bindings) ([]string, error) {
	t.Helper()
	patience := testenv.Patience
	if *update {
		patience = updatePatience
	}
	deadline := time.Now().Add(patience)
	retry := time.Tick(500 * time.Millisecond)
	for {
		printed, succeeded := session.run(t, s.command)
		err := errFailed
		if succeeded {
			err = values.match(s.output, printed)
		}
		if err == nil || !s.onlyReads() || time.Now().After(deadline) {
			return printed, err
		}
		<-retry
	}
}
