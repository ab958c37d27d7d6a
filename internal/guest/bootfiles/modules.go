package bootfiles

import (
	"bytes"
	"compress/gzip"
	"debug/elf"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"
)

// Driver is a kernel module to load, unless it is built in.
type Driver struct {
	Name     string
	Optional bool
}

// guestDrivers are the modules that every guest loads. crc32c_generic is listed because ext4 requests
// it by name at mount time, so the module does not record that dependency.
var guestDrivers = []Driver{
	{"virtio_pci", false},
	{"virtio_rng", true},
	{"virtio_console", false},
	{"vmw_vsock_virtio_transport", true},
	{"virtio_blk", false},
	{"virtio_net", false},
	{"af_packet", true},
	{"crc32c_generic", true},
	{"ext4", false},
}

type module struct {
	name  string
	image []byte
}

// moduleSet orders modules after their dependencies. It reads those from the
// modules themselves, because an unpacked kernel package has no modules.dep.
type moduleSet struct {
	release string
	paths   map[string]string
	done    map[string]bool
	ordered []module
}

func loadModules(dir, release string, drivers []Driver) ([]module, error) {
	builtin, err := os.ReadFile(filepath.Join(dir, "modules.builtin"))
	if err != nil {
		return nil, err
	}
	set := moduleSet{release: release, paths: map[string]string{}, done: map[string]bool{}}
	for path := range strings.FieldsSeq(string(builtin)) {
		set.done[moduleName(path)] = true
	}
	err = fs.WalkDir(os.DirFS(dir), ".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() && strings.Contains(entry.Name(), ".ko") {
			set.paths[moduleName(path)] = filepath.Join(dir, path)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	for _, want := range drivers {
		if want.Optional && set.paths[want.Name] == "" {
			continue
		}
		if err := set.add(want.Name); err != nil {
			return nil, fmt.Errorf("%s: %w", dir, err)
		}
	}
	return set.ordered, nil
}

func moduleName(path string) string {
	name, _, _ := strings.Cut(filepath.Base(path), ".ko")
	return strings.ReplaceAll(name, "-", "_")
}

func (s *moduleSet) add(name string) error {
	if s.done[name] {
		return nil
	}
	s.done[name] = true
	path, ok := s.paths[name]
	if !ok {
		return fmt.Errorf("the kernel has no %s driver", name)
	}
	image, err := readModule(path)
	if err != nil {
		return fmt.Errorf("read %s: %w", path, err)
	}
	info, err := modinfo(image)
	if err != nil {
		return fmt.Errorf("read %s: %w", path, err)
	}
	if builtFor, _, _ := strings.Cut(info["vermagic"], " "); builtFor != s.release {
		return fmt.Errorf("%s was built for kernel %s", name, builtFor)
	}
	for dependency := range strings.SplitSeq(info["depends"], ",") {
		if dependency != "" {
			if err := s.add(moduleName(dependency)); err != nil {
				return err
			}
		}
	}
	s.ordered = append(s.ordered, module{name, image})
	return nil
}

// readModule reads a module and decompresses it, whichever format the distribution uses.
func readModule(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	var r io.Reader = f
	switch filepath.Ext(path) {
	case ".gz":
		r, err = gzip.NewReader(f)
	case ".xz":
		r, err = xz.NewReader(f)
	case ".zst":
		r, err = zstd.NewReader(f, zstd.WithDecoderConcurrency(1))
	}
	if err != nil {
		return nil, err
	}
	return io.ReadAll(r)
}

func modinfo(image []byte) (map[string]string, error) {
	parsed, err := elf.NewFile(bytes.NewReader(image))
	if err != nil {
		return nil, err
	}
	info := map[string]string{}
	if section := parsed.Section(".modinfo"); section != nil {
		data, err := section.Data()
		if err != nil {
			return nil, err
		}
		for entry := range strings.SplitSeq(string(data), "\x00") {
			key, value, _ := strings.Cut(entry, "=")
			info[key] = value
		}
	}
	return info, nil
}
