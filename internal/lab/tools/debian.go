package tools

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

const (
	// debianDir has the version of what is in it.
	debianDir    = "debian-1"
	debianSuite  = "bookworm"
	debianMirror = "http://deb.debian.org/debian"
)

// debianPackages make a system that boots by itself, and has three DHCP clients.
// debootstrap resolves no virtual package, so the last is named for cloud-init's sake.
var debianPackages = []string{
	"systemd-sysv", "udev", "dbus", "linux-image-cloud-amd64", "systemd-boot-efi",
	"iproute2", "isc-dhcp-client", "busybox", "cloud-init", "python3-cffi-backend",
}

// ErrNeedsRoot is why only root has a Debian system.
var ErrNeedsRoot = errors.New("missing: a Debian system, which only root can make with debootstrap; `sudo make test` has it")

// System is a whole operating system, with nothing of Torpor's in it.
type System string

// Root is its files.
func (s System) Root() string { return filepath.Join(string(s), "root") }

// Archive is the same as a tar file.
func (s System) Archive() string { return filepath.Join(string(s), "root.tar") }

// Disk is the same as a qcow2 image that UEFI firmware boots.
func (s System) Disk() string { return filepath.Join(string(s), "disk.qcow2") }

// Debian returns the one that InstallDebian made.
func (c Cache) Debian() (System, error) {
	if !isRealRoot() {
		return "", ErrNeedsRoot
	} else if !exists(c.path(debianDir)) {
		return "", errors.New("missing: a Debian system; `torpor-lab install` makes it")
	}
	return System(c.path(debianDir)), nil
}

// isRealRoot is false in a user namespace, where files cannot have other owners.
func isRealRoot() bool {
	ids, _ := os.ReadFile("/proc/self/uid_map")
	return os.Geteuid() == 0 && strings.Join(strings.Fields(string(ids)), " ") == "0 0 4294967295"
}

// InstallDebian makes that system, if it is missing and the caller can.
func (c Cache) InstallDebian(ctx context.Context, out io.Writer) error {
	if _, err := c.Debian(); err == nil || errors.Is(err, ErrNeedsRoot) {
		return nil
	}
	return c.install(ctx, out, []tool{{"a Debian system", debianMirror + ", by debootstrap", false, c.debootstrap}})
}

func (c Cache) debootstrap(ctx context.Context) error {
	tools, err := (&apt{cache: c}).unpack(ctx, "debootstrap", "download", "debootstrap", "debian-archive-keyring")
	if err != nil {
		return err
	}
	partial := System(c.path(debianDir + ".partial"))
	if err := errors.Join(os.RemoveAll(string(partial)), os.Mkdir(string(partial), 0o700)); err != nil {
		return err
	}
	// What it mounts and starts ends with these namespaces.
	cmd := exec.CommandContext(ctx, "unshare", "--mount", "--pid", "--kill-child", "--mount-proc",
		filepath.Join(tools, "usr/sbin/debootstrap"), "--variant=minbase", "--include="+strings.Join(debianPackages, ","),
		"--keyring="+filepath.Join(tools, "usr/share/keyrings/debian-archive-keyring.gpg"), debianSuite, partial.Root(), debianMirror)
	cmd.Env = append(os.Environ(), "DEBOOTSTRAP_DIR="+filepath.Join(tools, "usr/share/debootstrap"))
	if _, err := output(cmd); err != nil {
		return fmt.Errorf("make a Debian system: %w", err)
	}
	if err := partial.configure(); err != nil {
		return err
	}
	if err := partial.pack(ctx); err != nil {
		return fmt.Errorf("pack the Debian system: %w", err)
	}
	return os.Rename(string(partial), c.path(debianDir))
}
