// Package bootfiles builds the kernel and initramfs that guests boot, and the disk with that kernel's modules.
//
// Each is stored under a digest and never changes, so a VM keeps the set that it booted with through
// any upgrade of the host.
package bootfiles

import (
	"bytes"
	"crypto/sha256"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cavaliergopher/cpio"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/guest"
)

// Sources are the host files that Build reads.
type Sources struct {
	// Kernel is a bzImage. Empty means the newest in /boot.
	Kernel string
	// Modules is that kernel's module directory. Empty means
	// ../lib/modules/<release> from the kernel's directory.
	Modules string
	// Init is the torpor-guest program.
	Init string
	// Drivers are additional modules, which are loaded after those that every guest needs.
	Drivers []Driver
	// WithModuleDisk asks for Files.Modules.
	WithModuleDisk bool
}

// Files are the paths of a kernel, its initramfs and the disk with its other modules.
type Files struct {
	Kernel, Initramfs, Modules string
	// Release is the kernel's release, as uname -r prints it.
	Release string
}

// Build stores a kernel and a matching initramfs in dir, and removes earlier ones.
func Build(from Sources, dir string) (files Files, err error) {
	if from.Kernel == "" {
		from.Kernel, err = NewestKernel("/")
		if err != nil {
			return files, err
		}
	}
	kernel, err := os.ReadFile(from.Kernel)
	if err != nil {
		return files, fmt.Errorf("read the guest kernel: %w", err)
	}
	release, err := kernelRelease(kernel)
	if err != nil {
		return files, fmt.Errorf("guest kernel %s: %w", from.Kernel, err)
	}
	if from.Modules == "" {
		from.Modules = moduleDir(from.Kernel, release)
	}
	var drivers []module
	tree, err := openModuleTree(from.Modules, release)
	if err == nil {
		err = tree.visit(slices.Concat(guestDrivers, from.Drivers), func(m module) error {
			drivers = append(drivers, m)
			return nil
		})
	}
	if err != nil {
		return files, fmt.Errorf("modules of guest kernel %s: %w", release, err)
	}
	program, err := ReadInit(from.Init)
	if err != nil {
		return files, fmt.Errorf("guest init: %w", err)
	}
	initramfs, err := pack(program, drivers)
	if err != nil {
		return files, err
	}

	if err := os.MkdirAll(dir, 0o700); err != nil {
		return files, err
	}
	files.Kernel, err = storeContent(dir, "kernel", kernel)
	if err != nil {
		return files, err
	}
	files.Release = release
	files.Initramfs, err = storeContent(dir, "initramfs", initramfs)
	if err == nil && from.WithModuleDisk {
		files.Modules, err = store(dir, "modules", tree.moduleDiskID(), tree.moduleDisk)
	}
	return files, err
}

// NewestKernel returns the most recently built kernel in root's boot directory.
func NewestKernel(root string) (string, error) {
	boot := filepath.Join(root, "boot")
	entries, _ := os.ReadDir(boot)
	var newest fs.FileInfo
	for _, entry := range entries {
		info, err := entry.Info()
		if err == nil && strings.HasPrefix(info.Name(), "vmlinuz-") && (newest == nil || info.ModTime().After(newest.ModTime())) {
			newest = info
		}
	}
	if newest == nil {
		return "", fmt.Errorf("no guest kernel: %s has no vmlinuz-*", boot)
	}
	return filepath.Join(boot, newest.Name()), nil
}

// kernelRelease reads the release from the header of the x86 boot protocol.
func kernelRelease(image []byte) (string, error) {
	const magicAt, versionAt, base = 0x202, 0x20e, 0x200
	if len(image) > versionAt+2 && string(image[magicAt:magicAt+4]) == "HdrS" {
		if at := base + int(binary.LittleEndian.Uint16(image[versionAt:])); at < len(image) {
			if end := bytes.IndexAny(image[at:], " \x00"); end > 0 {
				return string(image[at : at+end]), nil
			}
		}
	}
	return "", errors.New("not an x86 bzImage (a vmlinuz file)")
}

func moduleDir(kernel, release string) string {
	root := filepath.Dir(filepath.Dir(kernel))
	dir := filepath.Join(root, "usr/lib/modules", release)
	if _, err := os.Stat(dir); err == nil {
		return dir
	}
	return filepath.Join(root, "lib/modules", release)
}

// ReadInit returns what the kernel loads of the guest's init program, and checks that it is a statically linked x86-64 binary.
func ReadInit(path string) ([]byte, error) {
	program, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	parsed, err := elf.NewFile(bytes.NewReader(program))
	if err != nil || parsed.Machine != elf.EM_X86_64 {
		return nil, fmt.Errorf("%s is not an x86-64 program", path)
	}
	var end uint64
	for _, segment := range parsed.Progs {
		end = max(end, segment.Off+segment.Filesz)
		if segment.Type == elf.PT_INTERP {
			return nil, fmt.Errorf("%s is linked dynamically; build it with CGO_ENABLED=0", path)
		}
	}
	// What follows the segments is only for debuggers, and would take memory in every guest.
	return program[:min(end, uint64(len(program)))], nil
}

// pack builds the initramfs. It is not compressed, because that boots faster.
func pack(program []byte, modules []module) ([]byte, error) {
	var archive bytes.Buffer
	w := cpio.NewWriter(&archive)
	add := func(name string, mode cpio.FileMode, content []byte) error {
		if err := w.WriteHeader(&cpio.Header{Name: name, Mode: mode, Size: int64(len(content))}); err != nil {
			return err
		}
		_, err := w.Write(content)
		return err
	}
	err := errors.Join(add("init", cpio.TypeReg|0o755, program), add(guest.ModuleDir, cpio.TypeDir|0o755, nil))
	for n, m := range modules {
		err = errors.Join(err, add(fmt.Sprintf("%s/%03d-%s.ko", guest.ModuleDir, n, m.name), cpio.TypeReg|0o644, m.image))
	}
	if err := errors.Join(err, w.Close()); err != nil {
		return nil, fmt.Errorf("pack the initramfs: %w", err)
	}
	return archive.Bytes(), nil
}

func storeContent(dir, kind string, content []byte) (string, error) {
	return store(dir, kind, fmt.Sprintf("%x", sha256.Sum256(content)), func() ([]byte, error) { return content, nil })
}

// store builds the file with the given id unless dir has it, and removes older files of the same kind.
// VMs keep hard links to the files that they use.
func store(dir, kind, id string, build func() ([]byte, error)) (string, error) {
	name := kind + "-" + id
	entries, err := os.ReadDir(dir)
	if err != nil {
		return "", err
	}
	present := false
	for _, entry := range entries {
		if entry.Name() == name {
			present = true
		} else if strings.HasPrefix(entry.Name(), kind+"-") {
			err = errors.Join(err, os.Remove(filepath.Join(dir, entry.Name())))
		}
	}
	path := filepath.Join(dir, name)
	if err != nil || present {
		return path, err
	}
	content, err := build()
	if err != nil {
		return path, err
	}
	return path, durable.WriteFile(path, content)
}
