package agent

import (
	"fmt"
	"os"
	"regexp"
	"slices"

	securejoin "github.com/cyphar/filepath-securejoin"

	"github.com/torpor/torpor/internal/base/textfile"
	"github.com/torpor/torpor/internal/guest"
)

// maxEnvFile is how much of a file of variables is read.
const maxEnvFile = 1 << 20

// assignment is one variable of such a file. Its value is in single quotes, and may then have several lines, or is the rest of the line.
var assignment = regexp.MustCompile(`(?m)^[ \t]*([^#=\s][^=\n]*)=(?:'([^']*)'|(.*))`)

// withEnvFiles returns a workload's environment, with the variables that it takes from files. The caller must hold mu.
func (f *files) withEnvFiles(w guest.Workload) ([]string, error) {
	env := slices.Clone(w.Env)
	for _, variable := range w.EnvFiles {
		value, found := lookUpVariable(f.readEnvFile(variable), variable.Key)
		if found {
			env = append(env, variable.Name+"="+value)
		} else if !variable.Optional {
			return nil, fmt.Errorf("the variable %s: the volume %s has no file %s with the key %s", variable.Name, variable.Volume, variable.Path, variable.Key)
		}
	}
	return env, nil
}

// readEnvFile returns nothing for a file that cannot be read.
func (f *files) readEnvFile(variable guest.EnvFile) string {
	dir, inUse := f.emptyDirs[variable.Volume]
	path, err := securejoin.SecureJoin(dir, variable.Path)
	if info, missing := os.Stat(path); !inUse || err != nil || missing != nil || !info.Mode().IsRegular() {
		return ""
	}
	text, _ := textfile.Read(path, maxEnvFile)
	return text
}

// lookUpVariable returns the first value that a file of variables gives the key.
func lookUpVariable(text, key string) (value string, found bool) {
	for _, match := range assignment.FindAllStringSubmatch(text, -1) {
		if match[1] == key {
			return match[2] + match[3], true
		}
	}
	return "", false
}
