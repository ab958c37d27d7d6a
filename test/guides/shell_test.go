package guides

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/torpor/torpor/test/testenv"
)

// endMarker follows each command's output, with its exit status.
const endMarker = "end-of-guide-command:"

// shell is one bash session inside the lab, so a variable that a command sets is there for the next.
type shell struct {
	input  io.Writer
	output *os.File
	lines  *bufio.Scanner
}

// openShell starts a session in a directory that has only the programs and the manifests of the source tree. The session ends with the test.
func openShell(t *testing.T) *shell {
	t.Helper()
	output, writer, err := os.Pipe()
	testenv.Must(t, err)
	defer writer.Close()
	t.Cleanup(func() { _ = output.Close() })

	cmd := exec.CommandContext(t.Context(), testenv.Program("torpor-lab"), "run", "--", "bash", "-o", "pipefail")
	cmd.Dir = t.TempDir()
	for _, name := range []string{"bin", "deploy"} {
		testenv.Must(t, os.Symlink(testenv.Value(filepath.Abs("../../"+name))(t), filepath.Join(cmd.Dir, name)))
	}
	cmd.Stdout = writer
	cmd.Stderr = writer
	input := testenv.Value(cmd.StdinPipe())(t)
	testenv.Start(t, cmd)
	return &shell{input: input, output: output, lines: bufio.NewScanner(output)}
}

// run returns the lines that a command prints on both streams, and whether it succeeded.
func (s *shell) run(t *testing.T, command string) (printed []string, succeeded bool) {
	t.Helper()
	testenv.Must(t, s.output.SetReadDeadline(time.Now().Add(testenv.Patience)))
	testenv.Value(fmt.Fprintf(s.input, "{ %s\n} </dev/null\necho %s$?\n", command, endMarker))(t)
	for s.lines.Scan() {
		line, status, ended := strings.Cut(s.lines.Text(), endMarker)
		if !ended || line != "" {
			printed = append(printed, strings.TrimRight(line, " "))
		}
		if ended {
			return printed, status == "0"
		}
	}
	t.Fatalf("$ %s\n%s\nThe command did not finish: %v", command, strings.Join(printed, "\n"), s.lines.Err())
	return nil, false
}
