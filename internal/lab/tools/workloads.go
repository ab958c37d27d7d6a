package tools

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
)

// workloads are the Debian systems without a kernel that long tests run as pods. Each directory has a version number,
// which must go up whenever the system's content changes.
var workloads = map[string]struct {
	dir      string
	packages []string
}{
	"docker":   {"debian-docker-1", []string{"systemd-sysv", "docker.io", "nftables", "iproute2", "busybox-static"}},
	"python":   {"debian-python-1", []string{"python3"}},
	"postgres": {"debian-postgres-1", []string{"postgresql-15", "xfsprogs", "btrfs-progs"}},
}

// Workloads returns the names that InstallWorkload takes.
func Workloads() []string { return slices.Sorted(maps.Keys(workloads)) }

// Workload returns a system that InstallWorkload made. It has no Disk.
func (c Cache) Workload(name string) (System, error) {
	if !isRealRoot() {
		return "", ErrNeedsRoot
	}
	if !exists(c.path(workloads[name].dir, "root.tar")) {
		return "", fmt.Errorf("missing: a Debian system with %s; `torpor-lab install-workload %[1]s` makes it", name)
	}
	return System(c.path(workloads[name].dir)), nil
}

// InstallWorkload makes one of the Workloads. It does nothing unless the caller is root.
func (c Cache) InstallWorkload(ctx context.Context, name string, out io.Writer) error {
	if _, err := c.Workload(name); err == nil || errors.Is(err, ErrNeedsRoot) {
		return nil
	}
	return c.install(ctx, out, []tool{{"Debian with " + name, debianMirror + ", by debootstrap", false, func(ctx context.Context) error {
		return c.debootstrap(ctx, workloads[name].dir, workloads[name].packages, func(s System) error {
			// Each container of this image is to make a machine id of its own.
			if err := os.WriteFile(filepath.Join(s.Root(), "etc/machine-id"), nil, 0o444); err != nil {
				return err
			}
			line := s.archiveCommand()
			_, err := output(exec.CommandContext(ctx, line[0], line[1:]...))
			return err
		})
	}}})
}
