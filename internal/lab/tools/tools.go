// Package tools finds, and on request installs, the programs that the lab and
// the tests run.
//
// Programs that the machine already has are used. The rest are unpacked into one cache directory,
// so installing needs no root and removing that directory undoes it.
package tools

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/guest/bootfiles"
)

// DirVariable overrides where the cache is.
const DirVariable = "TORPOR_TOOLS_DIR"

// Cache is the directory that holds installed tools.
type Cache string

// Open returns the cache's directory without touching it.
func Open() (Cache, error) {
	dir := os.Getenv(DirVariable)
	if dir == "" {
		base, err := os.UserCacheDir()
		if err != nil {
			return "", fmt.Errorf("find a directory for the tools; set %s to one: %w", DirVariable, err)
		}
		dir = filepath.Join(base, "torpor")
	}
	dir, err := filepath.Abs(dir)
	return Cache(dir), err
}

func (c Cache) path(parts ...string) string {
	return filepath.Join(string(c), filepath.Join(parts...))
}

// Activate puts the cache's programs on this process's PATH, along with the
// system directories that an ordinary user's PATH lacks.
func (c Cache) Activate() error {
	dirs := filepath.SplitList(os.Getenv("PATH"))
	if !slices.Contains(dirs, c.path("bin")) {
		dirs = slices.Concat([]string{c.path("bin")}, dirs, []string{"/usr/sbin", "/sbin"})
	}
	return errors.Join(os.Setenv("PATH", strings.Join(dirs, ":")), os.Setenv(DirVariable, string(c)))
}

// Kernel returns the path of the guests' kernel. Its modules are unpacked beside it.
func (c Cache) Kernel() (string, error) { return bootfiles.NewestKernel(c.path("kernel")) }

// Firmware returns the path of the UEFI firmware with which QEMU boots disk images.
func (c Cache) Firmware() string { return c.path("ovmf", "usr/share/ovmf/OVMF.fd") }

// Busybox returns the path of a statically linked busybox.
func (c Cache) Busybox() string { return c.path("bin", "busybox-static") }

// tool is one thing that may need installing.
type tool struct {
	name, source string
	present      bool
	install      func(context.Context) error
}

func (c Cache) missing() []tool {
	apt := &apt{cache: c}
	packaged := func(program, pkg string, present bool) tool {
		return tool{program, "the package " + pkg, present, func(ctx context.Context) error {
			return apt.installPrograms(ctx, pkg, program)
		}}
	}
	_, noKernel := c.Kernel()
	all := []tool{
		packaged("qemu-system-x86_64", "qemu-system-x86", onPath("qemu-system-x86_64")),
		packaged("mke2fs", "e2fsprogs", onPath("mke2fs")),
		packaged("nft", "nftables", onPath("nft")),
		packaged("qemu-img", "qemu-utils", onPath("qemu-img")),
		packaged("mtools", "mtools", onPath("mtools")),
		packaged("dnsmasq", "dnsmasq-base", onPath("dnsmasq")),
		{"UEFI firmware", "the package ovmf", exists(c.Firmware()), func(ctx context.Context) error {
			_, err := apt.unpack(ctx, "ovmf", "download", "ovmf")
			return err
		}},
		packaged("etcd", "etcd-server", onPath("etcd")),
		{"busybox", "the package busybox-static", exists(c.Busybox()), apt.installBusybox},
		{"a guest kernel", "the distribution's kernel package", noKernel == nil, func(ctx context.Context) error {
			return apt.installKernel(ctx, "kernel", "linux-image-cloud-amd64", "linux-image-virtual")
		}},
		{"Kubernetes " + kubernetesSeries, kubernetesSource(), onPath(kubernetesPrograms...), c.installKubernetes},
		{"CoreDNS", coreDNSSource(), onPath("coredns"), c.installCoreDNS},
		{"registry", registryModule + " (compiled here)", exists(c.registry()), c.installRegistry},
	}
	return slices.DeleteFunc(all, func(t tool) bool { return t.present })
}

