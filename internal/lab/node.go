package lab

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/torpor/torpor/internal/host/process"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/vm"
)

// node is a node's number, from 1.
type node int

func (n node) name() string           { return fmt.Sprintf("node-%d", n) }
func (n node) address() string        { return fmt.Sprintf("10.200.0.%d", 10+n) }
func (n node) subnet() string         { return fmt.Sprintf("10.201.%d.0/24", n) }
func (n node) url(path string) string { return "http://" + n.address() + ":9091" + path }

func (in *Inside) nodes() iter.Seq[node] {
	return func(yield func(node) bool) {
		for i := range in.plan.Nodes {
			if !yield(node(i + 1)) {
				return
			}
		}
	}
}

func (in *Inside) node(name string) (node, error) {
	for n := range in.nodes() {
		if n.name() == name {
			return n, nil
		}
	}
	return 0, fmt.Errorf("the lab has no node %q; choose from node-1 to %s", name, node(in.plan.Nodes).name())
}

// StateDir returns the named node's state directory.
func (l Lab) StateDir(node string) string { return l.path(node, "state") }

// KubeletDir returns the directory in which the named node looks for CSI drivers.
func (l Lab) KubeletDir(node string) string { return l.path(node, "kubelet") }

// Kubeconfig returns the path of the named node's kubeconfig.
func (l Lab) Kubeconfig(node string) string { return l.path(node + ".kubeconfig") }

// Log returns the path of the named node's or service's log.
func (l Lab) Log(name string) string { return l.path(name + ".log") }

func (in *Inside) startNodes(ctx context.Context, client kubernetes.Interface, out io.Writer) error {
	var daemons, proxies []service
	for n := range in.nodes() {
		if err := in.connect(ctx, n); err != nil {
			return fmt.Errorf("connect %s: %w", n.name(), err)
		}
		if n > 1 {
			if err := in.copyKVMVerdict(ctx, daemons[0], n); err != nil {
				return err
			}
		}
		if err := in.admit(ctx, n); err != nil {
			return err
		}
		daemon, err := in.startDaemon(n, in.programs, nil)
		if err != nil {
			return err
		}
		// kube-proxy uses the node's certificate.
		err = daemon.await(ctx, func(context.Context) error {
			_, err := os.Stat(filepath.Join(in.StateDir(n.name()), "credentials", "client.pem"))
			return err
		})
		if err != nil {
			return err
		}
		proxy, err := in.startProxy(n)
		if err != nil {
			return err
		}
		daemons, proxies = append(daemons, daemon), append(proxies, proxy)
	}
	for i, daemon := range daemons {
		var found *corev1.Node
		err := daemon.await(ctx, func(ctx context.Context) (err error) {
			found, err = client.CoreV1().Nodes().Get(ctx, daemon.name, metav1.GetOptions{})
			if err != nil {
				return err
			}
			// The cluster taints a new node until it has seen it Ready.
			if slices.ContainsFunc(found.Spec.Taints, func(t corev1.Taint) bool { return t.Key == corev1.TaintNodeNotReady }) {
				return errors.New("it is tainted as not ready")
			}
			return answers(node(i + 1).url("/readyz"))(ctx)
		})
		if err == nil {
			err = proxies[i].await(ctx, answers(node(i+1).proxyHealth()))
		}
		if err != nil {
			return err
		}
		fmt.Fprintf(out, "%s is Ready, with %s and %s: %s\n", daemon.name,
			found.Labels["torpor.vm/backend"], found.Labels["torpor.vm/accelerator"], found.Annotations["torpor.vm/accelerator-reason"])
	}
	return nil
}

// admit lets a node join. Its token lasts long, so that the node can join again with an emptied state directory.
func (in *Inside) admit(ctx context.Context, n node) error {
	var said strings.Builder
	cmd := exec.CommandContext(ctx, filepath.Join(in.programs, "torpor"), "kubeconfig", n.name(), "--valid-for=720h")
	cmd.Stderr = &said
	kubeconfig, err := cmd.Output()
	if err != nil {
		return fmt.Errorf("%s: %w: %s", cmd, err, said.String())
	}
	return os.WriteFile(in.Kubeconfig(n.name()), kubeconfig, 0o600)
}

