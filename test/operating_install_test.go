package test

import (
	"archive/tar"
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-containerregistry/pkg/crane"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

const module = "github.com/torpor/torpor"

// newHost gives node-2's network to a node of the given name, whose settings it returns.
func (r *rig) newHost(name string) (env []string) {
	r.run("torpor-lab", "node", "stop", "node-2")
	r.Cleanup(func() {
		r.output("delete", "node", name, "--ignore-not-found")
		r.run("torpor-lab", "node", "start", "node-2")
	})
	credentials := filepath.Join(r.scratch(), "kubeconfig")
	testenv.Must(r, os.WriteFile(credentials, []byte(r.run("torpor", "kubeconfig")), 0o600))
	return []string{
		"VK_NODE_NAME=" + name, "KUBECONFIG=" + credentials, "OCI_REGISTRY=" + os.Getenv("OCI_REGISTRY"), "TORPOR_SUBNET=10.201.2.0/24",
		"TORPOR_QEMU=" + testenv.Value(exec.LookPath("qemu-system-x86_64"))(r), "TORPOR_ACCELERATOR=tcg", "TORPOR_CGROUP=off",
	}
}

// cycleOn boots, hibernates and wakes a pod there.
func (r *rig) cycleOn(node string) (g *guest, token string) {
	r.wait("wait", "--for=create", "node/"+node)
	g = r.create("first", node)
	token = g.page()
	g.hibernate()
	g.wake()
	g.wantPage(token)
	return g, token
}

// overlay lets the lab change a directory, until the test ends, and no one else see that.
func (r *rig) overlay(dir, at string) {
	changes := testenv.SmallDisk(r, 2<<30)
	r.run("mkdir", changes+"/upper", changes+"/work")
	if err := syscall.Mount("overlay", at, "overlay", 0, fmt.Sprintf("lowerdir=%s,upperdir=%s/upper,workdir=%[2]s/work", dir, changes)); err != nil {
		testenv.Without(r, testenv.Root, fmt.Sprintf("missing: an overlay of %s, which may need root: %v", dir, err))
	}
	r.Cleanup(func() { testenv.Must(r, syscall.Unmount(at, syscall.MNT_DETACH)) })
}

func TestOperatingANodeFromGoInstall(t *testing.T) {
	r := newRig(t)
	// The module's URL leads to a repository of this tree, and all else comes from the module cache.
	cache, origin, programs := strings.TrimSpace(r.run("go", "env", "GOMODCACHE")), t.TempDir(), t.TempDir()
	r.overlay(cache, cache)
	// Go's caches take one version to have one content.
	version := r.run("sh", "-ec", `cd ..; tar --create go.mod go.sum cmd deploy internal metrics netwatch provider snapshot vm | tar --extract --directory "$0"
		cd "$0"; git init --quiet; git add .; git -c user.name=test -c user.email=test@example.com commit --quiet --message=all
		version=v0.0.1-tree$(git rev-parse HEAD^{tree}); git tag $version; printf $version`, origin)
	goEnv := []string{
		"GOPROXY=file://" + cache + "/cache/download", "GOPRIVATE=" + module, "GOSUMDB=off", "GOFLAGS=", "CGO_ENABLED=0",
		"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url." + origin + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + module, "GIT_ALLOW_PROTOCOL=file",
	}
	r.run("env", append(append([]string{"--chdir=/"}, goEnv...), "GOBIN="+programs, "go", "install", module+"/cmd/torpor@"+version)...)

	env := append(r.newHost("from-source"), "TORPOR_STATE_DIR="+r.scratch(), "TORPOR_GUEST_KERNEL="+testenv.Value(testenv.Tools(t).Kernel())(t))
	r.daemon(append(env, goEnv...), "nsenter", "--net="+r.space("node-2"), "env", "--chdir=/", programs+"/torpor", "node")
	r.cycleOn("from-source")
}

// bootSystemd runs the host's in the directory $0 and the cgroup $1, with only the units that are in /etc/only.
const bootSystemd = `cd "$0"
mount -t proc proc proc; mount -t sysfs -o ro sysfs sys; mount -t cgroup2 cgroup2 sys/fs/cgroup; mount -t tmpfs tmpfs run
# It must change nothing of the host's kernel.
mount --bind proc/sys/net proc/sys/net; mount --rbind proc/sys proc/sys; mount -o remount,bind,ro proc/sys
mount -t tmpfs -o mode=755 tmpfs dev; mkdir dev/net dev/pts dev/shm; mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts; ln -s pts/ptmx dev/ptmx
for device in null zero full random urandom net/tun; do cp -a /dev/$device dev/$device; done
for dir; do mkdir -p ".$dir"; mount --bind "$dir" ".$dir"; done
mkdir -p .host; pivot_root . .host; umount --lazy .host
exec env --ignore-environment container=other SYSTEMD_UNIT_PATH=/etc/only /lib/systemd/systemd --unit=basic.target`

// systemdHost is a copy of this machine, in node-2's network, that runs its own systemd.
type systemdHost struct {
	*rig
	// root holds its files, and groups is the cgroup below which it runs.
	root, groups string
	shared       []string
	// first is its first process while it is up.
	first int
	// log has what systemd and the services say.
	log      *os.File
	powerOff func()
}

// systemd boots a host that shares the given directories with this one.
func (r *rig) systemd(shared ...string) *systemdHost {
	root, groups := r.TempDir(), r.TempDir()
	r.overlay("/", root)
	if err := syscall.Mount("cgroup2", groups, "cgroup2", 0, ""); err != nil {
		testenv.Without(r, testenv.Root, fmt.Sprintf("missing: a cgroup of version 2, which needs root: %v", err))
	}
	r.Cleanup(func() { testenv.Must(r, syscall.Unmount(groups, syscall.MNT_DETACH)) })
	if _, err := os.Stat("/lib/systemd/systemd"); err != nil {
		testenv.Require(r, fmt.Errorf("missing: the package systemd: %w", err))
	}
	_, own, _ := strings.Cut(string(testenv.Value(os.ReadFile("/proc/self/cgroup"))(r)), "0::")
	h := &systemdHost{rig: r, root: root, shared: shared, powerOff: func() {}}
	h.groups = testenv.Value(os.MkdirTemp(filepath.Join(groups, strings.TrimSpace(own)), "torpor-test-"))(r)
	r.Cleanup(func() {
		testenv.Eventually(r, func() error {
			return exec.CommandContext(r.ctx, "find", h.groups, "-depth", "-type", "d", "-delete").Run()
		})
	})

	kernel := testenv.Value(testenv.Tools(r).Kernel())(r)
	r.run("sh", "-ec", `cd "$0"; rm -rf boot usr/lib/modules etc/torpor var/lib/torpor; mkdir -p boot etc/only/torpor.service.d etc/only/torpor-shutdown.service.d; cp "$1" boot
		for dir in "${1%/boot/*}/lib/modules" "${1%/boot/*}/usr/lib/modules"; do [ ! -d "$dir" ] || ln -s "$dir" usr/lib/modules; done
		cd etc/only; for name in basic sysinit; do printf '[Unit]\nDefaultDependencies=no\n' >$name.target; done
		for name in shutdown.target umount.target final.target exit.target systemd-exit.service; do ln -s /lib/systemd/system/$name .; done
		for name in torpor torpor-shutdown; do
			ln -s /usr/lib/systemd/system/$name.service .
			printf '[Service]\nStandardOutput=append:/torpor.log\nBindReadOnlyPaths=%s\n' "$2" >$name.service.d/test.conf
		done`,
		root, kernel, string(testenv.Tools(r)))
	h.log = testenv.Value(os.OpenFile(root+"/torpor.log", os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600))(r)
	// The pods that a test makes later are removed before this, whichever boot is the last.
	r.Cleanup(func() {
		h.powerOff()
		_ = h.log.Close()
		if said, _ := os.ReadFile(root + "/torpor.log"); r.Failed() {
			r.Logf("the service's log ends with:\n%s", said[max(0, len(said)-4000):])
		}
	})
	h.boot()
	return h
}

func (h *systemdHost) boot() {
	h.powerOff()
	group := testenv.Value(os.MkdirTemp(h.groups, "boot-"))(h)
	parent := exec.CommandContext(h.ctx, "sh", append([]string{"-ec", `echo $$ >"$0/cgroup.procs"; exec "$@"`, group,
		"nsenter", "--net=" + h.space("node-2"), "unshare", "--pid", "--mount", "--cgroup", "--uts", "--ipc", "--kill-child", "sh", "-ec", bootSystemd, h.root}, h.shared...)...)
	parent.Stdout, parent.Stderr = h.log, h.log
	testenv.Must(h, parent.Start())
	h.powerOff = func() { _, _ = parent.Process.Kill(), parent.Wait() }
	testenv.Eventually(h, func() error {
		children, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", parent.Process.Pid))
		if _, err := fmt.Sscan(string(children), &h.first); err != nil {
			return err
		} else if name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", h.first)); string(name) != "systemd\n" {
			return fmt.Errorf("the first process is %s", name)
		}
		return h.command("systemctl is-active basic.target").Run()
	})
}

