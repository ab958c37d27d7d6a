package testenv

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var quoted = regexp.MustCompile("`([^`]+)`")

// WantListed checks that a page of the manual lists exactly the given names. It reads the names in backticks from the
// first column of every table that follows the heading.
func WantListed(t testing.TB, path, heading string, names []string) {
	t.Helper()
	_, section, _ := strings.Cut(string(Value(os.ReadFile(path))(t)), heading+"\n")
	var listed []string
	for line := range strings.Lines(section) {
		if cells := strings.Split(line, "|"); len(cells) > 2 && cells[0] == "" {
			for _, match := range quoted.FindAllStringSubmatch(cells[1], -1) {
				listed = append(listed, match[1])
			}
		}
	}
	for _, name := range slices.Concat(names, listed) {
		if inCode, inManual := slices.Contains(names, name), slices.Contains(listed, name); inCode != inManual {
			t.Errorf("%s is in the code: %t, and in %s: %t", name, inCode, path, inManual)
		}
	}
}
