package config

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"

	"github.com/torpor/torpor/internal/base/textfile"
)

// DefaultEnvFile is the environment file that is read if it exists and no other is named.
const DefaultEnvFile = "/etc/torpor/torpor.env"

const (
	maxEnvFile    = 1 << 20
	byteOrderMark = "\ufeff"
)

var (
	assignmentPattern = regexp.MustCompile(`^(?:export\s+)?([A-Za-z_]\w*)\s*=\s*(.*)$`)
	// valuePattern matches a value in double quotes, in single quotes or in none, and an optional comment after
	// it.
	valuePattern = regexp.MustCompile(`^(?:"([^"]*)"|'([^']*)'|([^"'“”‘’#].*?))?(?:(?:^|\s+)#.*)?$`)
	ownVariable  = regexp.MustCompile(`^(TORPOR|VK)_`)
	labVariable  = regexp.MustCompile(`^TORPOR_(TEST|LAB|TOOLS)_`)
)

// loadEnvFile sets each variable in the file that is still empty in the environment. Its errors never show a
// value, which may be a secret.
func loadEnvFile(path string) error {
	text, err := textfile.Read(path, maxEnvFile)
	if errors.Is(err, os.ErrNotExist) && path == DefaultEnvFile {
		return nil
	}
	if err != nil {
		return err
	}
	values := map[string]string{}
	lineOf := map[string]int{}
	for n, line := range strings.Split(text, "\n") {
		// A file that was concatenated from several can have a byte order mark on any line.
		line = strings.TrimSpace(strings.TrimPrefix(line, byteOrderMark))
		if line == "" || line[0] == '#' || line[0] == ';' {
			continue
		}
		pair := assignmentPattern.FindStringSubmatch(strings.ReplaceAll(line, "\u00a0", " "))
		if pair == nil || strings.ContainsRune(line, 0) {
			return fmt.Errorf("line %d is not NAME=value in UTF-8", n+1)
		}
		name := pair[1]
		forms := valuePattern.FindStringSubmatch(pair[2])
		if forms == nil {
			return fmt.Errorf("line %d: the value of %s has unmatched or curly quotes; put the whole value in straight quotes, or use none", n+1, name)
		}
		value := strings.Join(forms[1:], "") // At most one of the three forms has matched.
		if earlier, ok := lineOf[name]; ok && values[name] != value {
			return fmt.Errorf("lines %d and %d give %s different values; remove one of them", earlier, n+1, name)
		}
		values[name] = value
		lineOf[name] = n + 1
	}
	for name, value := range values {
		if Variable(name) == "" {
			err = errors.Join(err, os.Setenv(name, value))
		}
	}
	return err
}

// Variable returns the value of an environment variable. It removes the quotes, spaces and byte order mark that
// other programs leave in when they load an environment file.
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

// UnknownVariables lists the environment variables that look like settings but are not, such as misspelt ones.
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
		upper := strings.ToUpper(name)
		looksLikeSetting := known[upper] || ownVariable.MatchString(upper) && !labVariable.MatchString(name)
		if looksLikeSetting && !known[name] {
			names = append(names, name)
		}
	}
	return names
}
