// Package textfile reads small text files that may have been saved on any operating system.
package textfile

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Read returns a file of up to most bytes as UTF-8 with Unix line endings. It handles the byte-order
// mark that Windows editors add, and the UTF-16 that PowerShell writes.
func Read(path string, most int64) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	text, err := Decode(f, most)
	if _, named := errors.AsType[*os.PathError](err); err != nil && !named {
		err = &os.PathError{Op: "read", Path: path, Err: err}
	}
	return text, err
}

// Decode is like Read, for the content of such a file.
func Decode(content io.Reader, most int64) (string, error) {
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(content, unicode.BOMOverride(transform.Nop)), most+1))
	if err == nil && int64(len(text)) > most {
		err = fmt.Errorf("it is larger than %d KiB", most>>10)
	}
	return strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text)), err
}
