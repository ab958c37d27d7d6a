// Package modules loads kernel modules in a guest, from the read-only disk that came with its kernel.
//
// The disk is a zip archive. Each module is an entry with the module's name, and the entry's comment
// names the modules that it depends on. The entry Aliases has a pattern and a module on each line.
package modules

import (
	"archive/zip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// Aliases is the name of the archive's list of aliases.
const Aliases = "modules.alias"

// Normalize returns the spelling of a module's name or alias that the archive uses. The kernel treats both dashes alike.
func Normalize(name string) string { return strings.ReplaceAll(name, "-", "_") }

// Load loads the modules that have the given name or alias, from the archive on a disk.
func Load(disk, request string) error {
	f, err := os.Open(disk)
	if err != nil {
		return err
	}
	defer f.Close()
	size, err := f.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	archive, err := zip.NewReader(f, size)
	if err != nil {
		return fmt.Errorf("%s: %w", disk, err)
	}
	needed, err := Resolve(archive, request)
	if err != nil {
		return err
	}
	for _, module := range needed {
		// One of several modules with the same alias may not suit this guest's processor, while another does.
		err = errors.Join(err, insert(module))
	}
	return err
}

// Resolve returns the modules that have the given name or alias, each after those that it depends on.
func Resolve(archive *zip.Reader, request string) (needed []*zip.File, err error) {
	var add func(name string)
	seen := map[string]bool{}
	add = func(name string) {
		n := slices.IndexFunc(archive.File, func(f *zip.File) bool { return f.Name == name })
		if n < 0 || seen[name] {
			return
		}
		seen[name] = true
		for dependency := range strings.FieldsSeq(archive.File[n].Comment) {
			add(dependency)
		}
		needed = append(needed, archive.File[n])
	}
	request = Normalize(request)
	add(request)
	if len(needed) > 0 {
		return needed, nil
	}
	aliases, err := fs.ReadFile(archive, Aliases)
	if err != nil {
		return nil, err
	}
	for line := range strings.Lines(string(aliases)) {
		pattern, name, _ := strings.Cut(strings.TrimSpace(line), " ")
		if matches, _ := path.Match(pattern, request); matches {
			add(name)
		}
	}
	if len(needed) == 0 {
		return nil, fmt.Errorf("the guest's kernel has no module %s", request)
	}
	return needed, nil
}

func insert(module *zip.File) error {
	if state, _ := os.ReadFile("/sys/module/" + module.Name + "/initstate"); string(state) == "live\n" {
		return nil
	}
	content, err := module.Open()
	if err != nil {
		return err
	}
	defer content.Close()
	image := make([]byte, module.UncompressedSize64)
	if _, err := io.ReadFull(content, image); err != nil {
		return err
	}
	if err := unix.InitModule(image, ""); err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("load %s: %w", module.Name, err)
	}
	return nil
}
