package e2e

import (
	"archive/tar"
	"bytes"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/google/go-containerregistry/pkg/crane"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

const module = "github.com/torpor/torpor"

// replaceNode2 stops node-2, and returns the environment for a new node with the given name in its network namespace.
func replaceNode2(r *rig.Rig, name string) (env []string) {
	r.Vacate("node-2")
	r.Cleanup(func() {
		r.MustKubectl("delete", "node", name, "--ignore-not-found")
		r.Run("torpor-lab", "node", "start", "node-2")
	})
	env = []string{"TORPOR_INSECURE_REGISTRIES=" + rig.Registry, "KUBECONFIG=" + r.Admit(name), "OCI_REGISTRY=" + os.Getenv("OCI_REGISTRY"), "TORPOR_SUBNET=10.201.2.0/24"}
	if rig.OnCloudHypervisor() {
		return append(env, "TORPOR_QEMU=off")
	}
	return append(env, "TORPOR_QEMU="+testenv.Value(exec.LookPath("qemu-system-x86_64"))(r), "TORPOR_ACCELERATOR=tcg", "TORPOR_CGROUP=off")
}

// cycleOn boots, hibernates and wakes a pod on the node.
func cycleOn(r *rig.Rig, node string) (g *rig.Guest, token string) {
	r.KubectlWait("wait", "--for=create", "node/"+node)
	g = r.Create("first", node)
	token = g.Page()
	g.Hibernate()
	g.Wake()
	g.WantPage(token)
	return g, token
}

func TestOperatingANodeFromGoInstall(t *testing.T) {
	r := rig.New(t)
	// Git redirects the module's URL to a copy of this tree. Every dependency comes from the module cache.
	cache := strings.TrimSpace(r.Run("go", "env", "GOMODCACHE"))
	origin := t.TempDir()
	programs := t.TempDir()
	mountOverlay(r, cache, cache)
	// Go caches a module by its version, so the version includes the hash of the tree.
	version := r.Run("sh", "-ec", `cd ../..; tar --create go.mod go.sum cmd deploy internal metrics netwatch provider snapshot vm | tar --extract --directory "$0"
		cd "$0"; git init --quiet; git add .; git -c user.name=test -c user.email=test@example.com commit --quiet --message=all
		version=v0.0.1-tree$(git rev-parse HEAD^{tree}); git tag $version; printf $version`, origin)
	goEnv := []string{
		"GOPROXY=file://" + cache + "/cache/download", "GOPRIVATE=" + module, "GOSUMDB=off", "GOFLAGS=", "CGO_ENABLED=0",
		"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url." + origin + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + module, "GIT_ALLOW_PROTOCOL=file",
	}
	r.Run("env", append(append([]string{"--chdir=/"}, goEnv...), "GOBIN="+programs, "go", "install", module+"/cmd/torpor@"+version)...)

	env := append(replaceNode2(r, "from-source"), "TORPOR_STATE_DIR="+r.ScratchDir(), "TORPOR_GUEST_KERNEL="+testenv.Value(testenv.Tools(t).Kernel())(t))
	r.StartDaemon(append(env, goEnv...), "nsenter", "--net="+r.NetNS("node-2"), "env", "--chdir=/", programs+"/torpor", "node")
	cycleOn(r, "from-source")
}

func TestOperatingANodeFromAnySystemWithThePlugin(t *testing.T) {
	r := rig.New(t)
	out := r.ScratchDir()
	r.Run("env", "PLATFORMS=darwin/arm64 windows/amd64", "../../deploy/package/plugin", "1.2.3", out)
	var manifest struct {
		Spec struct {
			Version   string
			Platforms []struct{ URI, SHA256, Bin string }
		}
	}
	testenv.Must(t, yaml.Unmarshal(testenv.Value(os.ReadFile(filepath.Join(out, "torpor.yaml")))(t), &manifest))
	if s := manifest.Spec; s.Version != "v1.2.3" || len(s.Platforms) != 2 || s.Platforms[1].Bin != "kubectl-torpor.exe" {
		t.Fatalf("%+v", s)
	}
	for _, p := range manifest.Spec.Platforms {
		archive := filepath.Join(out, path.Base(p.URI))
		if sum, files := r.Run("sha256sum", archive), r.Run("tar", "--list", "--file", archive); !strings.HasPrefix(sum, p.SHA256+" ") || files != p.Bin+"\nLICENSE\n" {
			t.Errorf("%+v has %s, and %q", p, sum, files)
		}
	}
}

func TestOperatingANodeFromThePackageUnderSystemd(t *testing.T) {
	r := rig.New(t)
	out := r.ScratchDir()
	r.Run("../../deploy/package/build", "1.0", "amd64", filepath.Dir(testenv.Program("torpor")), out)
	if listed := r.Run("tar", "--list", "--file", out+"/torpor_1.0_linux_amd64.tar.gz"); !strings.Contains(listed, "\nusr/bin/torpor-guest\n") {
		t.Errorf("the tarball has:\n%s", listed)
	}
	env := replaceNode2(r, "from-package")
	machine := startSystemdHost(r, string(r.Lab), string(testenv.Tools(t)))
	host := machine.sh
	install := "dpkg --install " + out + "/torpor_1.0_amd64.deb"
	host(install)
	// The settings have CRLF line endings, as in a file that was saved on Windows.
	host(`cp ` + strings.TrimPrefix(env[1], "KUBECONFIG=") + ` /etc/torpor/kubeconfig; printf '%s\r\n' ` + strings.Join(append(env[2:], env[0]), " ") + ` >>/etc/torpor/torpor.env`)
	if said := host("torpor doctor --state-dir=/srv/vms --qemu=off || true"); !strings.Contains(said, "torpor.service may not write to /srv/vms") {
		t.Errorf("the doctor says:\n%s", said)
	}
	// The registry needs no login, but the credential helper still runs, and must be able to write its cache.
	registry, _, _ := strings.Cut(os.Getenv("OCI_REGISTRY"), "/")
	host(`mkdir -p /root/.docker; echo '{"credHelpers": {"` + registry + `": "caching"}}' >/root/.docker/config.json
		printf '#!/bin/sh\nmkdir -p ~/.caching && touch ~/.caching/token\necho credentials not found in native keychain; exit 1\n' >/usr/bin/docker-credential-caching
		chmod +x /usr/bin/docker-credential-caching`)
	host("torpor doctor && rm -rf /root/.caching && systemctl start torpor")
	g, token := cycleOn(r, "from-package")

	host("test -e /root/.caching/token")
	wantConfinedUnderUnit(machine)

	// kube-proxy runs within the restrictions of its own unit, with the node's certificate.
	host(`printf 'Environment=PATH=%s/bin:/usr/bin\nExecStart=\nExecStart=/usr/bin/torpor kube-proxy -- -v=2 --conntrack-max-per-core=0 --oom-score-adj=0\n' ` + string(testenv.Tools(t)) +
		` >>/etc/only/torpor-kube-proxy.service.d/test.conf; systemctl daemon-reload; systemctl start torpor-kube-proxy`)
	testenv.Eventually(t, func() error { return machine.command("grep -q 'SyncProxyRules complete' /torpor.log").Run() })
	host("! grep 'nftables sync failed' /torpor.log")
	host("systemctl stop torpor-kube-proxy")

	const daemon = "systemctl show --value --property=MainPID torpor"
	for _, restart := range []string{"systemctl restart torpor", install, "kill -KILL $(" + daemon + ")"} {
		before := host(daemon)
		host(restart)
		testenv.Eventually(t, func() error {
			return rig.Same("a new daemon has the guest", host(daemon) != before && strings.Contains(host("torpor vm ls || true"), " ready "), true)
		})
		g.WantPage(token)
	}
	g.Hibernate()
	g.Wake()
	g.WantPage(token)

	// Stopping the daemon leaves the guest running, and so does an upgrade meanwhile.
	host("systemctl stop torpor && " + install)
	g.WantPage(token)
	// A shutdown saves the guest although the daemon is stopped, and needs neither the cluster nor the registry.
	restoreAPI := r.Fault("apiserver", "node-2")
	restoreRegistry := r.Fault("registry", "node-2")
	machine.shutDown()
	restoreAPI()
	restoreRegistry()
	bootAndContinue(machine, g)
	g.WantPage(token)
	g.Annotate(lab.SleepAnnotation, "1s")
	g.AwaitSleep()
	g.WantFirstTry(token)
	g.WantSh("echo $((6 * 7))", "42")
	testenv.Must(t, rig.Same("restarts", g.Container().RestartCount, 0))

	// The unit's restrictions must allow for device files, setuid bits and capabilities in an image.
	odd := r.Create("odd", "from-package", rig.WithImage(pushOddImage(r)))
	odd.Await("ready", "")
	odd.WantSh("stat -c '%a %u %F' /odd/*", "644 7 character special file\n4755 7 regular empty file")

	// The host now reboots while the daemon runs. One guest is awake, and the other may be asleep.
	oddToken := odd.Page()
	machine.shutDown()
	bootAndContinue(machine, g, odd)
	odd.WantPage(oddToken)
	g.WantPage(token)
	testenv.Must(t, rig.Same("restarts", g.Container().RestartCount+odd.Container().RestartCount, 0))
}

// bootAndContinue boots the host, and waits until the pods are Ready again. The controller manager marks them
// as not ready if the host was down for long.
func bootAndContinue(h *systemdHost, guests ...*rig.Guest) {
	h.boot()
	h.sh("systemctl start torpor")
	testenv.Eventually(h, func() error {
		return rig.Same("the daemon has a ready VM", strings.Contains(h.sh("torpor vm ls || true"), " ready "), true)
	})
	for _, g := range guests {
		g.Until("Ready", g.IsReady)
	}
}

// wantConfinedUnderUnit checks the user of the host's one hypervisor, and its cgroup where the host has the controllers.
func wantConfinedUnderUnit(h *systemdHost) {
	process := h.sh(`dirname $(grep -lE '^(qemu-system|cloud-hyperv)' /proc/[0-9]*/comm)`)
	if status := h.sh("cat " + process + "/status"); strings.Contains(status, "Uid:\t0\t") || !strings.Contains(status, "CapEff:\t0000000000000000") {
		h.Errorf("the hypervisor's status is:\n%s", status)
	}
	if rig.OnCloudHypervisor() {
		group := strings.TrimPrefix(h.sh("grep ^0:: "+process+"/cgroup"), "0::")
		// A reload makes systemd apply its own idea of every cgroup that it has not delegated.
		limit := h.sh("systemctl daemon-reload; cat /sys/fs/cgroup" + group + "/memory.max")
		if !strings.HasPrefix(group, "/system.slice/torpor-vms.service/") || limit == "max" {
			h.Errorf("the hypervisor is in the cgroup %s, whose memory limit is %s", group, limit)
		}
	}
}

// pushOddImage pushes the lab's image with added files that only root can create, and returns its reference.
func pushOddImage(r *rig.Rig) string {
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
