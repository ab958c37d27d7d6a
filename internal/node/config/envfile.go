package config

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"

	"github.com/torpor/torpor/internal/base/textfile"
)

const (
	DefaultEnvFile = "/etc/torpor/torpor.env"
	maxEnvFile     = 1 << 20
	byteOrderMark  = "\ufeff"
)

var (
	assignment = regexp.MustCompile(`^(?:export\s+)?([A-Za-z_]\w*)\s*=\s*(.*)$`)
	// A value is in double quotes, in single ones or in none, and a comment may follow it.
	assigned = regexp.MustCompile(`^(?:"([^"]*)"|'([^']*)'|([^"'“”‘’#].*?))?(?:(?:^|\s+)#.*)?$`)
)

// loadEnvFile sets each of its variables that is empty. No error has a value, which may be secret.
func loadEnvFile(path string) error {
	text, err := textfile.Read(path, maxEnvFile)
	if errors.Is(err, os.ErrNotExist) && path == DefaultEnvFile {
		return nil
	} else if err != nil {
		return err
	}
	values, lines := map[string]string{}, map[string]int{}
	for n, line := range strings.Split(text, "\n") {
		// Files that were joined have a mark each.
		if line = strings.TrimSpace(strings.TrimPrefix(line, byteOrderMark)); line == "" || line[0] == '#' || line[0] == ';' {
			continue
		}
		pair := assignment.FindStringSubmatch(strings.ReplaceAll(line, "\u00a0", " "))
		if pair == nil || strings.ContainsRune(line, 0) {
			return fmt.Errorf("line %d is not NAME=value in UTF-8", n+1)
		}
		value := assigned.FindStringSubmatch(pair[2])
		if value == nil {
			return fmt.Errorf("line %d: the value of %s must be wholly in a pair of straight quotes, or in none", n+1, pair[1])
		}
		if first, twice := lines[pair[1]]; twice && values[pair[1]] != strings.Join(value[1:], "") {
			return fmt.Errorf("lines %d and %d give %s different values", first, n+1, pair[1])
		}
		values[pair[1]], lines[pair[1]] = strings.Join(value[1:], ""), n+1
	}
	for name, value := range values {
		if Variable(name) == "" {
			err = errors.Join(err, os.Setenv(name, value))
		}
	}
	return err
}

// variable undoes what other readers of an environment file leave of it.
func Variable(name string) string {
	text, set := os.LookupEnv(name)
	if !set {
		text = os.Getenv(byteOrderMark + name)
	}
	text = strings.TrimSpace(text)
	if last := len(text) - 1; last > 0 && text[0] == text[last] && strings.ContainsAny(text[:1], `"'`) {
		text = strings.TrimSpace(text[1:last])
	}
	return text
}

// UnknownVariables lists those that look like settings, and are none.
func UnknownVariables() (names []string) {
	known := map[string]bool{}
	for _, one := range new(Settings).table() {
		known[one.variable] = true
	}
	for _, group := range retired {
		for _, name := range group.variables {
			known[name] = true
		}
	}
	for _, entry := range os.Environ() {
		name, _, _ := strings.Cut(entry, "=")
		if upper := strings.ToUpper(name); !known[name] && (known[upper] || ownVariable.MatchString(upper) && !labVariable.MatchString(name)) {
			names = append(names, name)
		}
	}
	return names
}

var ownVariable, labVariable = regexp.MustCompile(`^(TORPOR|VK)_`), regexp.MustCompile(`^TORPOR_(TEST|LAB|TOOLS)_`)