func (h *systemdHost) command(line string) *exec.Cmd {
	return exec.CommandContext(h.ctx, "nsenter", "--target", strconv.Itoa(h.first), "--all", "env", "--ignore-environment", "PATH=/usr/sbin:/usr/bin", "sh", "-ec", line)
}

// sh runs a command there.
func (h *systemdHost) sh(line string) string {
	h.Helper()
	command := h.command(line).Args
	return strings.TrimSpace(h.run(command[0], command[1:]...))
}

// shutDown takes systemd through all the steps of a reboot, but has it exit in place of calling the kernel.
func (h *systemdHost) shutDown() {
	_ = h.command("systemctl --no-block exit").Run() // The shutdown may end the command too.
	testenv.Eventually(h, func() error {
		return same("the host is down", syscall.Kill(h.first, 0) != nil, true)
	})
	// Its network namespace outlives it, and a real host's links would not.
	for _, tap := range h.taps() {
		testenv.Must(h, h.links("node-2").LinkDel(tap))
	}
}

func TestOperatingANodeFromThePackageUnderSystemd(t *testing.T) {
	r := newRig(t)
	out := r.scratch()
	r.run("../deploy/package/build", "1.0", "amd64", filepath.Dir(testenv.Program("torpor")), out)
	if listed := r.run("tar", "--list", "--file", out+"/torpor_1.0_linux_amd64.tar.gz"); !strings.Contains(listed, "\nusr/bin/torpor-guest\n") {
		t.Errorf("the tarball has:\n%s", listed)
	}
	env := r.newHost("from-package")
	machine := r.systemd(string(r.dir), string(testenv.Tools(t)))
	host := machine.sh
	install := "dpkg --install " + out + "/torpor_1.0_amd64.deb"
	host(install)
	// As saved on Windows.
	host(`cp ` + strings.TrimPrefix(env[1], "KUBECONFIG=") + ` /etc/torpor/kubeconfig; printf '%s\r\n' ` + strings.Join(append(env[2:], env[0]), " ") + ` >>/etc/torpor/torpor.env`)
	if said := host("torpor doctor --state-dir=/srv/vms --qemu=off || true"); !strings.Contains(said, "torpor.service may not write to /srv/vms") {
		t.Errorf("the doctor says:\n%s", said)
	}
	// The registry needs no login, but its helper is asked, and keeps a cache.
	registry, _, _ := strings.Cut(os.Getenv("OCI_REGISTRY"), "/")
	host(`mkdir -p /root/.docker; echo '{"credHelpers": {"` + registry + `": "caching"}}' >/root/.docker/config.json
		printf '#!/bin/sh\nmkdir -p ~/.caching && touch ~/.caching/token\necho credentials not found in native keychain; exit 1\n' >/usr/bin/docker-credential-caching
		chmod +x /usr/bin/docker-credential-caching`)
	host("torpor doctor && rm -rf /root/.caching && systemctl start torpor")
	g, token := r.cycleOn("from-package")

	host("test -e /root/.caching/token")

	const daemon = "systemctl show --value --property=MainPID torpor"
	for _, restart := range []string{"systemctl restart torpor", install, "kill -KILL $(" + daemon + ")"} {
		before := host(daemon)
		host(restart)
		testenv.Eventually(t, func() error {
			return same("a new daemon has the guest", host(daemon) != before && strings.Contains(host("torpor vm ls || true"), " ready "), true)
		})
		g.wantPage(token)
	}
	g.hibernate()
	g.wake()
	g.wantPage(token)

	// Stopping the daemon leaves the guest running, and so does an upgrade meanwhile.
	host("systemctl stop torpor && " + install)
	g.wantPage(token)
	// A shutdown saves it then too, and needs neither the cluster nor the registry.
	restoreAPI, restoreRegistry := r.fault("apiserver", "node-2"), r.fault("registry", "node-2")
	machine.shutDown()
	restoreAPI()
	restoreRegistry()
	machine.boot()
	host("systemctl start torpor")
	g.wantPage(token)
	g.annotate(lab.SleepAnnotation, "1s")
	g.awaitSleep()
	g.wantFirstTry(token)
	g.wantSh("echo $((6 * 7))", "42")
	testenv.Must(t, same("restarts", g.container().RestartCount, 0))

	// Whatever an image has is made under the unit's restrictions.
	odd := r.create("odd", "from-package", withImage(r.oddImage()))
	odd.await("ready", "")
	odd.wantSh("stat -c '%a %u %F' /odd/*", "644 7 character special file\n4755 7 regular empty file")

	// One guest runs and the other may be asleep when the host reboots under a daemon that runs.
	oddToken := odd.page()
	machine.shutDown()
	machine.boot()
	host("systemctl start torpor")
	odd.wantPage(oddToken)
	g.wantPage(token)
	testenv.Must(t, same("restarts", g.container().RestartCount+odd.container().RestartCount, 0))
}

// oddImage is the lab's, with files that only root can make.
func (r *rig) oddImage() string {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, header := range []*tar.Header{
		{Name: "odd/", Typeflag: tar.TypeDir, Uid: 7},
		{Name: "odd/device", Typeflag: tar.TypeChar, Mode: 0o644, Uid: 7, Devmajor: 1, Devminor: 3},
		{Name: "odd/program", Mode: 0o4755, Uid: 7, PAXRecords: map[string]string{"SCHILY.xattr.security.capability": "\x01\x00\x00\x02\x00\x20" + strings.Repeat("\x00", 14)}},
	} {
		testenv.Must(r, w.WriteHeader(header))
	}
	testenv.Must(r, w.Close())
	img := testenv.Value(mutate.AppendLayers(testenv.Value(crane.Pull(os.Getenv("LAB_IMAGE")))(r), static.NewLayer(archive.Bytes(), types.DockerUncompressedLayer)))(r)
	reference := os.Getenv("LAB_IMAGE") + "-odd"
	testenv.Must(r, crane.Push(img, reference))
	return reference
}
