package e2e

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

const clockCondition = "torpor.vm/ClockAndEntropySet"

// clockIsUnset reports whether the pod says that its guest's clock was not set after a wake.
func clockIsUnset(g *rig.Guest) bool {
	return slices.ContainsFunc(g.Pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == clockCondition && c.Status == corev1.ConditionFalse
	})
}

// pushDebian pushes the lab's Debian as an image, with a layer that replaces dhclient and cloud-init by systemd-networkd.
func pushDebian(r *rig.Rig, reference string) {
	const wants = "etc/systemd/system/multi-user.target.wants/"
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for path, content := range map[string]string{
		wants + ".wh.dhclient.service": "", "etc/cloud/cloud-init.disabled": "",
		// In an emulated host, the console appears minutes late.
		"etc/systemd/system.conf.d/patient.conf": "[Manager]\nDefaultDeviceTimeoutSec=1h\nDefaultTimeoutStartSec=1h\n", wants + ".wh.e2scrub_reap.service": "",
		"etc/systemd/network/eth0.network": "[Match]\nName=eth0\n[Network]\nDHCP=ipv4\n",
	} {
		testenv.Must(r, w.WriteHeader(&tar.Header{Name: path, Mode: 0o644, Size: int64(len(content))}))
		testenv.Value(io.WriteString(w, content))(r)
	}
	testenv.Must(r, w.WriteHeader(&tar.Header{Name: wants + "systemd-networkd.service", Typeflag: tar.TypeSymlink, Linkname: "/lib/systemd/system/systemd-networkd.service"}))
	testenv.Must(r, w.Close())
	img := testenv.Value(mutate.AppendLayers(empty.Image,
		testenv.Value(tarball.LayerFromFile(testenv.Debian(r).Archive(), tarball.WithCompressionLevel(gzip.NoCompression)))(r),
		testenv.Value(tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive.Bytes())), nil }))(r)))(r)
	// An image that is built from Debian's official one has this command.
	img = testenv.Value(mutate.Config(img, v1.Config{Cmd: []string{"bash"}}))(r)
	testenv.Must(r, remote.Write(testenv.Value(name.ParseReference(reference))(r), img))
}

func pinnedTo(manifest, node string) string {
	const class = "  runtimeClassName: torpor\n"
	return strings.Replace(manifest, class, fmt.Sprintf("%s  nodeSelector: {%s: %s}\n", class, corev1.LabelHostname, node), 1)
}

// awaitBoot waits for a full-OS guest to boot. Each stage has a time limit of its own, because the whole boot can take
// minutes.
func awaitBoot(g *rig.Guest) {
	g.Helper()
	for _, stage := range []string{"Linux version", "systemd[1]", "System Initialization", "automatic login"} {
		g.AwaitLog(stage)
	}
}

func TestASystemWithItsOwnKernelAndNoAgent(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	image := strings.Replace(os.Getenv("LAB_IMAGE"), "token", "debian", 1)
	pushDebian(r, image)
	manifest := r.Example("system.yaml")
	r.Apply(pinnedTo(manifest, "node-1"))
	g := r.Existing("system")
	g.Until("booting", func() bool { return g.Pod.Status.Phase == corev1.PodRunning })
	awaitBoot(g)
	token := g.Page()
	if clockIsUnset(g) {
		t.Error("a guest that has never been woken is said to have a wrong clock")
	}

	r.WantRefusal("runs no torpor-guest agent", "exec", "system", "--", "true")
	g.WantPageAt(g.PortForward(80), token)
	const describeNIC = `echo "card $(cat /sys/class/net/eth0/{address,ifindex,carrier_changes} | xargs) on $(hostname)."`
	before := g.AskConsole(describeNIC, `card (02:.*)\.`)
	if !strings.HasSuffix(before, "on system") {
		t.Errorf("the hostname is not the pod's: %s", before)
	}

	g.Hibernate()
	g.AwaitLog(before)
	g.Wake()
	g.WantPage(token)
	// The NIC is the same, and has not even lost its link.
	testenv.Must(t, rig.Same("the NIC", g.AskConsole(describeNIC, `card (02:.*)\.`), before))
	if !clockIsUnset(g) {
		t.Errorf("the status does not say that no one set the clock: %v", g.Pod.Status.Conditions)
	}

	g.WakeBy(func() { g.Annotate(lab.SleepAnnotation, "1s") })
	g.WakeBy(func() { g.WantFirstTry(token) })
	testenv.Must(t, rig.Same("the NIC", g.AskConsole(describeNIC, `card (02:.*)\.`), before))
	g.Annotate(lab.SleepAnnotation, "")

	// On another subnet, the node must prompt the guest to ask for a new address.
	g.Hibernate()
	g.Remove()
	r.Apply(pinnedTo(manifest, "node-2"))
	g = r.Existing("system")
	g.WantPage(token)
	if !strings.HasPrefix(g.Pod.Status.PodIP, "10.201.2.") || g.Events(corev1.EventTypeWarning, "AddressOverdue") > 0 && !rig.OnCloudHypervisor() {
		t.Errorf("the address %s is not of the new node, or came only with a renewal", g.Pod.Status.PodIP)
	}

	r.Create("commanded", "node-1", rig.Annotated("torpor.vm/boot", "kernel"), r.WithSpec("hostAliases: [{ip: 10.0.0.1, hostnames: [a]}]"),
		r.WithContainer(fmt.Sprintf("{image: %q, command: [sh]}", image))).Await("failed", "cannot apply command, hostAliases")

	// No agent can give a copy of the guest's memory a new identity, so a fork gets only the disk.
	const machine = `sync; echo "$(cat /etc/machine-id /sys/class/net/eth0/address | xargs) is $(hostname), with $(cat /left)."`
	console := r.StartKubectl("logs", "--follow", "--tail=1", "system")
	was := g.AskConsole("echo this >/left; "+machine, `(\w{32} \S+) is system, with this`)
	console.Expect("root@system")
	r.Apply(strings.Replace(pinnedTo(manifest, "node-2"), "name: system", fmt.Sprintf("name: copy\n  annotations: {%s: %s}", rig.ForkAnnotation, g.VMName()), 1))
	child := r.Existing("copy")
	child.AwaitEvent(corev1.EventTypeWarning, "DiskOnly")
	g.Remove()
	console.Expect("reboot: Power down")
	awaitBoot(child)
	has := child.AskConsole(machine, `(\w{32} \S+) is copy, with this`)
	if child.Page() == token || has[:32] == was[:32] || has[32:] == was[32:] {
		t.Errorf("the parent was %s, and its fork is %s", was, has)
	}
}

