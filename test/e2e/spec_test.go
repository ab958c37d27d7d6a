package e2e

import (
	"fmt"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

const tokenFile = "/var/run/secrets/kubernetes.io/serviceaccount/token"

// wantOwnToken checks with the API server that the token in a file of the guest belongs to the guest's pod.
func wantOwnToken(g *rig.Guest, file string, audiences ...string) {
	g.Helper()
	review := &authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: g.Sh("cat " + file), Audiences: audiences}}
	status := testenv.Value(g.Client.AuthenticationV1().TokenReviews().Create(g.Ctx, review, metav1.CreateOptions{}))(g).Status
	if pods := status.User.Extra["authentication.kubernetes.io/pod-uid"]; !status.Authenticated || len(pods) != 1 || pods[0] != string(g.Pod.UID) {
		g.Errorf("the token in %s is not the pod's: %+v", file, status)
	}
}

func TestAGuestGetsItsEnvironmentVolumesAndNames(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	r.Apply(`{apiVersion: v1, kind: Service, metadata: {name: my-db}, spec: {clusterIP: 10.202.0.77, ports: [{name: sql, port: 5432}]}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {COLOUR: blue, SHADE: covered, old: going}, binaryData: {blob: AP8K}}`)
	spec := []func(*corev1.Pod){
		rig.Script(`echo "$(CFG_COLOUR) $PASSWORD"; sleep 99999 & wait 2>/dev/null`), rig.Annotated("note", "two\nlines"),
		r.WithSpec(`
hostname: desk
subdomain: floor
hostAliases: [{ip: 10.1.2.3, hostnames: [printer, printer.office]}]
dnsConfig: {nameservers: [10.9.9.9], searches: [office], options: [{name: ndots, value: "2"}]}
securityContext: {runAsUser: 1000, runAsGroup: 2000, fsGroup: 3000, supplementalGroups: [4000], sysctls: [{name: net.core.somaxconn, value: "777"}]}
volumes:
  - {name: settings, configMap: {name: settings}}
  - {name: keys, secret: {secretName: keys, defaultMode: 0400, items: [{key: password, path: deep/password}]}}
  - {name: absent, configMap: {name: absent, optional: true}}
  - {name: scratch, emptyDir: {}}
  - {name: fast, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
  - name: about
    projected:
      sources:
        - serviceAccountToken: {path: token, audience: vault, expirationSeconds: 600}
        - downwardAPI: {items: [{path: labels, fieldRef: {fieldPath: metadata.labels}}, {path: cpu, resourceFieldRef: {containerName: main, resource: requests.cpu, divisor: 1m}}]}`),
		r.WithContainer(`
envFrom: [{prefix: CFG_, configMapRef: {name: settings}}, {secretRef: {name: absent, optional: true}}]
env:
  - {name: PASSWORD, valueFrom: {secretKeyRef: {name: keys, key: password}}}
  - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  - {name: IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  - {name: HOST, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
  - {name: NOTE, valueFrom: {fieldRef: {fieldPath: "metadata.annotations['note']"}}}
  - {name: MEMORY, valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: 1Mi}}}
  - {name: CPUS, valueFrom: {resourceFieldRef: {resource: limits.cpu}}}
volumeMounts:
  - {name: keys, mountPath: /etc/app/keys}
  - {name: settings, mountPath: /etc/app}
  - {name: settings, mountPath: /etc/colour, subPath: COLOUR}
  - {name: keys, mountPath: /etc/app/SHADE, subPath: deep/password}
  - {name: absent, mountPath: /absent}
  - {name: scratch, mountPath: /scratch}
  - {name: scratch, mountPath: /mine, subPathExpr: "pods/$(POD)"}
  - {name: scratch, mountPath: /view, readOnly: true}
  - {name: fast, mountPath: /fast}
  - {name: about, mountPath: /about}`),
	}
	g := r.Create("furnished", "node-1", spec...)
	g.Await("creating", `the Secret "keys" does not exist`)
	if waiting := g.Container().State.Waiting; g.Pod.Status.Phase != corev1.PodPending || waiting.Reason != "CreateContainerConfigError" {
		t.Errorf("without its Secret the pod is %v", g.Pod.Status.String())
	}
	r.Apply(`{apiVersion: v1, kind: Secret, metadata: {name: keys}, stringData: {password: "p$$w 'd", other: x}}`)
	g.Await("ready", "")

	for line, want := range map[string]string{
		`echo "$CFG_COLOUR|$PASSWORD|$POD|$IP|$HOST|$NOTE|$MEMORY|$CPUS"`:               "blue|p$$w 'd|furnished|" + g.Pod.Status.PodIP + "|10.200.0.11|two\nlines|256|1",
		"echo $MY_DB_SERVICE_HOST $MY_DB_SERVICE_PORT_SQL $MY_DB_PORT $KUBERNETES_PORT": "10.202.0.77 5432 tcp://10.202.0.77:5432 tcp://10.202.0.1:443",
		"id -u; id -G; cat /proc/sys/net/core/somaxconn; ulimit -n; ulimit -Hn":         "1000\n2000 3000 4000\n777\n65536\n1048576",
		"hostname; grep -e desk -e printer /etc/hosts":                                  "desk\n" + g.Pod.Status.PodIP + "\tdesk.floor.default.svc.cluster.local\tdesk\n10.1.2.3\tprinter\tprinter.office",
		"cat /etc/resolv.conf": "search default.svc.cluster.local svc.cluster.local cluster.local office\nnameserver 10.202.0.10\nnameserver 10.9.9.9\noptions ndots:2",
		"echo /etc/app/* /etc/app/keys/*/* $(ls /absent); od -An -tx1 /etc/app/blob":     "/etc/app/COLOUR /etc/app/SHADE /etc/app/blob /etc/app/keys /etc/app/old /etc/app/keys/deep/password\n 00 ff 0a",
		"stat -Lc '%a %g' /etc/app/keys/deep/password; cat /etc/colour /about/cpu":       "440 3000\nblue100",
		"echo kept >/mine/file; cat /view/pods/furnished/file; stat -c %g /mine/file":    "kept\n3000",
		"touch /view/x /etc/app/x /etc/colour 2>&1 | grep -c Read-only":                  "3",
		"echo held >/fast/small; head -c 2000000 /dev/zero >/fast/big; wc -c </fast/big": "1044480",
	} {
		g.WantSh(line, want)
	}
	wantOwnToken(g, tokenFile)
	wantOwnToken(g, "/about/token", "vault")

	// Mounted files follow their sources. A subPath mount and the environment change only at the next restart.
	r.MustKubectl("patch", "configmap", "settings", "--patch", `{"data": {"COLOUR": "red", "old": null, "new": "here"}}`)
	r.MustKubectl("label", "pod", "furnished", "tier=gold")
	g.AwaitSh("echo $(cat /etc/app/COLOUR) /etc/app/[no]* $(cat /about/labels /etc/colour) $CFG_COLOUR", `red /etc/app/new example="desk" tier="gold"blue blue`)
	g.WantSh("cat /etc/app/SHADE", "p$$w 'd")
	r.Kubectl("", "exec", "furnished", "--", "killall", "sleep")
	g.Until("restarted", func() bool { return g.IsReady() && g.Container().RestartCount == 1 })
	g.WantSh("cat /etc/colour /mine/file /fast/small", "redkept\nheld")
	testenv.Must(t, rig.Same("the logs", g.Logs("--previous")+g.Logs(), "blue p$$w 'd\nred p$$w 'd\n"))

	// A replacement pod continues the VM, and has its own files mounted by the time that it is Ready.
	g.Hibernate()
	g.Remove()
	r.MustKubectl("delete", "secret", "keys")
	g = r.Create("furnished", "node-2", spec...)
	g.Await("creating", `the Secret "keys" does not exist`)
	r.MustKubectl("create", "secret", "generic", "keys", "--from-literal=password=rotated")
	g.Await("ready", "")
	wantOwnToken(g, tokenFile)
	g.WantSh("cat /etc/app/keys/deep/password /fast/small; grep -c "+g.Pod.Status.PodIP+" /etc/hosts", "rotatedheld\n1")
	g.AwaitLog("red p$$w 'd")
}

