package guides

import (
	"fmt"
	"maps"
	"regexp"
	"strings"
	"testing"
)

// ellipsis stands for any text within a line. Alone on a line, it stands for any number of lines.
const ellipsis = "..."

// variable is a kind of text that differs from one run to the next.
type variable struct {
	pattern string
	// stable means that a value which a guide shows twice must be the same both times.
	stable bool
	// unique means that two values which differ in the guide must differ in the run.
	unique bool
}

// variables are tried in this order.
var variables = []variable{
	// The token that the lab's image serves.
	{pattern: `\b[0-9a-f]{32}\b`, stable: true, unique: true},
	// A guest's address. A freed address can be given out again, so it is not unique.
	{pattern: `\b10\.201\.\d+\.\d+\b`, stable: true},
	// A time.
	{pattern: `\b\d{4}-\d\d-\d\dT[\d:.]+Z`},
	// A MAC address.
	{pattern: `\b(?:[0-9a-f]{2}:){5}[0-9a-f]{2}\b`},
	// The suffix of a copy that a node has set aside.
	{pattern: `__lost-[a-z2-7]{8}\b`, stable: true},
	// A digest.
	{pattern: `\bsha256:[0-9a-f]{64}\b`},
	// The ID of a snapshot key.
	{pattern: `\b[0-9a-f]{16}\b`, stable: true},
	// A duration or an age.
	{pattern: `\b(?:[\d.]+(?:ms|s|m|h))+\b`},
	// A size.
	{pattern: `\b[\d.]+ (?:[KMG]iB|B|bytes)\b`},
}

// markup finds the variables and ellipses in a line. Group n+1 is variables[n].
var markup = func() *regexp.Regexp {
	var pattern strings.Builder
	for _, v := range variables {
		pattern.WriteString("(" + v.pattern + ")|")
	}
	return regexp.MustCompile(pattern.String() + regexp.QuoteMeta(ellipsis))
}()

// bindings maps each stable value that a guide has shown so far to the value in this run.
type bindings map[string]string

// placeholder is a variable as it occurs in a guide.
type placeholder struct {
	variable
	shown string
}

// match compares a command's output with the lines that the guide shows, and binds new values if they agree.
func (b bindings) match(shown, printed []string) error {
	pattern, placeholders := compile(shown)
	var text strings.Builder
	for _, line := range printed {
		text.WriteString(squeeze(line) + "\n")
	}
	groups := pattern.FindStringSubmatch(text.String())
	if groups == nil {
		return fmt.Errorf("the guide shows:\n%s", strings.Join(shown, "\n"))
	}
	extended := maps.Clone(b)
	for i, p := range placeholders {
		if err := extended.bind(p, groups[i+1]); err != nil {
			return err
		}
	}
	maps.Copy(b, extended)
	return nil
}

func (b bindings) bind(p placeholder, value string) error {
	if !p.stable {
		return nil
	}
	for shown, earlier := range b {
		if shown == p.shown && earlier != value {
			return fmt.Errorf("the guide shows %s again, but %s has changed to %s", shown, earlier, value)
		}
		if p.unique && shown != p.shown && earlier == value {
			return fmt.Errorf("the guide shows both %s and %s, but both are %s", shown, p.shown, value)
		}
	}
	b[p.shown] = value
	return nil
}

// compile turns shown output into a pattern with one group for each placeholder.
func compile(shown []string) (*regexp.Regexp, []placeholder) {
	var pattern strings.Builder
	var placeholders []placeholder
	for _, line := range shown {
		line = squeeze(line)
		if line == ellipsis {
			pattern.WriteString(`(?:.*\n)*`)
			continue
		}
		end := 0
		for _, at := range markup.FindAllStringSubmatchIndex(line, -1) {
			pattern.WriteString(regexp.QuoteMeta(line[end:at[0]]))
			end = at[1]
			text := line[at[0]:end]
			if text == ellipsis {
				pattern.WriteString(".*")
			}
			for n, v := range variables {
				if at[2*(n+1)] >= 0 {
					pattern.WriteString("(" + v.pattern + ")")
					placeholders = append(placeholders, placeholder{v, text})
				}
			}
		}
		pattern.WriteString(regexp.QuoteMeta(line[end:]) + `\n`)
	}
	return regexp.MustCompile(`\A` + pattern.String() + `\z`), placeholders
}

// squeeze removes the padding of columns, whose width depends on the values in them.
func squeeze(line string) string { return strings.Join(strings.Fields(line), " ") }

func TestMatchAllowsOnlyWhatVaries(t *testing.T) {
	a, b, c := strings.Repeat("a", 32), strings.Repeat("b", 32), strings.Repeat("c", 32)
	for name, test := range map[string]struct {
		shown, printed string
		matches        bool
	}{
		"ages, sizes and padding vary":    {"desk  5s 1.5 MiB", "desk 2m3s   900 KiB", true},
		"words do not vary":               {"desk ready", "desk failed", false},
		"counts do not vary":              {"desk 1/1", "desk 0/1", false},
		"an extra line is noticed":        {"one", "one\ntwo", false},
		"lines can be left out":           {"one\n...\nfour", "one\ntwo\nthree\nfour", true},
		"part of a line can be left out":  {"saved ...", "saved on the node", true},
		"a part does not cover two lines": {"saved ...", "saved on\nthe node", false},
		"a token is kept":                 {a + "\n" + a, b + "\n" + b, true},
		"a token is lost":                 {a + "\n" + a, b + "\n" + c, false},
		"a token should have changed":     {a + "\n" + b, c + "\n" + c, false},
		"an address is lost":              {"10.201.1.5\n10.201.1.5", "10.201.1.7\n10.201.1.8", false},
	} {
		err := bindings{}.match(strings.Split(test.shown, "\n"), strings.Split(test.printed, "\n"))
		if (err == nil) != test.matches {
			t.Errorf("%s: got the error %v, want a match: %t", name, err, test.matches)
		}
	}
}
