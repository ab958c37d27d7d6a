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
	// debianDir has a version number, which must go up whenever the system's content changes.
	debianDir    = "debian-1"
	debianSuite  = "bookworm"
	debianMirror = "http://deb.debian.org/debian"
)

// debianPackages make a system that boots its own kernel, and has three DHCP clients.
// debootstrap does not resolve virtual packages, so the last one is listed because cloud-init needs it.
var debianPackages = []string{
	"systemd-sysv", "udev", "dbus", "linux-image-cloud-amd64", "systemd-boot-efi",
	"iproute2", "isc-dhcp-client", "busybox", "cloud-init", "python3-cffi-backend",
}

// ErrNeedsRoot means that the caller is not root, and so cannot make the Debian system.
var ErrNeedsRoot = errors.New("missing: a Debian system, which only root can make with debootstrap; `sudo make test` has it")

// System is the directory of a Debian installation for full-OS guests. It contains nothing of Torpor's.
type System string

// Root returns the system's root directory.
func (s System) Root() string { return filepath.Join(string(s), "root") }

// Archive returns the path of a tar file of the root directory.
func (s System) Archive() string { return filepath.Join(string(s), "root.tar") }

// Disk returns the path of a qcow2 image of the system, which UEFI firmware can boot.
func (s System) Disk() string { return filepath.Join(string(s), "disk.qcow2") }

// Debian returns the system that InstallDebian made.
func (c Cache) Debian() (System, error) {
	if !isRealRoot() {
		return "", ErrNeedsRoot
	}
	if !exists(c.path(debianDir)) {
		return "", errors.New("missing: a Debian system; `torpor-lab install` makes it")
	}
	return System(c.path(debianDir)), nil
}

// isRealRoot is false in a user namespace, where files cannot have other owners.
func isRealRoot() bool {
	ids, _ := os.ReadFile("/proc/self/uid_map")
	return os.Geteuid() == 0 && strings.Join(strings.Fields(string(ids)), " ") == "0 0 4294967295"
}

// InstallDebian makes the Debian system if it is missing. It does nothing unless the caller is root.
func (c Cache) InstallDebian(ctx context.Context, out io.Writer) error {
	if _, err := c.Debian(); err == nil || errors.Is(err, ErrNeedsRoot) {
		return nil
	}
	return c.install(ctx, out, []tool{{"a Debian system", debianMirror + ", by debootstrap", false, c.makeDebian}})
}

func (c Cache) makeDebian(ctx context.Context) error {
	return c.debootstrap(ctx, debianDir, debianPackages, func(s System) error {
		if err := s.configure(); err != nil {
			return err
		}
		return s.pack(ctx)
	})
}

// debootstrap makes a system with the given packages in the cache's directory dir, once finish has completed it.
func (c Cache) debootstrap(ctx context.Context, dir string, packages []string, finish func(System) error) error {
	tools, err := (&apt{cache: c}).unpack(ctx, "debootstrap", "download", "debootstrap", "debian-archive-keyring")
	if err != nil {
		return err
	}
	partial := System(c.path(dir + ".partial"))
	if err := errors.Join(os.RemoveAll(string(partial)), os.Mkdir(string(partial), 0o700)); err != nil {
		return err
	}
	// The new namespaces ensure that debootstrap leaves no mount and no process behind.
	cmd := exec.CommandContext(ctx, "unshare", "--mount", "--pid", "--kill-child", "--mount-proc",
		filepath.Join(tools, "usr/sbin/debootstrap"), "--variant=minbase", "--include="+strings.Join(packages, ","),
		"--keyring="+filepath.Join(tools, "usr/share/keyrings/debian-archive-keyring.gpg"), debianSuite, partial.Root(), debianMirror)
	cmd.Env = append(os.Environ(), "DEBOOTSTRAP_DIR="+filepath.Join(tools, "usr/share/debootstrap"))
	if _, err := output(cmd); err != nil {
		return fmt.Errorf("make a Debian system: %w", err)
	}
	for _, unused := range []string{"var/cache/apt", "var/lib/apt/lists", "usr/share/doc", "usr/share/locale", "usr/share/man"} {
		err = errors.Join(err, os.RemoveAll(filepath.Join(partial.Root(), unused)))
	}
	if err := errors.Join(err, finish(partial)); err != nil {
		return fmt.Errorf("finish the Debian system: %w", err)
	}
	return os.Rename(string(partial), c.path(dir))
}