func TestProbesDecideReadinessAndRestarts(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	g := r.Create("probed", "node-2", rig.Script(`trap 'echo terminated; exit 0' TERM; touch /dev/shm/alive; httpd -h /dev/shm; sleep 99999 & wait`),
		r.WithSpec("{restartPolicy: OnFailure, terminationGracePeriodSeconds: 600}"), r.WithContainer(`
startupProbe: {exec: {command: [ls, /dev/shm/started]}, periodSeconds: 1, timeoutSeconds: 60, failureThreshold: 1000}
readinessProbe: {httpGet: {path: /ready, port: 80}, periodSeconds: 1, timeoutSeconds: 60, failureThreshold: 1}
livenessProbe: {exec: {command: [ls, /dev/shm/alive]}, periodSeconds: 1, timeoutSeconds: 60, failureThreshold: 2}`))
	g.Await("creating", "the startup probe failed: exit code 1: ls: /dev/shm/started: No such file")
	if c := g.Container(); *c.Started || c.State.Running == nil || g.Pod.Status.PodIP == "" {
		t.Errorf("before its startup probe passes: %v", g.Pod.Status.String())
	}
	g.Sh("touch /dev/shm/started")
	g.Await("creating", "the readiness probe failed: HTTP status 404")
	g.AwaitEvent(corev1.EventTypeWarning, "Unhealthy")
	g.Sh("touch /dev/shm/ready; rm /dev/shm/started")
	g.Await("ready", "")

	// A wake does not repeat a startup probe that has passed.
	g.Hibernate()
	g.Wake()
	g.Await("ready", "")
	g.Sh("rm /dev/shm/ready")
	g.Await("creating", "HTTP status 404")
	testenv.Must(t, rig.Same("restarts", g.Container().RestartCount, 0))

	g.Sh("touch /dev/shm/ready /dev/shm/started; rm /dev/shm/alive")
	g.Until("restarted", func() bool { return g.IsReady() && g.Container().RestartCount == 1 })
	g.AwaitEvent(corev1.EventTypeNormal, "Killing")
	testenv.Must(t, rig.Same("the previous log", g.Logs("--previous"), "terminated\n"))
}

