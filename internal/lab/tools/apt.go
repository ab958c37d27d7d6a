package tools

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// apt unpacks the distribution's packages without installing them. It keeps
// package lists of its own, and apt verifies what it fetches as usual.
type apt struct {
	cache   Cache
	updated bool
}

func (a *apt) run(ctx context.Context, program string, args ...string) (string, error) {
	cmd := exec.CommandContext(ctx, program, append([]string{
		"-o", "Dir::State::Lists=" + a.cache.path("apt", "lists"),
		"-o", "Dir::Cache=" + a.cache.path("apt"),
		"-o", "Dir::Cache::Archives=" + a.archives(),
		"-o", "Debug::NoLocking=true",
		"-o", "Acquire::Retries=3",
	}, args...)...)
	cmd.Dir = a.archives()
	cmd.Env = append(os.Environ(), "LC_ALL=C")
	return output(cmd)
}

func (a *apt) archives() string { return a.cache.path("apt", "archives") }

func (a *apt) update(ctx context.Context) error {
	if a.updated {
		return nil
	}
	if !onPath("apt-get", "dpkg-deb") {
		return errors.New("only Debian's and Ubuntu's packages can be unpacked; install it yourself, and put it on PATH")
	}
	for _, dir := range []string{a.cache.path("apt", "lists"), a.archives()} {
		if err := errors.Join(os.RemoveAll(dir), os.MkdirAll(filepath.Join(dir, "partial"), 0o755)); err != nil {
			return err
		}
	}
	_, err := a.run(ctx, "apt-get", "update")
	a.updated = err == nil
	return err
}

// unpack runs an apt-get command that downloads packages, and extracts them into the
// cache's directory of the given name. The directory's earlier content is removed.
func (a *apt) unpack(ctx context.Context, name string, download ...string) (string, error) {
	if err := a.update(ctx); err != nil {
		return "", err
	}
	if _, err := a.run(ctx, "apt-get", download...); err != nil {
		return "", err
	}
	entries, err := os.ReadDir(a.archives())
	if err != nil {
		return "", err
	}
	partial, root := a.cache.path("apt", "unpacked"), a.cache.path(name)
	if err := errors.Join(os.RemoveAll(partial), os.RemoveAll(root)); err != nil {
		return "", err
	}
	for _, entry := range entries {
		if deb := filepath.Join(a.archives(), entry.Name()); filepath.Ext(deb) == ".deb" {
			if _, err := output(exec.CommandContext(ctx, "dpkg-deb", "--extract", deb, partial)); err != nil {
				return "", err
			}
			if err := os.Remove(deb); err != nil {
				return "", err
			}
		}
	}
	return root, os.Rename(partial, root)
}

// launcher runs an unpacked program with the libraries unpacked beside it. It
// needs no environment, since a hypervisor is given none.
const launcher = `#!/bin/sh
root=${0%%/*}/../%s
export LD_LIBRARY_PATH="$root/usr/lib/x86_64-linux-gnu:$root/lib/x86_64-linux-gnu"
export QEMU_MODULE_DIR="$root/usr/lib/x86_64-linux-gnu/qemu"
exec "$root/%s" %s "$@"
`

// installPrograms unpacks pkg and the dependencies that this machine lacks.
func (a *apt) installPrograms(ctx context.Context, pkg string, programs ...string) error {
	root, err := a.unpack(ctx, pkg, "install", "--yes", "--reinstall", "--download-only", "--no-install-recommends", pkg)
	if err != nil {
		return err
	}
	for _, program := range programs {
		path, err := findProgram(root, program)
		if err != nil {
			return err
		}
		firmware := ""
		if strings.HasPrefix(program, "qemu-system") {
			firmware = `-L "$root/usr/share/qemu" -L "$root/usr/share/seabios"`
		}
		if err := os.WriteFile(a.cache.path("bin", program), fmt.Appendf(nil, launcher, pkg, path, firmware), 0o755); err != nil {
			return err
		}
	}
	return nil
}

func findProgram(root, program string) (string, error) {
	for _, dir := range []string{"usr/bin", "usr/sbin", "bin", "sbin"} {
		if exists(filepath.Join(root, dir, program)) {
			return filepath.Join(dir, program), nil
		}
	}
	return "", fmt.Errorf("%s holds no %s", root, program)
}

func (a *apt) installBusybox(ctx context.Context) error {
	root, err := a.unpack(ctx, "busybox-static", "download", "busybox-static")
	if err != nil {
		return err
	}
	path, err := findProgram(root, "busybox")
	if err != nil {
		return err
	}
	return a.cache.link(filepath.Base(a.cache.Busybox()), filepath.Join(root, path))
}

var kernelPart = regexp.MustCompile(`(?m)^\s*Depends: (linux-(?:image|modules|modules-extra|binary)-\d\S+)$`)

// installKernel unpacks the first of the named kernels that apt offers.
func (a *apt) installKernel(ctx context.Context, dir string, choices ...string) error {
	if err := a.update(ctx); err != nil {
		return err
	}
	for _, meta := range choices {
		packages := []string{meta}
		for n := 0; n < len(packages); n++ {
			// This fails for a package of another distribution, and the next choice is then tried.
			depends, _ := a.run(ctx, "apt-cache", "depends", packages[n])
			for _, match := range kernelPart.FindAllStringSubmatch(depends, -1) {
				if !slices.Contains(packages, match[1]) {
					packages = append(packages, match[1])
				}
			}
		}
		if len(packages) > 1 {
			_, err := a.unpack(ctx, dir, append([]string{"download"}, packages[1:]...)...)
			return err
		}
	}
	return fmt.Errorf("apt offers none of %s", strings.Join(choices, ", "))
}
