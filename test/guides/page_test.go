package guides

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/torpor/torpor/test/testenv"
)

const (
	// runFence opens a block of commands and their output, which the test runs.
	runFence = "```console"
	// manualFence opens a block of commands that the lab cannot run.
	manualFence = "```sh"
	// notRunMarker begins the comment above such a block, which gives the reason.
	notRunMarker = "<!-- not run: "
	closingFence = "```"
	prompt       = "$ "
)

// step is one command of a guide, with the output that the guide shows for it.
type step struct {
	command string
	output  []string
	// outputAt is the index of the page's first line after the command.
	outputAt int
}

// onlyReads reports whether the command may be repeated until the cluster has caught up with the guide.
func (s step) onlyReads() bool {
	readers := []string{"kubectl get ", "kubectl torpor ls", "kubectl torpor history ", "torpor vm ls", "torpor vm describe ", "torpor snapshot ls", "torpor snapshot inspect "}
	return slices.ContainsFunc(readers, func(reader string) bool { return strings.HasPrefix(s.command, reader) })
}

// parse returns the steps of a page's console blocks. A page that has any must
// say why each of its other blocks of commands is not run.
func parse(lines []string) ([]step, error) {
	var steps []step
	var unmarked []int
	for i := 0; i < len(lines); i++ {
		switch lines[i] {
		case manualFence:
			if i == 0 || !strings.HasPrefix(lines[i-1], notRunMarker) {
				unmarked = append(unmarked, i+1)
			}
		case runFence:
			length := slices.Index(lines[i:], closingFence)
			if length < 0 {
				return nil, fmt.Errorf("line %d: the block is not closed", i+1)
			}
			block, err := parseBlock(lines[:i+length], i+1)
			if err != nil {
				return nil, err
			}
			steps = append(steps, block...)
			i += length
		default:
			if strings.TrimSpace(lines[i]) == runFence {
				return nil, fmt.Errorf("line %d: an indented console block would not be run", i+1)
			}
		}
	}
	if len(steps) > 0 && len(unmarked) > 0 {
		return nil, fmt.Errorf("line %d: make this a console block, or put %sREASON --> above it", unmarked[0], notRunMarker)
	}
	return steps, nil
}

// parseBlock reads steps from lines[start] to the end of lines.
func parseBlock(lines []string, start int) ([]step, error) {
	var steps []step
	for i := start; i < len(lines); i++ {
		command, isCommand := strings.CutPrefix(lines[i], prompt)
		if !isCommand {
			if len(steps) == 0 {
				return nil, fmt.Errorf("line %d: a console block must begin with a command", i+1)
			}
			last := &steps[len(steps)-1]
			last.output = append(last.output, lines[i])
			continue
		}
		for continues(command) {
			i++
			if i == len(lines) {
				return nil, fmt.Errorf("line %d: the block ends in the middle of a command", i+1)
			}
			command += "\n" + lines[i]
		}
		steps = append(steps, step{command: command, outputAt: i + 1})
	}
	return steps, nil
}

// continues reports whether the next line belongs to the command, after a backslash or in a here-document.
func continues(command string) bool {
	inDocument := strings.Contains(command, "<<EOF") && !strings.HasSuffix(command, "\nEOF")
	return inDocument || strings.HasSuffix(command, `\`)
}

func TestParseFindsCommandsAndTheirOutput(t *testing.T) {
	page := []string{
		notRunMarker + "it needs a real host -->", manualFence, "reboot", closingFence,
		runFence, "$ cat <<EOF", "$ text", "EOF", "$ text1", closingFence,
		runFence, `$ echo \`, "  two", "two", closingFence,
	}
	want := []step{
		{command: "cat <<EOF\n$ text\nEOF", outputAt: 8},
		{command: "text1", outputAt: 9},
		{command: "echo \\\n  two", output: []string{"two"}, outputAt: 13},
	}
	got := testenv.Value(parse(page))(t)
	if fmt.Sprint(got) != fmt.Sprint(want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestParseRefusesCommandsThatWouldGoUnchecked(t *testing.T) {
	for complaint, page := range map[string][]string{
		"not run":       {runFence, "$ true", closingFence, manualFence, "reboot", closingFence},
		"indented":      {"   " + runFence, "   $ true", "   " + closingFence},
		"not closed":    {runFence, "$ true"},
		"begin with":    {runFence, "true", closingFence},
		"in the middle": {runFence, "$ cat <<EOF", closingFence},
	} {
		_, err := parse(page)
		testenv.Refused(t, err, complaint)
	}
}