// copyKVMVerdict waits until node-1 has probed KVM, and gives the result to a node that has yet to start.
// All nodes share one machine, and each probe keeps two cores busy where KVM hangs.
func (in *Inside) copyKVMVerdict(ctx context.Context, first service, to node) error {
	if err := first.await(ctx, answers(node(1).url("/readyz"))); err != nil {
		return err
	}
	probe := filepath.Join(in.StateDir(first.name), "probe")
	if _, err := os.Stat(probe); errors.Is(err, os.ErrNotExist) {
		return nil // The node needed no probe.
	}
	if err := os.Mkdir(in.StateDir(to.name()), 0o700); err != nil {
		return err
	}
	return os.CopyFS(filepath.Join(in.StateDir(to.name()), "probe"), os.DirFS(probe))
}

func (in *Inside) startDaemon(n node, programs string, flags []string) (service, error) {
	kernel, err := in.plan.Tools.Kernel()
	if err != nil {
		return service{}, err
	}
	// Without these settings, the node would use the host's cgroups, name servers, environment file and CSI drivers.
	env := slices.Concat([]string{
		"TORPOR_GUEST_KERNEL=" + kernel, "TORPOR_QEMU_FIRMWARE=" + in.plan.Tools.Firmware(), "TORPOR_GUEST_DNS=" + hubAddress, "TORPOR_CGROUP=off",
		"TORPOR_ENV_FILE=" + os.DevNull, "TORPOR_METRICS_READERS=" + hubAddress, "TORPOR_KUBELET_DIR=" + in.KubeletDir(n.name()),
	}, in.plan.Settings, nodeSettings())
	return in.start(n.name(), env, append([]string{
		"nsenter", "--net=" + in.path(n.name(), "net"), filepath.Join(programs, "torpor"), "node",
		"--node-name=" + n.name(), "--state-dir=" + in.StateDir(n.name()), "--subnet=" + n.subnet(), "--metrics-addr=:9091",
		"--kubeconfig=" + in.Kubeconfig(n.name()), "--oci-registry=" + snapshotPrefix,
	}, flags...)...)
}

// nodeSettings returns the caller's environment variables that configure a node.
func nodeSettings() []string {
	return slices.DeleteFunc(os.Environ(), func(entry string) bool {
		return !strings.HasPrefix(entry, "TORPOR_") && !strings.HasPrefix(entry, "VK_")
	})
}

// StartNode starts a stopped daemon with extra flags. It returns when the daemon is ready, or only
// healthy if the API server is cut off. It takes torpor and torpor-guest from
// the directory programs, or from beside this program if that is empty.
func (in *Inside) StartNode(ctx context.Context, name, programs string, flags []string) error {
	n, err := in.node(name)
	if err != nil {
		return err
	}
	// The path must be absolute, because the daemon starts in another working directory.
	dir, err := filepath.Abs(cmp.Or(programs, in.programs))
	if err != nil {
		return err
	}
	daemon, err := in.startDaemon(n, dir, flags)
	switch running := errors.Is(err, process.ErrRunning); {
	case running && len(flags) == 0 && programs == "":
		return nil
	case running:
		return fmt.Errorf("%s is running; stop it first to change its flags or programs", name)
	case err != nil:
		return err
	}
	if in.faulted(ctx, n, "apiserver") {
		return daemon.await(ctx, answers(n.url("/healthz")))
	}
	return daemon.await(ctx, answers(n.url("/readyz")))
}

// StopNode ends a daemon with the given signal, and leaves its guests running. It succeeds if the daemon is already stopped.
func (in *Inside) StopNode(ctx context.Context, name string, signal syscall.Signal) error {
	if _, err := in.node(name); err != nil {
		return err
	}
	if err := stop(ctx, in.path(name), signal); !errors.Is(err, process.ErrAbsent) {
		return err
	}
	return nil
}

// KillVM kills the hypervisor of the pod namespace/name.
func (in *Inside) KillVM(ctx context.Context, pod string) error {
	namespace, name, ok := strings.Cut(pod, "/")
	if !ok {
		return fmt.Errorf("%q is not NAMESPACE/POD; for example, write default/desk", pod)
	}
	for n := range in.nodes() {
		dir, err := state.Root(filepath.Join(in.StateDir(n.name()), "vms")).RunDir(namespace, name)
		if err == nil {
			err = stop(ctx, dir, syscall.SIGKILL)
		}
		if !errors.Is(err, vm.ErrAbsent) && !errors.Is(err, process.ErrAbsent) {
			return err
		}
	}
	return fmt.Errorf("no node runs a VM for the pod %q; `kubectl get pods` shows whether it is running", pod)
}

func stop(ctx context.Context, dir string, signal syscall.Signal) error {
	running, err := process.Find(dir)
	if err != nil {
		return err
	}
	defer running.Release()
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	return running.Stop(ctx, signal)
}