func TestADiskImageBootsByFirmwareWithItsSeed(t *testing.T) {
	t.Parallel()
	r, files := rig.New(t), http.NewServeMux()
	if rig.OnCloudHypervisor() && os.Getenv("TORPOR_CLOUD_HYPERVISOR_FIRMWARE") == "" {
		testenv.Without(t, testenv.CloudHypervisorFirmware, "missing: UEFI firmware for Cloud Hypervisor, which TORPOR_CLOUD_HYPERVISOR_FIRMWARE names")
	}
	for path, file := range map[string]string{
		"/debian.qcow2": testenv.Debian(t).Disk(), "/agent": testenv.Program("torpor-guest"), "/unit": "../../deploy/torpor-guest.service",
	} {
		files.HandleFunc(path, func(w http.ResponseWriter, request *http.Request) { http.ServeFile(w, request, file) })
	}
	listener := testenv.Value(new(net.ListenConfig).Listen(r.Ctx, "tcp", "10.200.0.1:8080"))(t)
	defer listener.Close()
	go func() { _ = http.Serve(listener, files) }()

	r.Apply(pinnedTo(r.Example("disk-image.yaml"), "node-2"))
	g := r.Existing("cloud")
	g.Until("booting", func() bool { return g.Pod.Status.Phase == corev1.PodRunning })
	awaitBoot(g)
	token := g.Page()
	g.AskConsole(
		`mount -r LABEL=CIDATA /mnt; . /mnt/environment; echo "$(hostname), $(cat /etc/motd), $GREETING, $(cat /sys/block/vda/size), $(ls -d /sys/firmware/efi)"`,
		`cloud, set up by cloud-init, it's on the seed, 8388608, /sys/firmware/efi`)
	g.Hibernate()
	g.Wake()
	g.WantPage(token)

	// The rest of the test has the agent installed in the guest.
	g.AskConsole("busybox wget -qO /usr/local/bin/torpor-guest 10.200.0.1:8080/agent && chmod +x /usr/local/bin/torpor-guest && "+
		"busybox wget -qO /etc/systemd/system/torpor-guest.service 10.200.0.1:8080/unit && systemctl enable --now torpor-guest", "Created symlink")
	g.Until("sure of its clock", func() bool { return !clockIsUnset(g) })
	wantRightAfterAWake(g)

	// Only the open file keeps the guest awake for these quiet seconds.
	g.Sh("systemd-run sh -c '(sleep 15; touch /run/finished) 3>/dev/torpor/awake'")
	g.WakeBy(func() { g.Annotate(lab.SleepAnnotation, "1s") })
	g.WantSh("ls /run/finished", "/run/finished")
	g.Annotate(lab.SleepAnnotation, "")

	// A fork may catch dhclient's script just before that sets the hostname from the parent's lease.
	// This service imitates that moment by setting the hostname again and again, until it is restarted.
	g.Sh(`systemd-run --unit=dhclient-script sh -c 'mkdir /run/caught || exit 0; while sleep 0.5; do printf cloud >/proc/sys/kernel/hostname; done'
		until [ -e /run/caught ]; do sleep 0.1; done`)
	r.Apply(strings.Replace(pinnedTo(r.Example("disk-image.yaml"), "node-2"), "cloud\n  annotations:", fmt.Sprintf("cloud-2\n  annotations:\n    %s: %s", rig.ForkAnnotation, g.VMName()), 1))
	child := r.Existing("cloud-2")
	child.WantPage(token)
	r.WantDistinct(g, child)
	child.Remove()

	g.Sh("systemd-run --on-active=1 systemctl poweroff")
	g.Until("ended", func() bool { return g.Pod.Status.Phase == corev1.PodSucceeded })
}

// wantRightAfterAWake sets the guest's clock back, as a long hibernation would, and checks that a wake corrects it.
func wantRightAfterAWake(g *rig.Guest) {
	g.Helper()
	g.Sh("date -s 2020-01-01")
	g.Hibernate()
	g.Wake()
	g.Await("ready", "")
	earliest := time.Now().Add(-time.Second).Unix()
	var now int64
	if _, err := fmt.Sscan(g.Sh("date +%s"), &now); err != nil || now < earliest || now > time.Now().Unix()+1 || clockIsUnset(g) {
		g.Errorf("the guest's clock says %s (%v)", time.Unix(now, 0), err)
	}
}
