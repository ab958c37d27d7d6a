package bootfiles

import (
	"bytes"
	"compress/gzip"
	"debug/elf"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"

	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"

	"github.com/torpor/torpor/internal/guest/modules"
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
	{"virtio_balloon", true},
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
	// dependencies is a list of names, separated by spaces.
	dependencies string
	aliases      []string
}

// moduleTree is a kernel's directory of modules. Dependencies and aliases are read from the modules
// themselves, because an unpacked kernel package has no modules.dep.
type moduleTree struct {
	dir, release string
	// paths has the path of each module below dir.
	paths   map[string]string
	builtin map[string]bool
}

func openModuleTree(dir, release string) (moduleTree, error) {
	t := moduleTree{dir: dir, release: release, paths: map[string]string{}, builtin: map[string]bool{}}
	builtin, err := os.ReadFile(filepath.Join(dir, "modules.builtin"))
	if err != nil {
		return t, err
	}
	for path := range strings.FieldsSeq(string(builtin)) {
		t.builtin[moduleName(path)] = true
	}
	return t, fs.WalkDir(os.DirFS(dir), ".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() && strings.Contains(entry.Name(), ".ko") {
			t.paths[moduleName(path)] = path
		}
		return err
	})
}

func moduleName(path string) string {
	name, _, _ := strings.Cut(filepath.Base(path), ".ko")
	return modules.Normalize(name)
}

// visit calls use once with each driver that is not built in, after the modules that it depends on.
func (t moduleTree) visit(drivers []Driver, use func(module) error) error {
	done := maps.Clone(t.builtin)
	var add func(name string) error
	add = func(name string) error {
		if done[name] {
			return nil
		}
		done[name] = true
		m, err := t.read(name)
		if err != nil {
			return err
		}
		for dependency := range strings.FieldsSeq(m.dependencies) {
			if err := add(dependency); err != nil {
				return err
			}
		}
		return use(m)
	}
	for _, want := range drivers {
		if want.Optional && t.paths[want.Name] == "" {
			continue
		}
		if err := add(want.Name); err != nil {
			return fmt.Errorf("%s: %w", t.dir, err)
		}
	}
	return nil
}

func (t moduleTree) read(name string) (m module, err error) {
	path, ok := t.paths[name]
	if !ok {
		return m, fmt.Errorf("the kernel has no %s driver", name)
	}
	image, err := readModule(filepath.Join(t.dir, path))
	if err != nil {
		return m, fmt.Errorf("read %s: %w", path, err)
	}
	info, err := modinfo(image)
	if err != nil {
		return m, fmt.Errorf("read %s: %w", path, err)
	}
	if builtFor, _, _ := strings.Cut(strings.Join(info["vermagic"], ""), " "); builtFor != t.release {
		return m, fmt.Errorf("%s was built for kernel %s", name, builtFor)
	}
	dependencies := modules.Normalize(strings.ReplaceAll(strings.Join(info["depends"], ","), ",", " "))
	return module{name: name, image: image, dependencies: dependencies, aliases: info["alias"]}, nil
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

func modinfo(image []byte) (map[string][]string, error) {
	parsed, err := elf.NewFile(bytes.NewReader(image))
	if err != nil {
		return nil, err
	}
	info := map[string][]string{}
	if section := parsed.Section(".modinfo"); section != nil {
		data, err := section.Data()
		if err != nil {
			return nil, err
		}
		for entry := range strings.SplitSeq(string(data), "\x00") {
			key, value, _ := strings.Cut(entry, "=")
			info[key] = append(info[key], value)
		}
	}
	return info, nil
}