// Check returns an error that names the missing tools, if any. Call Activate first.
func (c Cache) Check() error {
	var names []string
	for _, t := range c.missing() {
		names = append(names, t.name)
	}
	if len(names) > 0 {
		return fmt.Errorf("missing: %s; `torpor-lab install` gets them", strings.Join(names, ", "))
	}
	return nil
}

// Install prints which tools are missing and where they come from, and then installs them.
// Call Activate first.
func (c Cache) Install(ctx context.Context, out io.Writer) error {
	if err := c.install(ctx, out, c.missing()); err != nil {
		return err
	}
	return c.Check()
}

// prometheusPrograms are only for tests.
var prometheusPrograms = []string{"prometheus", "promtool"}

// CheckPrometheus returns an error if prometheus or promtool is missing.
func (c Cache) CheckPrometheus() error {
	if !onPath(prometheusPrograms...) {
		return errors.New("missing: prometheus and promtool; `torpor-lab install` gets them")
	}
	return nil
}

// InstallPrometheus installs prometheus and promtool if they are missing.
func (c Cache) InstallPrometheus(ctx context.Context, out io.Writer) error {
	if onPath(prometheusPrograms...) {
		return nil
	}
	return c.install(ctx, out, []tool{{"Prometheus", "the package prometheus", false, func(ctx context.Context) error {
		return (&apt{cache: c}).installPrograms(ctx, "prometheus", prometheusPrograms...)
	}}})
}

// HostKernel returns the path of a kernel for the emulated host, and installs it
// if it is missing. Unlike the guests' kernel, it has the KVM and 9p drivers.
func (c Cache) HostKernel(ctx context.Context, out io.Writer) (string, error) {
	const dir = "host-kernel"
	if kernel, err := bootfiles.NewestKernel(c.path(dir)); err == nil {
		return kernel, nil
	}
	err := c.install(ctx, out, []tool{{"a host kernel", "the distribution's kernel package", false, func(ctx context.Context) error {
		// Debian 12's standard kernel is too old for parts of Landlock.
		return (&apt{cache: c}).installKernel(ctx, dir, "linux-image-6.12-amd64", "linux-image-amd64", "linux-image-generic")
	}}})
	if err != nil {
		return "", err
	}
	return bootfiles.NewestKernel(c.path(dir))
}

func (c Cache) install(ctx context.Context, out io.Writer, missing []tool) error {
	if len(missing) == 0 {
		return nil
	}
	lock, err := c.lock()
	if err != nil {
		return err
	}
	defer lock.Close()
	fmt.Fprintf(out, "Installing into %s (the system is not changed):\n", c)
	for _, t := range missing {
		fmt.Fprintf(out, "  %-20s from %s\n", t.name, t.source)
	}
	defer os.RemoveAll(c.path("apt"))
	for _, t := range missing {
		fmt.Fprintf(out, "Getting %s...\n", t.name)
		if err := t.install(ctx); err != nil {
			return fmt.Errorf("install %s: %w", t.name, err)
		}
	}
	return nil
}

// lock creates the cache and keeps other installations out of it until the file is closed.
// Two at once would delete each other's downloads.
func (c Cache) lock() (*os.File, error) {
	if err := os.MkdirAll(c.path("bin"), 0o755); err != nil {
		return nil, err
	}
	dir, err := os.Open(string(c))
	if err != nil {
		return nil, err
	}
	err = unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		err = fmt.Errorf("another process is installing into %s; try again when it has finished", c)
	}
	if err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return dir, nil
}

func onPath(programs ...string) bool {
	return !slices.ContainsFunc(programs, func(program string) bool {
		_, err := exec.LookPath(program)
		return err != nil
	})
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// output runs cmd and returns its output. If cmd fails, the error has the end of that output.
func output(cmd *exec.Cmd) (string, error) {
	said, err := cmd.CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s", cmd, err, said[max(0, len(said)-2000):])
	}
	return string(said), nil
}

// link makes target available under name in the cache's bin directory.
func (c Cache) link(name, target string) error {
	if _, err := os.Stat(target); err != nil {
		return err
	}
	return errors.Join(os.RemoveAll(c.path("bin", name)), os.Symlink(target, c.path("bin", name)))
}
