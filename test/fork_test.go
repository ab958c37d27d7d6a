package test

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

	"github.com/torpor/torpor/test/testenv"
)

// stream has the guest send numbered lines over one connection, which every fork inherits.
// It returns what waits for more of them, and fails on any that is not the guest's next.
func (g *guest) stream() (flows func()) {
	listener := testenv.Value(new(net.ListenConfig).Listen(g.ctx, "tcp", "10.200.0.1:0"))(g)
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
		for scanner.Scan() && scanner.Text() == fmt.Sprint(g.pod.Name, " ", lines.Load()) {
			lines.Add(1)
		}
		wrong.Store(new(fmt.Sprintf("the stream ends with %q (%v)", scanner.Text(), scanner.Err())))
	}()
	g.sh(fmt.Sprintf(`(n=0; while read name </proc/sys/kernel/hostname; do echo $name $((n++)); read -t 0.05 <>/dev/ptmx; done | nc %s) >/dev/null 2>&1 &`,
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
	r := newRig(t)
	parent := r.create("parent", "node-1", r.withContainer("env: [{name: WHO, value: parent}, {name: SECRET, value: hidden}]"))
	// Sessions, probes and hooks have their own pod's environment, though the command has the parent's.
	const whose = `echo "$WHO,$SECRET,$HOSTNAME"`
	called := func(who string) func(*corev1.Pod) {
		return r.withContainer(fmt.Sprintf(`{env: [{name: WHO, value: %[1]s}], readinessProbe: {exec: {command: [sh, -c, '[ "$WHO,$SECRET" = %[1]s, ]']}, timeoutSeconds: 60}, `+
			`lifecycle: {preStop: {exec: {command: [sh, -c, '%s | nc %s 8082']}}}}`, who, whose, hub))
	}
	// One that comes early waits for its parent, and those that come elsewhere never find it.
	early := r.create("early", "node-1", forkOf(parent))
	stranger, far := r.create("stranger", "node-1", r.in("strangers"), forkOf(parent)), r.create("far", "node-2", forkOf(parent))
	early.wantPage(parent.page())
	early.remove()

	flows, warnings := parent.stream(), parent.events(corev1.EventTypeWarning, "")
	flows()
	memory := parent.remember("before")
	parent.sh("echo parent >/on-disk")
	one, two := r.create("one", "node-1", forkOf(parent), called("first")), r.create("two", "node-1", forkOf(parent), called("second"))
	one.wantPage(memory)
	two.wantPage(memory)
	flows()
	r.wantDistinct(parent, one, two)
	one.wantSh(whose, "first,,one")
	parent.wantSh(whose, "parent,hidden,parent")
	one.sh("echo one >>/on-disk; sync")
	own, was := one.remember("own"), one.identity()
	for g, want := range map[*guest]string{parent: "parent", two: "parent", one: "parent\none"} {
		g.wantSh("sync; echo 3 >/proc/sys/vm/drop_caches; cat /on-disk", want)
	}
	two.wantPage(memory)
	parent.wantPage(memory)
	if parent.container().RestartCount > 0 || parent.events(corev1.EventTypeWarning, "") > warnings {
		t.Errorf("the parent was disturbed: %v", parent.pod.Status.String())
	}
	stranger.await("creating", "has no VM vk-default-parent in the pod's namespace")
	far.await("creating", "must run on its parent's node")
	r.create("other-image", "node-1", forkOf(parent), r.withContainer("{image: other}")).await("failed", "which a fork must name too")
	flows()

	// A child needs neither its parent nor its siblings, and can be a parent itself, hibernated or awake.
	parent.remove()
	if said := r.overhear(hub+":8082", two.remove); said != "second,,two\n" {
		t.Errorf("the fork's hook said %q", said)
	}
	awake := r.create("of-awake", "node-1", forkOf(one))
	awake.wantPage(own)
	awake.remove()
	one.hibernate()
	r.create("of-hibernated", "node-1", forkOf(one)).wantPage(own)
	one.await("hibernated", "")
	one.remove()
	one = r.create("one", "node-2", forkOf(parent), called("next"))
	one.wantPage(own)
	one.wantSh(whose, "next,,one")
	if now := one.identity(); fmt.Sprint(now[:3]) != fmt.Sprint(was[:3]) {
		t.Errorf("the child was %q, and wakes as %q", was, now)
	}

	r.run("torpor-lab", "kill-vm", "default/one")
	one.until("restarted", func() bool { return one.container().RestartCount == 1 && one.isReady() })
	one.wantSh("cat /on-disk /etc/machine-id /sys/class/net/eth0/address", strings.Join([]string{"parent", "one", was[2], was[0]}, "\n"))
}

func TestOnlyAPublishedTemplateIsShared(t *testing.T) {
	r := newRig(t)
	allowed := r.scratch()
	r.reconfigure("--clone-dirs=" + allowed)
	source, others := r.create("source", "node-1", annotated(policyAnnotation, "always")), r.in("others")
	first := source.remember("first")
	testenv.Value(source.publish("team/base"))(t)
	testenv.Value(source.publish("--to-dir=" + filepath.Join(allowed, "base")))(t)
	second := source.remember("second")

	clone, fromDir := r.create("clone", "node-2", others, cloneOf("team/base")), r.create("from-dir", "node-2", others, annotated("vm.cocoonstack.io/clone-from-dir", allowed+"/base"))
	clone.wantPage(first)
	fromDir.wantPage(first)
	r.wantDistinct(source, clone, fromDir)
	clone.wantSh("cat /var/run/secrets/kubernetes.io/serviceaccount/namespace", "others")
	fromDir.remove()

	// Its first push sends what it has changed, and not the template again.
	own := clone.remember("own")
	clone.hibernate()
	clone.remove()
	sent := r.rise(func() {
		clone = r.create("clone", "node-1", others, cloneOf("team/base"))
		clone.wantPage(own)
		near := r.create("near", "node-1", cloneOf(os.Getenv("OCI_REGISTRY")+"/team/base:latest"))
		near.wantPage(first)
		near.hibernate()
		near.wake()
		near.wantPage(first)
	}, changedBytes, logicalBytes)
	if sent[0] > sent[1]/2 {
		t.Errorf("a clone's first push sent %.0f of its %.0f bytes", sent[0], sent[1])
	}

	// A tag that has moved is followed.
	late := r.create("late", "node-2", cloneOf("team/base:v2"))
	late.await("creating", "team/base:v2: no snapshot")
	testenv.Value(source.publish("team/base:v2"))(t)
	late.wantPage(second)
	for says, args := range map[string][]string{"other than hibernate": {"base:hibernate"}, "exists": {"--to-dir=" + allowed}, "is not name[:tag]": {"../Base"}} {
		_, err := source.publish(args...)
		testenv.Refused(t, err, says)
	}

	last := source.remember("last")
	source.remove()
	r.create("thief", "node-2", others, cloneOf(source.vmName())).await("failed", "another namespace's VM")
	r.create("heir", "node-2", cloneOf(source.vmName())).wantPage(last)
	r.create("small", "node-2", cloneOf("team/base"), r.withContainer("resources: {limits: {memory: 128Mi}}")).await("failed", "more than the pod's limit")
	r.create("outside", "node-2", annotated("vm.cocoonstack.io/clone-from-dir", allowed+"/../node-1")).await("failed", "--clone-dirs")
	_, err := late.publish(source.vmName())
	testenv.Refused(t, err, "--force")
}

func TestNamesOfDifferentNamespacesDoNotCollide(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	create := func(node string) (first, second *guest) {
		return r.create("c", node, r.in("a-b")), r.create("b-c", node, r.in("a"))
	}
	first, second := create("node-1")
	if first.vmName() != second.vmName() {
		t.Fatal("the names differ")
	}
	one, two := first.page(), second.page()
	for _, g := range []*guest{first, second} {
		g.hibernate()
		g.remove()
	}
	r.create("thief", "node-2", annotated("vm.cocoonstack.io/name", "vk-a-b-c"), annotated(restoreAnnotation, "true")).await("failed", "does not exist")
	first, second = create("node-2")
	first.wantPage(one)
	second.wantPage(two)
}

func TestTheExampleForksTheExamplePod(t *testing.T) {
	r := newRig(t)
	r.apply(r.example("fork.yaml") + "---\n" + r.example("pod.yaml"))
	r.existing("desk-fork").wantPage(r.existing("desk").page())
}
