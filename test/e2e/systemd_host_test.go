package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// bootSystemd is a script that runs this machine's systemd with the root directory $0, and with only the units in /etc/only.
// Its other arguments are directories to share.
const bootSystemd = `cd "$0"
mount -t proc proc proc; mount -t sysfs -o ro sysfs sys; mount -t cgroup2 cgroup2 sys/fs/cgroup; mount -t tmpfs tmpfs run
# It must change nothing of the host's kernel.
mount --bind proc/sys/net proc/sys/net; mount --rbind proc/sys proc/sys; mount -o remount,bind,ro proc/sys
mount -t tmpfs -o mode=755 tmpfs dev; mkdir dev/net dev/pts dev/shm; mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts; ln -s pts/ptmx dev/ptmx
for device in null zero full random urandom net/tun ${TORPOR_TEST_KVM:+kvm}; do cp -a /dev/$device dev/$device; done
for dir; do mkdir -p ".$dir"; mount --bind "$dir" ".$dir"; done
mkdir -p .host; pivot_root . .host; umount --lazy .host
exec env --ignore-environment container=other SYSTEMD_UNIT_PATH=/etc/only /lib/systemd/systemd --unit=basic.target`

// systemdHost is a copy of this machine, in node-2's network, that runs its own systemd.
type systemdHost struct {
	*rig.Rig
	// root is the host's root directory, and groups is the cgroup below which it runs.
	root, groups string
	shared       []string
	// first is the process ID of the host's systemd, while the host is up.
	first int
	// log has the output of systemd and its services.
	log      *os.File
	powerOff func()
}

// startSystemdHost boots a host that shares the given directories with this one.
func startSystemdHost(r *rig.Rig, shared ...string) *systemdHost {
	root, groups := r.TempDir(), r.TempDir()
	mountOverlay(r, "/", root)
	if err := syscall.Mount("cgroup2", groups, "cgroup2", 0, ""); err != nil {
		testenv.Without(r, testenv.Root, fmt.Sprintf("missing: a cgroup of version 2, which needs root: %v", err))
	}
	r.Cleanup(func() { testenv.Must(r, syscall.Unmount(groups, syscall.MNT_DETACH)) })
	if _, err := os.Stat("/lib/systemd/systemd"); err != nil {
		testenv.Require(r, fmt.Errorf("missing: the package systemd: %w", err))
	}
	_, own, _ := strings.Cut(string(testenv.Value(os.ReadFile("/proc/self/cgroup"))(r)), "0::")
	h := &systemdHost{Rig: r, root: root, shared: shared, powerOff: func() {}}
	h.groups = testenv.Value(os.MkdirTemp(filepath.Join(groups, strings.TrimSpace(own)), "torpor-test-"))(r)
	r.Cleanup(func() {
		testenv.Eventually(r, func() error {
			return exec.CommandContext(r.Ctx, "find", h.groups, "-depth", "-type", "d", "-delete").Run()
		})
	})
	if rig.OnCloudHypervisor() {
		// The emulated host has no systemd of its own that would hand the controllers down.
		for _, dir := range []string{filepath.Dir(h.groups), h.groups} {
			testenv.Must(r, os.WriteFile(dir+"/cgroup.subtree_control", []byte("+cpu +memory"), 0))
		}
		r.Run("install", os.Getenv(testenv.CloudHypervisorVariable), root+"/usr/bin/cloud-hypervisor")
	}

	kernel := testenv.Value(testenv.Tools(r).Kernel())(r)
	r.Run("sh", "-ec", `cd "$0"; rm -rf boot usr/lib/modules etc/torpor var/lib/torpor; mkdir -p boot etc/only; cp "$1" boot
		for dir in "${1%/boot/*}/lib/modules" "${1%/boot/*}/usr/lib/modules"; do [ ! -d "$dir" ] || ln -s "$dir" usr/lib/modules; done
		cd etc/only; for name in basic sysinit; do printf '[Unit]\nDefaultDependencies=no\n' >$name.target; done
		for name in shutdown.target umount.target final.target exit.target systemd-exit.service; do ln -s /lib/systemd/system/$name .; done
		for name in torpor torpor-shutdown torpor-vms torpor-kube-proxy; do
			ln -s /usr/lib/systemd/system/$name.service .; mkdir $name.service.d
			printf '[Service]\nStandardOutput=append:/torpor.log\nBindReadOnlyPaths=%s\n' "$2" >$name.service.d/test.conf
		done`,
		root, kernel, string(testenv.Tools(r)))
	h.log = testenv.Value(os.OpenFile(root+"/torpor.log", os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600))(r)
	// Clean-ups run in reverse order, so pods that the test creates later are removed while the host is still up.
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
	// Only systemd joins the cgroup. It must empty that to enable controllers, and cannot move a process of another PID namespace.
	parent := exec.CommandContext(h.Ctx, "nsenter", append([]string{"--net=" + h.NetNS("node-2"), "unshare", "--pid", "--mount", "--uts", "--ipc", "--kill-child",
		"sh", "-ec", `echo $$ >"$0/cgroup.procs"; exec unshare --cgroup "$@"`, group, "sh", "-ec", bootSystemd, h.root}, h.shared...)...)
	parent.Stdout, parent.Stderr = h.log, h.log
	testenv.Must(h, parent.Start())
	h.powerOff = func() { _, _ = parent.Process.Kill(), parent.Wait() }
	testenv.Eventually(h, func() error {
		children, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", parent.Process.Pid))
		if _, err := fmt.Sscan(string(children), &h.first); err != nil {
			return err
		}
		if name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", h.first)); string(name) != "systemd\n" {
			return fmt.Errorf("the first process is %s", name)
		}
		return h.command("systemctl is-active basic.target").Run()
	})
}

func (h *systemdHost) command(line string) *exec.Cmd {
	return exec.CommandContext(h.Ctx, "nsenter", "--target", strconv.Itoa(h.first), "--all", "env", "--ignore-environment", "PATH=/usr/sbin:/usr/bin", "sh", "-ec", line)
}

// sh runs a shell command on the host, and returns its trimmed output.
func (h *systemdHost) sh(line string) string {
	h.Helper()
	command := h.command(line).Args
	return strings.TrimSpace(h.Run(command[0], command[1:]...))
}

// shutDown takes systemd through all the steps of a reboot, but has it exit in place of calling the kernel.
func (h *systemdHost) shutDown() {
	_ = h.command("systemctl --no-block exit").Run() // The shutdown may end the command too.
	testenv.Eventually(h, func() error {
		return rig.Same("the host is down", syscall.Kill(h.first, 0) != nil, true)
	})
	// The network namespace outlives the host, so delete the taps that a real reboot would remove.
	for _, tap := range h.Node2Taps() {
		testenv.Must(h, h.Links("node-2").LinkDel(tap))
	}
}

// mountOverlay mounts a writable overlay of dir at the path at, until the test ends. Only the lab sees the changes.
func mountOverlay(r *rig.Rig, dir, at string) {
	changes := testenv.SmallDisk(r, 2<<30)
	r.Run("mkdir", changes+"/upper", changes+"/work")
	if err := syscall.Mount("overlay", at, "overlay", 0, fmt.Sprintf("lowerdir=%s,upperdir=%s/upper,workdir=%[2]s/work", dir, changes)); err != nil {
		testenv.Without(r, testenv.Root, fmt.Sprintf("missing: an overlay of %s, which may need root: %v", dir, err))
	}
	r.Cleanup(func() { testenv.Must(r, syscall.Unmount(at, syscall.MNT_DETACH)) })
}