func TestAFailingCommandBacksOffAndSaysHowItEnded(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	g := r.Create("failing", "node-1", r.WithSpec("restartPolicy: OnFailure"), rig.Script(`
		echo >>/runs; case $(wc -l </runs) in
		1) exit 1 ;;
		2) echo second; printf 'no database' >/dev/termination-log; exit 3 ;;
		esac`))
	history := testenv.Value(r.Client.CoreV1().Pods(g.Pod.Namespace).Watch(t.Context(), metav1.SingleObject(g.Pod.ObjectMeta)))(t)
	defer history.Stop()
	g.Until("completed", func() bool { return g.Pod.Status.Phase == corev1.PodSucceeded })
	g.AwaitEvent(corev1.EventTypeWarning, "BackOff")
	if ended := g.Container().State.Terminated; g.Container().RestartCount != 2 || ended.Reason != "Completed" || g.Logs("--previous") != "second\n" {
		t.Errorf("%v", g.Pod.Status.String())
	}
	for change := range history.ResultChan() {
		g.Pod = change.Object.(*corev1.Pod)
		if c, last := g.Container(), g.Container().LastTerminationState.Terminated; c.RestartCount == 1 && c.State.Waiting != nil && c.State.Waiting.Reason == "CrashLoopBackOff" {
			testenv.Must(t, rig.Same("the last state", fmt.Sprint(last.ExitCode, " ", last.Reason, " ", last.Message), "3 Error no database"))
			return
		} else if g.Pod.Status.Phase == corev1.PodSucceeded {
			t.Fatal("the pod never backed off")
		}
	}
}

func TestWhatKeepsACommandFromRunningIsSaid(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	r.Create("rooted", "node-2", r.WithContainer("securityContext: {runAsNonRoot: true}")).Await("creating", "would run as root; set runAsUser")
	g := r.Create("hooked", "node-2", r.WithSpec("{restartPolicy: Never, volumes: [{name: etc, emptyDir: {}}]}"), r.WithContainer(`
volumeMounts: [{name: etc, mountPath: /etc}]
lifecycle: {postStart: {exec: {command: [sh, -c, "grep nameserver /etc/resolv.conf; exit 1"]}}}`))
	const says = "the postStart hook failed: exit code 1: nameserver 10.202.0.10"
	g.Await("failed", says)
	testenv.Must(t, rig.Same("the log", g.Logs(), "torpor: "+says+"\n"))
}

