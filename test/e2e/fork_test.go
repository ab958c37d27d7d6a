package e2e

import (
	"bufio"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// startStream makes the guest send numbered lines over one connection, which every fork inherits. The returned function waits
// for more lines, and fails on a line that is out of order or from another guest.
func startStream(g *rig.Guest) (flows func()) {
	listener := testenv.Value(new(net.ListenConfig).Listen(g.Ctx, "tcp", "10.200.0.1:0"))(g)
	g.Cleanup(func() { _ = listener.Close() })
	var lines atomic.Int64
	var wrong atomic.Pointer[string]
	go func() {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		defer conn.Close()
		scanner := bufio.NewScanner(conn)
		for scanner.Scan() && scanner.Text() == fmt.Sprint(g.Pod.Name, " ", lines.Load()) {
			lines.Add(1)
		}
		wrong.Store(new(fmt.Sprintf("the stream ends with %q (%v)", scanner.Text(), scanner.Err())))
	}()
	g.Sh(fmt.Sprintf(`(n=0; while read name </proc/sys/kernel/hostname; do echo $name $((n++)); read -t 0.05 <>/dev/ptmx; done | nc %s) >/dev/null 2>&1 &`,
		strings.Replace(listener.Addr().String(), ":", " ", 1)))
	return func() {
		g.Helper()
		want := lines.Load() + 5
		testenv.Eventually(g, func() error {
			if why := wrong.Load(); why != nil {
				g.Fatal(*why)
			} else if lines.Load() < want {
				return fmt.Errorf("the stream stands at line %d", lines.Load())
			}
			return nil
		})
	}
}

func TestAForkIsItsParentWithAnIdentityOfItsOwn(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	parent := r.Create("parent", "node-1", r.WithContainer("env: [{name: WHO, value: parent}, {name: SECRET, value: hidden}]"))
	// Sessions, probes and hooks have their own pod's environment, though the command has the parent's.
	const whose = `echo "$WHO,$SECRET,$HOSTNAME"`
	called := func(who string) func(*corev1.Pod) {
		return r.WithContainer(fmt.Sprintf(`{env: [{name: WHO, value: %[1]s}], readinessProbe: {exec: {command: [sh, -c, '[ "$WHO,$SECRET" = %[1]s, ]']}, timeoutSeconds: 60}, `+
			`lifecycle: {preStop: {exec: {command: [sh, -c, '%s | nc %s 8082']}}}}`, who, whose, rig.Hub))
	}
	// A fork that is created early waits for its parent, on any node. One in another namespace never finds it.
	early := r.Create("early", "node-1", rig.ForkOf(parent))
	stranger := r.Create("stranger", "node-1", r.InNamespace("strangers"), rig.ForkOf(parent))
	far := r.Create("far", "node-2", rig.ForkOf(parent))
	early.WantPage(parent.Page())
	early.Remove()
	far.WantPage(parent.Page())
	far.Remove()

	flows := startStream(parent)
	warnings := parent.Events(corev1.EventTypeWarning, "")
	flows()
	memory := parent.Remember("before")
	parent.Sh("echo parent >/on-disk")
	one := r.Create("one", "node-1", rig.ForkOf(parent), called("first"))
	two := r.Create("two", "node-1", rig.ForkOf(parent), called("second"))
	one.WantPage(memory)
	two.WantPage(memory)
	flows()
	r.WantDistinct(parent, one, two)
	one.WantSh(whose, "first,,one")
	parent.WantSh(whose, "parent,hidden,parent")
	one.Sh("echo one >>/on-disk; sync")
	own, was := one.Remember("own"), one.Identity()
	for g, want := range map[*rig.Guest]string{parent: "parent", two: "parent", one: "parent\none"} {
		g.WantSh("sync; echo 3 >/proc/sys/vm/drop_caches; cat /on-disk", want)
	}
	two.WantPage(memory)
	parent.WantPage(memory)
	if parent.Container().RestartCount > 0 || parent.Events(corev1.EventTypeWarning, "") > warnings {
		t.Errorf("the parent was disturbed: %v", parent.Pod.Status.String())
	}
	stranger.Await("creating", "the pod's namespace has no VM vk-default-parent")
	r.Create("other-image", "node-1", rig.ForkOf(parent), r.WithContainer("{image: other}")).Await("failed", "which a fork must name too")
	flows()

	// A child needs neither its parent nor its siblings, and can be a parent itself, hibernated or awake.
	parent.Remove()
	if said := r.ReceiveLine(rig.Hub+":8082", two.Remove); said != "second,,two\n" {
		t.Errorf("the fork's hook said %q", said)
	}
	awake := r.Create("of-awake", "node-1", rig.ForkOf(one))
	awake.WantPage(own)
	awake.Remove()
	one.Hibernate()
	r.Create("of-hibernated", "node-1", rig.ForkOf(one)).WantPage(own)
	one.Await("hibernated", "")
	one.Remove()
	one = r.Create("one", "node-2", rig.ForkOf(parent), called("next"))
	one.WantPage(own)
	one.WantSh(whose, "next,,one")
	if now := one.Identity(); fmt.Sprint(now[:3]) != fmt.Sprint(was[:3]) {
		t.Errorf("the child was %q, and wakes as %q", was, now)
	}

	r.Run("torpor-lab", "kill-vm", "default/one")
	one.Until("restarted", func() bool { return one.Container().RestartCount == 1 && one.IsReady() })
	one.WantSh("cat /on-disk /etc/machine-id /sys/class/net/eth0/address", strings.Join([]string{"parent", "one", was[2], was[0]}, "\n"))
}

func TestOnlyAPublishedTemplateIsShared(t *testing.T) {
	r := rig.New(t)
	allowed := r.ScratchDir()
	r.RestartNode2("--clone-dirs=" + allowed)
	source := r.Create("source", "node-1", rig.Annotated(rig.PolicyAnnotation, "always"))
	others := r.InNamespace("others")
	first := source.Remember("first")
	for _, where := range []string{"team/base", "--to-dir=" + filepath.Join(allowed, "base")} {
		_, err := source.Publish(where)
		testenv.Refused(t, err, "a token of the service account default", "--with-secrets")
		testenv.Value(source.Publish(where, "--with-secrets"))(t)
	}
	second := source.Remember("second")

	clone := r.Create("clone", "node-2", others, rig.CloneOf("team/base"))
	fromDir := r.Create("from-dir", "node-2", others, rig.Annotated("vm.cocoonstack.io/clone-from-dir", allowed+"/base"))
	clone.WantPage(first)
	fromDir.WantPage(first)
	r.WantDistinct(source, clone, fromDir)
	clone.WantSh("cat /var/run/secrets/kubernetes.io/serviceaccount/namespace", "others")
	fromDir.Remove()

	// A clone's first push sends what the clone has changed, and not the template again.
	own := clone.Remember("own")
	clone.Hibernate()
	clone.Remove()
	sent := r.Increase(func() {
		clone = r.Create("clone", "node-1", others, rig.CloneOf("team/base"))
		clone.WantPage(own)
		near := r.Create("near", "node-1", rig.CloneOf(os.Getenv("OCI_REGISTRY")+"/team/base:latest"))
		near.WantPage(first)
		near.Hibernate()
		near.Wake()
		near.WantPage(first)
	}, rig.ChangedBytes, rig.LogicalBytes)
	if sent[0] > sent[1]/2 {
		t.Errorf("a clone's first push sent %.0f of its %.0f bytes", sent[0], sent[1])
	}

	// A clone waits for a tag that does not exist yet.
	late := r.Create("late", "node-2", rig.CloneOf("team/base:v2"), rig.WithoutToken)
	late.Await("creating", "team/base:v2: no snapshot")
	testenv.Value(source.Publish("team/base:v2", "--with-secrets", "--namespaces=default,third"))(t)
	late.WantPage(second)
	r.Create("uninvited", "node-2", others, rig.CloneOf("team/base:v2")).Await("failed", "not published for the namespace others")
	// A clone has its template's secrets, whatever its own pod says.
	_, err := late.Publish("team/copy")
	testenv.Refused(t, err, "a token of the service account default")
	for says, args := range map[string][]string{"other than hibernate": {"base:hibernate"}, "exists": {"--to-dir=" + allowed}, "is not name[:tag]": {"../Base"}, "is empty": {"base", "--namespaces="}} {
		_, err := source.Publish(args...)
		testenv.Refused(t, err, says)
	}

	last := source.Remember("last")
	source.Remove()
	r.Create("thief", "node-2", others, rig.CloneOf(source.VMName())).Await("failed", "another namespace's VM")
	r.Create("heir", "node-2", rig.CloneOf(source.VMName())).WantPage(last)
	r.Create("small", "node-2", rig.CloneOf("team/base"), r.WithContainer("resources: {limits: {memory: 128Mi}}")).Await("failed", "more than the pod's limit")
	r.Create("outside", "node-2", rig.Annotated("vm.cocoonstack.io/clone-from-dir", allowed+"/../node-1")).Await("failed", "--clone-dirs")
	_, err = late.Publish(source.VMName())
	testenv.Refused(t, err, "--force")
}

func TestNamesOfDifferentNamespacesDoNotCollide(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	create := func(node string) (first, second *rig.Guest) {
		return r.Create("c", node, r.InNamespace("a-b")), r.Create("b-c", node, r.InNamespace("a"))
	}
	first, second := create("node-1")
	if first.VMName() != second.VMName() {
		t.Fatal("the names differ")
	}
	one, two := first.Page(), second.Page()
	for _, g := range []*rig.Guest{first, second} {
		g.Hibernate()
		g.Remove()
	}
	r.Create("thief", "node-2", rig.Annotated("vm.cocoonstack.io/name", "vk-a-b-c"), rig.Annotated(rig.RestoreAnnotation, "true")).Await("failed", "does not exist")
	first, second = create("node-2")
	first.WantPage(one)
	second.WantPage(two)
}

func TestTheExampleForksTheExamplePod(t *testing.T) {
	r := rig.New(t)
	r.Apply(r.Example("fork.yaml") + "---\n" + r.Example("pod.yaml"))
	r.Existing("desk-fork").WantPage(r.Existing("desk").Page())
}

func TestAForkGetsTheSecretsOfItsOwnPodWhileItsCommandRuns(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	r.Apply("{apiVersion: v1, kind: Secret, metadata: {name: parents-own}, stringData: {key: parent}}")
	r.Apply("{apiVersion: v1, kind: Secret, metadata: {name: forks-own}, stringData: {key: first, single: hidden}}")
	pod := func(secret, mounts string) []func(*corev1.Pod) {
		return []func(*corev1.Pod){
			rig.Script("exec sleep 999999"), r.WithSpec("volumes: [{name: work, emptyDir: {}}, {name: own, secret: {secretName: " + secret + "}}, " +
				"{name: tree, secret: {secretName: " + secret + ", items: [{key: key, path: dir/key}]}}]"),
			r.WithContainer("securityContext: {readOnlyRootFilesystem: true}\n" +
				"volumeMounts: [{name: work, mountPath: /srv/data}, {name: own, mountPath: /both, subPath: key}, " +
				"{name: tree, mountPath: /tree, subPath: dir}, {name: work, mountPath: /tree/data}, " + mounts + "]"),
		}
	}
	parent := r.Create("lacking", "node-1", append(pod("parents-own", ""), rig.WithoutToken)...)
	parent.Await("ready", "")
	parent.WantSh("echo kept >/srv/data/file; cat /both", "parent")
	fork := r.Create("having", "node-1", append(pod("forks-own", "{name: own, mountPath: /new/own/inner}, {name: own, mountPath: /new/own}, "+
		"{name: own, mountPath: /new/own/single, subPath: key}, {name: own, mountPath: /new/file, subPath: key}, {name: own, mountPath: /srv}"), rig.ForkOf(parent))...)
	fork.Await("ready", "")
	fork.WantSh("cat /var/run/secrets/kubernetes.io/serviceaccount/namespace /new/own/key /new/own/inner/key; touch /new/own/a /new/b /c /both 2>&1 | grep -c Read-only", "defaultfirstfirst4")
	const subPaths = "cat /both /new/file /new/own/single /tree/key /tree/data/file"
	fork.WantSh(subPaths, "firstfirstfirstfirstkept")
	// The volume at /srv covers that directory, but not the volume inside it.
	fork.WantSh("echo on >>/srv/data/file; cat /srv/key /srv/data/file | tr '\\n' -", "firstkept-on-")
	r.MustKubectl("patch", "secret/forks-own", `--patch={"stringData": {"key": "second"}}`)
	fork.AwaitSh("cat /new/own/key /srv/key", "secondsecond")
	fork.WantSh(subPaths+" | tr '\\n' -", "firstfirstfirstfirstkept-on-")
	parent.WantSh("test -e /new || cat /both", "parent")
}

func TestAForkGetsTheSecretsOfNoOtherPod(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	r.Apply("{apiVersion: v1, kind: Secret, metadata: {name: of-the-source}, stringData: {key: hidden}}")
	r.Apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: of-both}, data: {key: plain}}")
	pod := func(mounts string, more ...func(*corev1.Pod)) []func(*corev1.Pod) {
		return append(more, rig.Script("exec sleep 999999"), r.WithContainer("volumeMounts: ["+mounts+"]"),
			r.WithSpec("volumes: [{name: secret, secret: {secretName: of-the-source}}, {name: plain, configMap: {name: of-both}}]"))
	}
	const inner = "{name: plain, mountPath: /link/inner}, "
	parent := r.Create("telling", "node-1", pod(inner+"{name: plain, mountPath: /plain}, {name: secret, mountPath: /whole}, {name: secret, mountPath: /single, subPath: key}")...)
	parent.Await("ready", "")
	parent.WantSh("cat /whole/key /single; mv /link /real; ln -s real /link", "hiddenhidden")

	// The volume at /real covers that directory, but not the one that is mounted in it through the link.
	fork := r.Create("untold", "node-1", pod(inner+"{name: plain, mountPath: /real}", rig.WithoutToken, rig.ForkOf(parent))...)
	fork.Await("ready", "")
	fork.WantSh("cat /plain/key /real/key /link/inner/key /single; ls /whole; ls /var/run/secrets/kubernetes.io/serviceaccount", "plainplainplain")

	// A copy is not Ready without one of its volumes.
	refused := r.Create("unfit", "node-1", pod("{name: plain, mountPath: /plain, subPath: key}", rig.ForkOf(parent))...)
	refused.AwaitEvent(corev1.EventTypeWarning, "CreateContainerConfigError")
	refused.Await("creating", "a file and a directory")
	parent.WantSh("cat /whole/key /single", "hiddenhidden")
}
