package agent

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/guest"
)

// maxEnvFile is how much of a file of variables is read.
const maxEnvFile = 1 << 20

// assignment is one variable of such a file. Its value is in single quotes, and may then have several lines, or is the rest of the line.
var assignment = regexp.MustCompile(`(?m)^[ \t]*([^#=\s][^=\n]*)=(?:'([^']*)'|([^\r\n]*))`)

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
func (f *files) readEnvFile(variable guest.EnvFile) []byte {
	dir, inUse := f.emptyDirs[variable.Volume]
	path, err := securejoin.SecureJoin(dir, variable.Path)
	if !inUse || err != nil {
		return nil
	}
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil
	}
	defer file.Close()
	text, _ := io.ReadAll(io.LimitReader(file, maxEnvFile))
	return text
}

// lookUpVariable returns the first value that a file of variables gives the key.
func lookUpVariable(text []byte, key string) (value string, found bool) {
	for _, match := range assignment.FindAllSubmatch(bytes.TrimPrefix(text, []byte("\ufeff")), -1) {
		if string(match[1]) == key {
			return string(match[2]) + string(match[3]), true
		}
	}
	return "", false
}