func TestACommandThatTakesAllMemoryIsSaidTo(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	g := r.Create("greedy", "node-2", r.WithSpec("restartPolicy: Never"), r.WithContainer("terminationMessagePolicy: FallbackToLogsOnError"),
		rig.Script("echo eating; exec tail /dev/zero"))
	g.Until("failed", func() bool { return g.Pod.Status.Phase == corev1.PodFailed })
	ended := g.Container().State.Terminated
	testenv.Must(t, rig.Same("its end", fmt.Sprint(ended.ExitCode, " ", ended.Reason, " ", ended.Message), "137 OOMKilled eating\n"))
}

func TestADeletedCommandIsAskedToEndAndThenMadeTo(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	polite := r.Create("polite", "node-1", r.WithSpec("terminationGracePeriodSeconds: 3600"),
		rig.Script(`trap 'cat /hooks; echo leaving; exit 9' TERM; httpd -v -f -h /tmp 2>>/hooks & wait`), r.WithContainer(`
lifecycle:
  postStart: {exec: {command: [sh, -c, "echo started >>/hooks"]}}
  preStop: {httpGet: {path: /goodbye, port: 80}}`))
	deaf := r.Create("deaf", "node-1", r.WithSpec("terminationGracePeriodSeconds: 5"), rig.Script(`trap 'echo no' TERM; echo here; while :; do sleep 9999 & wait; done`))

	polite.Await("ready", "")
	polite.Sh("echo noted >/proc/1/fd/1")
	log := r.StartKubectl("logs", "--follow", "polite")
	log.Expect("noted")
	r.MustKubectl("patch", "pod", "polite", "--type=merge", "--patch", `{"metadata":{"finalizers":["example.com/hold"]}}`)
	r.MustKubectl("delete", "pod", "polite", "--wait=false")
	log.Expect(`(?s)started\n.*response:404\nleaving\n`)
	polite.Until("failed", func() bool { return polite.Pod.Status.Phase == corev1.PodFailed })
	r.MustKubectl("patch", "pod", "polite", "--type=merge", "--patch", `{"metadata":{"finalizers":null}}`)
	testenv.Must(t, rig.Same("the exit code", polite.Container().State.Terminated.ExitCode, 9))

	deaf.Await("ready", "")
	log = r.StartKubectl("logs", "--follow", "deaf")
	log.Expect("here")
	deaf.Sh("kill 1")
	log.Expect("no\n")
	deaf.Remove()
	log.Expect("no\n")
}

func TestAnInteractiveRunGetsItsInputAndEnds(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	g := r.Create("once", "node-2", r.WithSpec("restartPolicy: Never"), r.WithContainer("{command: [tr, a-z, A-Z], stdin: true, stdinOnce: true}"))
	shell := r.Create("shell", "node-2", r.WithSpec("restartPolicy: Never"), r.WithContainer("{command: [sh], stdin: true, stdinOnce: true, tty: true}"))
	g.Await("ready", "")
	if got := r.Kubectl("shout\n", "attach", "-i", "once"); !strings.HasSuffix(got.Stdout, "SHOUT\n") {
		t.Errorf("%+v", got)
	}
	g.Until("completed", func() bool { return g.Pod.Status.Phase == corev1.PodSucceeded })

	shell.Await("ready", "")
	s := r.StartKubectl("attach", "shell", "-it")
	s.SendUntil("stty size", "24 80")
	s.SendUntil("code=5; echo set$code", "set5")
	shell.Hibernate()
	shell.Wake()
	shell.Await("ready", "")
	s = r.StartKubectl("attach", "shell", "-it")
	s.SendUntil("echo kept$code", "kept5")
	s.Send("exit $code\n")
	shell.Await("failed", "exit code 5")
	s.ExitCode()
}
