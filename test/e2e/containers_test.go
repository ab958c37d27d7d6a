package e2e

import (
	"archive/tar"
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	corev1 "k8s.io/api/core/v1"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// pushToolsImage pushes an image that differs from the lab's in its user, its environment and some odd files.
func pushToolsImage(r *rig.Rig, reference string) {
	r.PushImage(reference, v1.Config{Cmd: []string{"sh", "-c", "trap exit TERM; echo $FROM; sleep 99999 & wait"}, Env: []string{"FROM=tools"}, User: "app", WorkingDir: "/work"},
		rig.Text("etc/passwd", "root:x:0:0::/:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\n"),
		rig.Text("etc/group", "app:x:1001:\nstaff:x:50:app\n"),
		rig.File{Header: tar.Header{Name: "run/app/", Typeflag: tar.TypeDir, Uid: 1000}},
		rig.File{Header: tar.Header{Name: "odd", Mode: 0o4711, Uid: 7, Gid: 8, PAXRecords: map[string]string{"SCHILY.xattr.user.note": "kept"}}, Content: "a\nb\xdbc"},
		rig.File{Header: tar.Header{Name: "odd-too", Typeflag: tar.TypeLink, Linkname: "odd"}})
}

func TestEachContainerHasItsOwnRootLogProbesAndRestarts(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	const tools = rig.Registry + "/lab/tools:1"
	pushToolsImage(r, tools)
	g := r.Create("several", "node-1",
		rig.Script(`echo main >>/shared/order; trap 'echo main stops >>/shared/order; exit' TERM; sleep 99999 & wait`),
		r.WithSpec("{terminationGracePeriodSeconds: 600, volumes: [{name: shared, emptyDir: {}}]}"),
		r.WithContainer("{volumeMounts: [{name: shared, mountPath: /shared, mountPropagation: HostToContainer}], resources: {limits: {memory: 64Mi}}}"),
		r.WithOthers(`
initContainers:
  - name: first
    command: [sh, -c, "echo first | tee -a /shared/order"]
    volumeMounts: [{name: shared, mountPath: /shared}]
    resources: {limits: {memory: 32Mi}}
  - name: outer
    restartPolicy: Always
    command: [sh, -c, "echo outer >>/shared/order; trap 'cat /shared/order; exit' TERM; sleep 99999 & wait"]
    startupProbe: {exec: {command: [ls, /go]}, periodSeconds: 1, timeoutSeconds: 60, failureThreshold: 1000}
    volumeMounts: [{name: shared, mountPath: /shared, mountPropagation: Bidirectional}]
    securityContext: {privileged: true}
    resources: {limits: {memory: 32Mi}}
  - name: inner
    restartPolicy: Always
    command: [sh, -c, "trap 'sleep 1; echo inner stops >>/shared/order; exit' TERM; sleep 99999 & wait"]
    lifecycle: {postStart: {exec: {command: [sh, -c, "sleep 1; echo inner >>/shared/order"]}}}
    volumeMounts: [{name: shared, mountPath: /shared}]
    resources: {limits: {memory: 32Mi}}
containers:
  - name: tools
    image: `+tools+`
    securityContext: {runAsGroup: 2000}
    livenessProbe: {exec: {command: [sh, -c, "! ls /run/app/sick"]}, periodSeconds: 2, timeoutSeconds: 60, failureThreshold: 1}
    resources: {limits: {memory: 48Mi, cpu: "1"}}`))

	g.AwaitColumns("0/4 Init:1/3")
	g.Await("creating", "the container outer: the startup probe failed")
	if waiting := g.Container().State.Waiting; g.Pod.Status.Phase != corev1.PodPending || waiting == nil || waiting.Reason != "PodInitializing" {
		t.Errorf("while a sidecar starts: %v", g.Pod.Status.String())
	}
	g.ShIn("outer", "touch /go")
	g.AwaitColumns("4/4 Running")
	g.WantShIn("main", "cat /shared/order; ls /go /odd /.torpor/* 2>&1 | grep -c 'No such'", "first\nouter\ninner\nmain\n3")
	g.WantShIn("tools", `echo $(id -u) $(id -G) $HOME $PWD $FROM; stat -c '%a %u %g %h %s' /odd; cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/cpu.max`,
		"1000 2000 50 /home/app /work tools\n4711 7 8 2 5\n50331648\n100000 100000")
	g.WantShIn("inner", "ps -o args | grep -c 'slee[p] 99999$'", "1")
	g.ShIn("outer", "mkdir /shared/more && mount -t tmpfs none /shared/more && echo passed >/shared/more/on")
	g.WantShIn("main", "cat /shared/more/on", "passed")
	g.WantShIn("inner", "ls /shared/more", "")
	testenv.Must(t, rig.Same("the logs", g.Logs("--container=first")+g.Logs("--container=tools")+g.Logs("--container=main"), "first\ntools\n"))

	var summary stats.Summary
	testenv.Must(t, json.Unmarshal([]byte(r.MustKubectl("get", "--raw", "/api/v1/nodes/node-1/proxy/stats/summary")), &summary))
	var measured []string
	for _, c := range summary.Pods[slices.IndexFunc(summary.Pods, func(p stats.PodStats) bool { return p.PodRef.Name == "several" })].Containers {
		if used := *c.Memory.WorkingSetBytes; used > 0 && used < 32*rig.MiB && *c.CPU.UsageCoreNanoSeconds > 0 {
			measured = append(measured, c.Name)
		}
	}
	testenv.Must(t, rig.Same("the containers with statistics", fmt.Sprint(measured), "[outer inner main tools]"))

	if figures := r.MustKubectl("get", "--raw", "/api/v1/nodes/node-1/proxy/metrics/cadvisor"); !strings.Contains(figures,
		`container_memory_working_set_bytes{container="tools",image="`+tools+`",namespace="default",pod="several"}`) {
		t.Errorf("cAdvisor's figures are:\n%s", figures)
	}

	// Only the container that fails its probe restarts. Its root keeps its changes, and its /run does not.
	g.ShIn("tools", "touch /tmp/kept /run/app/sick")
	g.Until("restarted", func() bool { return g.IsReady() && g.Named("tools").RestartCount == 1 })
	g.WantShIn("tools", "ls /tmp /run/app | xargs", "/run/app: /tmp: kept")
	testenv.Must(t, rig.Same("the other restarts", g.Container().RestartCount+g.Named("outer").RestartCount, 0))

	// A new image gives a container a fresh root.
	pushToolsImage(r, tools+"-next")
	r.MustKubectl("set", "image", "pod/several", "tools="+tools+"-next")
	g.Until("updated", func() bool { return g.IsReady() && g.Named("tools").Image == tools+"-next" })
	g.WantShIn("tools", "ls /tmp", "")

	// An image that does not fit is refused before it fills the disk. Going back to the old one restarts nothing.
	r.PushImage(tools+"-large", v1.Config{}, rig.Text("large", strings.Repeat("x", 4*rig.MiB)))
	g.ShIn("main", "fallocate -l $(df -k / | awk 'END {print ($4 - int($2 / 32) - 4096) \"k\"}') /filler")
	r.MustKubectl("set", "image", "pod/several", "tools="+tools+"-large")
	g.AwaitEvent(corev1.EventTypeWarning, "ErrImagePull")
	r.MustKubectl("set", "image", "pod/several", "tools="+tools+"-next")
	g.ShIn("main", "rm /filler")

	// An ephemeral container sees the processes of its target, and runs once.
	r.MustKubectl("debug", "several", "--image="+rig.LabImage, "--container=look", "--target=tools", "--profile=general", "--", "sh", "-c", "wc -c </proc/1/root/odd; exit 3")
	g.Until("debugged", func() bool { return g.Named("look").State.Terminated != nil })
	testenv.Must(t, rig.Same("the debugger's end", fmt.Sprint(g.Named("look").State.Terminated.ExitCode, g.IsReady(), " ", g.Logs("--container=look")), "3 true 5\n"))

	// After a crash, the init containers run again, as in a new sandbox of a kubelet. The ephemeral one does not.
	g.ShIn("main", ": >/shared/order; sync")
	testenv.Must(t, syscall.Kill(r.PID(g.VMDir()+"/run"), syscall.SIGKILL))
	g.Until("booted again", func() bool { return g.IsReady() && g.Container().RestartCount == 1 })
	counts := fmt.Sprint(g.Named("first").RestartCount, g.Named("tools").RestartCount, g.Named("look").RestartCount, g.Named("look").State.Terminated.ExitCode)
	testenv.Must(t, rig.Same("the restarts, and the debugger's exit code", counts, "1 3 0 3"))

	log := r.StartKubectl("logs", "--follow", "several", "--container=outer")
	g.ShIn("outer", "echo following >/proc/1/fd/1")
	log.Expect("following")
	g.Remove()
	log.Expect("first\nouter\ninner\nmain\nmain stops\ninner stops\n")
}

func TestFailuresOfOneContainerReadAsOnAKubelet(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	const late = rig.Registry + "/lab/late:1"
	g := r.Create("troubled", "node-2", r.WithSpec("{shareProcessNamespace: true, terminationGracePeriodSeconds: 1}"), r.WithOthers(`
initContainers:
  - {name: flaky, command: [sh, -c, "echo >>/runs; test $(wc -l </runs) = 3"], resources: {limits: {memory: 32Mi}}}
containers:
  - {name: late, image: "`+late+`", resources: {limits: {memory: 32Mi}}}
  - {name: wanting, command: [sleep, "99999"], envFrom: [{secretRef: {name: troubled}}], resources: {limits: {memory: 32Mi}}}`))
	g.AwaitColumns("0/3 Init:CrashLoopBackOff")
	g.AwaitColumns("1/3 ImagePullBackOff")
	if g.Pod.Status.Phase != corev1.PodPending || g.Named("wanting").State.Waiting.Reason != "CreateContainerConfigError" {
		t.Errorf("%v", g.Pod.Status.String())
	}
	pushToolsImage(r, late)
	r.Apply("{apiVersion: v1, kind: Secret, metadata: {name: troubled}}")
	g.AwaitColumns("3/3 Running")
	if text := g.Pod.Status.String(); strings.Contains(text, "Status:False") || g.Message() != "" || g.Named("late").RestartCount != 0 {
		t.Errorf("a mark is left: %s", text)
	}
	g.WantShIn("late", "cat /proc/1/cmdline; ps -o args | grep -c '^httpd'", "/pause\x001")

	// The pod recovers from the end of its pause process.
	r.Kubectl("", "exec", "troubled", "--container=main", "--", "reboot", "-f")
	g.Until("restarted", func() bool { return g.IsReady() && g.Named("late").RestartCount > 0 })
}

func TestAnInitContainerThatFailsEndsAPodThatNeverRestarts(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	g := r.Create("stillborn", "node-2", r.WithSpec("restartPolicy: Never"), r.WithOthers(`
initContainers: [{name: check, command: [sh, -c, "echo no licence; exit 4"], terminationMessagePolicy: FallbackToLogsOnError, resources: {limits: {memory: 32Mi}}}]`))
	g.AwaitColumns("0/1 Init:Error")
	g.Await("failed", "exit code 4")
	ended := g.Named("check").State.Terminated
	testenv.Must(t, rig.Same("its end", fmt.Sprint(g.Pod.Status.Phase, " ", ended.Message, g.Container().State.Waiting.Reason), "Failed no licence\nPodInitializing"))
}

func TestTheCommandIsProcess1AndHasAllOfItsLimit(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	g := r.Create("limited", "node-1", r.WithSpec("terminationGracePeriodSeconds: 1"), r.WithContainer("securityContext: {runAsUser: 1000}"),
		rig.Script(`echo process $$$$; sleep 99999 & wait`))
	g.Await("ready", "")
	g.Sh("echo from a user >/proc/1/fd/1")
	g.AwaitLog("process 1\nfrom a user\n")
	// dd fills a buffer of that size.
	g.WantSh("cat /sys/fs/cgroup/memory.max; dd if=/dev/zero of=/dev/null bs=250M count=1 2>/dev/null && echo fits", "268435456\nfits")
	r.Kubectl("", "exec", "limited", "--", "dd", "if=/dev/zero", "of=/dev/null", "bs=260M", "count=1")
	g.Until("restarted", func() bool { return g.Container().RestartCount == 1 && g.IsReady() })
	ended := g.Container().LastTerminationState.Terminated
	testenv.Must(t, rig.Same("its end", fmt.Sprint(ended.ExitCode, " ", ended.Reason), "137 OOMKilled"))
}

func TestAGuestLoadsItsKernelsModulesAlsoAfterAMove(t *testing.T) {
	r := rig.New(t)
	// The guest moves to a node whose own kernel lacks overlayfs and FAT.
	kernel, fewer := testenv.Value(testenv.Tools(t).Kernel())(t), r.ScratchDir()
	r.Run("sh", "-ec", `cp -r "$(find "$0" -name modules.builtin -printf %h -quit)"/. "$1"; rm -r "$1"/kernel/fs/overlayfs "$1"/kernel/fs/fat`, filepath.Dir(filepath.Dir(kernel)), fewer)
	r.RestartNode2("--guest-modules=" + fewer)

	g := r.Create("modular", "node-1", r.WithSpec("terminationGracePeriodSeconds: 1"))
	g.Await("ready", "")
	g.WantSh("ip link add br0 type bridge && ip link add v0 type veth && tunctl -t tap0 >/dev/null && cut -d' ' -f1 /proc/modules | grep -cxE 'bridge|veth|tun'", "3")
	g.WantSh("echo x >/dev/vdb 2>/dev/null || echo refused", "refused")
	g.Hibernate()
	g.Remove()
	g = r.Create("modular", "node-2", r.WithSpec("terminationGracePeriodSeconds: 1"))
	g.Await("ready", "")
	g.WantSh(`set -e; cd /tmp; mkdir lower upper work merged disk; echo below >lower/file
		mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work none merged; cat merged/file
		truncate -s 8M image; mkdosfs image >/dev/null; mount -o loop -t vfat image disk; : </dev/fuse
		cut -d' ' -f1 /proc/modules | grep -cxE 'overlay|loop|vfat|fuse'`, "below\n4")
}

func TestANewMainImageGetsAFreshRootAndTheEditCanBeUndone(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	const second, third = rig.Registry + "/lab/edited:2", rig.Registry + "/lab/edited:3"
	pushToolsImage(r, second)
	pushToolsImage(r, third)
	settings := r.WithSpec("{terminationGracePeriodSeconds: 1, volumes: [{name: data, emptyDir: {}}]}")
	mounts := r.WithContainer("volumeMounts: [{name: data, mountPath: /data}]")
	g := r.Create("edited", "node-1", settings, mounts)
	g.Await("ready", "")
	change := func(image string) {
		restarts := g.Container().RestartCount
		r.MustKubectl("set", "image", "pod/edited", "main="+image)
		g.Until("on "+image, func() bool {
			return g.IsReady() && g.Container().Image == image && g.Container().RestartCount > restarts
		})
	}
	const show = "echo $FROM $(cat /tmp/mark /data/mark 2>/dev/null)"
	g.Sh("echo first >/tmp/mark; echo volume >/data/mark")
	change(second)
	g.WantSh(show+"; echo second >/tmp/mark", "tools volume")
	change(third)
	g.WantSh(show, "tools volume")

	// The roots travel with the VM, and outlast a crash.
	g.Hibernate()
	g.Remove()
	g = r.Create("edited", "node-2", settings, mounts, rig.WithImage(third))
	g.Await("ready", "")
	g.Sh("echo third >/tmp/mark; sync")
	restarts := g.Container().RestartCount
	testenv.Must(t, syscall.Kill(r.PID(g.VMDir()+"/run"), syscall.SIGKILL))
	g.Until("booted again", func() bool {
		return g.IsReady() && g.Container().RestartCount > restarts
	})
	g.WantSh(show, "tools third volume")
	change(second)
	g.WantSh(show, "tools second volume")
	change(rig.LabImage)
	g.WantSh(show, "first volume")
}

func TestTheOtherContainersRunWhileTheMainImageCannotBePulled(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	const late, data = rig.Registry + "/lab/late-main:1", rig.Registry + "/lab/data:1"
	g := r.Create("headless", "node-1",
		r.WithSpec("{terminationGracePeriodSeconds: 1, volumes: [{name: env, emptyDir: {}}, {name: data, image: {reference: '"+data+"'}}]}"),
		r.WithContainer(`{env: [{name: FOUND, valueFrom: {fileKeyRef: {volumeName: env, path: vars, key: KEY}}}],
			volumeMounts: [{name: data, mountPath: /data}, {name: data, mountPath: /part, subPath: etc}]}`),
		r.WithOthers(`
initContainers:
  - {name: first, command: [sh, -c, "echo KEY=value >/env/vars"], volumeMounts: [{name: env, mountPath: /env}], resources: {limits: {memory: 32Mi}}}
containers:
  - {name: beside, command: [sleep, "99999"], resources: {limits: {memory: 32Mi}}}
  - name: ruled
    command: [sh, -c, "echo >>/runs; test $(wc -l </runs) = 1 && exit 42; exec sleep 99999"]
    restartPolicy: Never
    restartPolicyRules: [{action: Restart, exitCodes: {operator: In, values: [42]}}]
    resources: {limits: {memory: 32Mi}}`), rig.WithImage(late))
	g.AwaitColumns("2/3 ImagePullBackOff")
	pushToolsImage(r, late)
	g.Await("creating", "lab/data")
	pushToolsImage(r, data)
	g.AwaitColumns("3/3 Running")
	g.WantShIn("main", "echo $FROM $FOUND; stat -c %s /data/odd; head -c 4 /part/passwd; touch /data/tmp/new 2>&1 | grep -o Read-only", "tools value\n5\nrootRead-only")
	testenv.Must(t, rig.Same("the restarts", fmt.Sprint(g.Container().RestartCount, g.Named("ruled").RestartCount, " ", g.Container().Image), "0 1 "+late))
}
