package tools

import (
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
)

// dockerDir has a version number, which must go up whenever the system's content changes.
const dockerDir = "debian-docker-1"

var dockerPackages = []string{"systemd-sysv", "docker.io", "nftables", "iproute2", "busybox-static"}

// Docker returns the system that InstallDocker made. It has only its Archive.
func (c Cache) Docker() (System, error) {
	if !isRealRoot() {
		return "", ErrNeedsRoot
	}
	if !exists(c.path(dockerDir)) {
		return "", errors.New("missing: a Debian system with Docker; `torpor-lab install-docker` makes it")
	}
	return System(c.path(dockerDir)), nil
}

// InstallDocker makes a Debian system with Docker and systemd, and without a kernel. It does nothing unless the caller is root.
func (c Cache) InstallDocker(ctx context.Context, out io.Writer) error {
	if _, err := c.Docker(); err == nil || errors.Is(err, ErrNeedsRoot) {
		return nil
	}
	return c.install(ctx, out, []tool{{"Debian with Docker", debianMirror + ", by debootstrap", false, func(ctx context.Context) error {
		return c.debootstrap(ctx, dockerDir, dockerPackages, func(s System) error {
			// Each container of this image is to make a machine id of its own.
			if err := os.Truncate(filepath.Join(s.Root(), "etc/machine-id"), 0); err != nil {
				return err
			}
			line := s.archiveCommand()
			_, err := output(exec.CommandContext(ctx, line[0], line[1:]...))
			return errors.Join(err, os.RemoveAll(s.Root()))
		})
	}}})
}
