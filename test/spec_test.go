package test

import (
	"fmt"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/test/testenv"
)

const tokenFile = "/var/run/secrets/kubernetes.io/serviceaccount/token"

// wantOwnToken asks the API server whose the guest's token is.
func (g *guest) wantOwnToken(file string, audiences ...string) {
	g.Helper()
	review := &authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: g.sh("cat " + file), Audiences: audiences}}
	status := testenv.Value(g.client.AuthenticationV1().TokenReviews().Create(g.ctx, review, metav1.CreateOptions{}))(g).Status
	if pods := status.User.Extra["authentication.kubernetes.io/pod-uid"]; !status.Authenticated || len(pods) != 1 || pods[0] != string(g.pod.UID) {
		g.Errorf("the token in %s is not the pod's: %+v", file, status)
	}
}

func TestAGuestGetsItsEnvironmentVolumesAndNames(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.apply(`{apiVersion: v1, kind: Service, metadata: {name: my-db}, spec: {clusterIP: 10.202.0.77, ports: [{name: sql, port: 5432}]}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {COLOUR: blue, SHADE: covered, old: going}, binaryData: {blob: AP8K}}`)
	spec := []func(*corev1.Pod){
		script(`echo "$(CFG_COLOUR) $PASSWORD"; exec sleep 99999`), annotated("note", "two\nlines"),
		r.with(`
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
		r.withContainer(`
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
	g := r.create("furnished", "node-1", spec...)
	g.await("creating", `the Secret "keys" does not exist`)
	if waiting := g.container().State.Waiting; g.pod.Status.Phase != corev1.PodPending || waiting.Reason != "CreateContainerConfigError" {
		t.Errorf("without its Secret the pod is %v", g.pod.Status.String())
	}
	r.apply(`{apiVersion: v1, kind: Secret, metadata: {name: keys}, stringData: {password: "p$$w 'd", other: x}}`)
	g.await("ready", "")

	for line, want := range map[string]string{
		`echo "$CFG_COLOUR|$PASSWORD|$POD|$IP|$HOST|$NOTE|$MEMORY|$CPUS"`:               "blue|p$$w 'd|furnished|" + g.pod.Status.PodIP + "|10.200.0.11|two\nlines|256|1",
		"echo $MY_DB_SERVICE_HOST $MY_DB_SERVICE_PORT_SQL $MY_DB_PORT $KUBERNETES_PORT": "10.202.0.77 5432 tcp://10.202.0.77:5432 tcp://10.202.0.1:443",
		"id -u; id -G; cat /proc/sys/net/core/somaxconn; ulimit -n; ulimit -Hn":         "1000\n2000 3000 4000\n777\n65536\n1048576",
		"hostname; grep -e desk -e printer /etc/hosts":                                  "desk\n" + g.pod.Status.PodIP + "\tdesk.floor.default.svc.cluster.local\tdesk\n10.1.2.3\tprinter\tprinter.office",
		"cat /etc/resolv.conf": "search office\nnameserver 10.200.0.1\nnameserver 10.9.9.9\noptions ndots:2",
		"echo /etc/app/* /etc/app/keys/*/* $(ls /absent); od -An -tx1 /etc/app/blob":     "/etc/app/COLOUR /etc/app/SHADE /etc/app/blob /etc/app/keys /etc/app/old /etc/app/keys/deep/password\n 00 ff 0a",
		"stat -Lc '%a %g' /etc/app/keys/deep/password; cat /etc/colour /about/cpu":       "440 3000\nblue100",
		"echo kept >/mine/file; cat /view/pods/furnished/file; stat -c %g /mine/file":    "kept\n3000",
		"touch /view/x /etc/app/x /etc/colour 2>&1 | grep -c Read-only":                  "3",
		"echo held >/fast/small; head -c 2000000 /dev/zero >/fast/big; wc -c </fast/big": "1044480",
	} {
		g.wantSh(line, want)
	}
	g.wantOwnToken(tokenFile)
	g.wantOwnToken("/about/token", "vault")

	// Files follow their sources, but for a subPath. That and the environment change at the next start.
	r.output("patch", "configmap", "settings", "--patch", `{"data": {"COLOUR": "red", "old": null, "new": "here"}}`)
	r.output("label", "pod", "furnished", "tier=gold")
	g.awaitSh("echo $(cat /etc/app/COLOUR) /etc/app/[no]* $(cat /about/labels /etc/colour) $CFG_COLOUR", `red /etc/app/new example="desk" tier="gold"blue blue`)
	g.wantSh("cat /etc/app/SHADE", "p$$w 'd")
	r.kubectl("", "exec", "furnished", "--", "killall", "sleep")
	g.until("restarted", func() bool { return g.isReady() && g.container().RestartCount == 1 })
	g.wantSh("cat /etc/colour /mine/file /fast/small", "redkept\nheld")
	testenv.Must(t, same("the logs", g.logs("--previous")+g.logs(), "blue p$$w 'd\nred p$$w 'd\n"))

	// A successor continues the VM. By the time that it is Ready, the files are its own.
	g.hibernate()
	g.remove()
	r.output("delete", "secret", "keys")
	g = r.create("furnished", "node-2", spec...)
	g.await("creating", `the Secret "keys" does not exist`)
	r.output("create", "secret", "generic", "keys", "--from-literal=password=rotated")
	g.await("ready", "")
	g.wantOwnToken(tokenFile)
	g.wantSh("cat /etc/app/keys/deep/password /fast/small; grep -c "+g.pod.Status.PodIP+" /etc/hosts", "rotatedheld\n1")
	g.awaitLog("red p$$w 'd")
}

func TestProbesDecideReadinessAndRestarts(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	g := r.create("probed", "node-2", script(`trap 'echo terminated; exit 0' TERM; touch /dev/shm/alive; httpd -h /dev/shm; sleep 99999 & wait`),
		r.with("restartPolicy: OnFailure"), r.withContainer(`
startupProbe: {exec: {command: [ls, /dev/shm/started]}, periodSeconds: 1, timeoutSeconds: 60, failureThreshold: 1000}
readinessProbe: {httpGet: {path: /ready, port: 80}, periodSeconds: 1, timeoutSeconds: 60, failureThreshold: 1}
livenessProbe: {exec: {command: [ls, /dev/shm/alive]}, periodSeconds: 1, timeoutSeconds: 60, failureThreshold: 2}`))
	g.await("creating", "the startup probe failed: exit code 1: ls: /dev/shm/started: No such file")
	if c := g.container(); *c.Started || c.State.Running == nil || g.pod.Status.PodIP == "" {
		t.Errorf("before its startup probe passes: %v", g.pod.Status.String())
	}
	g.sh("touch /dev/shm/started")
	g.await("creating", "the readiness probe failed: HTTP status 404")
	g.awaitEvent(corev1.EventTypeWarning, "Unhealthy")
	g.sh("touch /dev/shm/ready; rm /dev/shm/started")
	g.await("ready", "")

	// A wake does not repeat a startup probe that has passed.
	g.hibernate()
	g.wake()
	g.await("ready", "")
	g.sh("rm /dev/shm/ready")
	g.await("creating", "HTTP status 404")
	testenv.Must(t, same("restarts", g.container().RestartCount, 0))

	g.sh("touch /dev/shm/ready /dev/shm/started; rm /dev/shm/alive")
	g.until("restarted", func() bool { return g.isReady() && g.container().RestartCount == 1 })
	g.awaitEvent(corev1.EventTypeNormal, "Killing")
	testenv.Must(t, same("the previous log", g.logs("--previous"), "terminated\n"))
}

func TestAFailingCommandBacksOffAndSaysHowItEnded(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	g := r.create("failing", "node-1", r.with("restartPolicy: OnFailure"), script(`
		echo >>/runs; case $(wc -l </runs) in
		1) exit 1 ;;
		2) echo second; printf 'no database' >/dev/termination-log; exit 3 ;;
		esac`))
	history := testenv.Value(r.client.CoreV1().Pods(g.pod.Namespace).Watch(t.Context(), metav1.SingleObject(g.pod.ObjectMeta)))(t)
	defer history.Stop()
	g.until("completed", func() bool { return g.pod.Status.Phase == corev1.PodSucceeded })
	g.awaitEvent(corev1.EventTypeWarning, "BackOff")
	if ended := g.container().State.Terminated; g.container().RestartCount != 2 || ended.Reason != "Completed" || g.logs("--previous") != "second\n" {
		t.Errorf("%v", g.pod.Status.String())
	}
	for change := range history.ResultChan() {
		g.pod = change.Object.(*corev1.Pod)
		if c, last := g.container(), g.container().LastTerminationState.Terminated; c.RestartCount == 1 && c.State.Waiting != nil && c.State.Waiting.Reason == "CrashLoopBackOff" {
			testenv.Must(t, same("the last state", fmt.Sprint(last.ExitCode, " ", last.Reason, " ", last.Message), "3 Error no database"))
			return
		} else if g.pod.Status.Phase == corev1.PodSucceeded {
			t.Fatal("the pod never backed off")
		}
	}
}

func TestWhatKeepsACommandFromRunningIsSaid(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.create("rooted", "node-2", r.withContainer("securityContext: {runAsNonRoot: true}")).await("creating", "would run as root; set runAsUser")
	g := r.create("hooked", "node-2", r.with("{restartPolicy: Never, volumes: [{name: etc, emptyDir: {}}]}"), r.withContainer(`
volumeMounts: [{name: etc, mountPath: /etc}]
lifecycle: {postStart: {exec: {command: [sh, -c, "cat /etc/resolv.conf; exit 1"]}}}`))
	const says = "the postStart hook failed: exit code 1: nameserver 10.200.0.1"
	g.await("failed", says)
	testenv.Must(t, same("the log", g.logs(), "torpor: "+says+"\n"))
}

func TestACommandThatTakesAllMemoryIsSaidTo(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	g := r.create("greedy", "node-2", r.with("restartPolicy: Never"), r.withContainer("terminationMessagePolicy: FallbackToLogsOnError"),
		script("echo eating; exec tail /dev/zero"))
	g.until("failed", func() bool { return g.pod.Status.Phase == corev1.PodFailed })
	ended := g.container().State.Terminated
	testenv.Must(t, same("its end", fmt.Sprint(ended.ExitCode, " ", ended.Reason, " ", ended.Message), "137 OOMKilled eating\n"))
}

func TestADeletedCommandIsAskedToEndAndThenMadeTo(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	polite := r.create("polite", "node-1", r.with("terminationGracePeriodSeconds: 3600"),
		script(`trap 'cat /hooks; echo leaving; exit 9' TERM; httpd -v -f -h /tmp 2>>/hooks & wait`), r.withContainer(`
lifecycle:
  postStart: {exec: {command: [sh, -c, "echo started >>/hooks"]}}
  preStop: {httpGet: {path: /goodbye, port: 80}}`))
	deaf := r.create("deaf", "node-1", r.with("terminationGracePeriodSeconds: 5"), script(`trap 'echo no' TERM; echo here; while :; do sleep 9999 & wait; done`))

	polite.await("ready", "")
	polite.sh("echo noted >/proc/1/fd/1")
	log := r.begin("logs", "--follow", "polite")
	log.expect("noted")
	r.output("patch", "pod", "polite", "--type=merge", "--patch", `{"metadata":{"finalizers":["example.com/hold"]}}`)
	r.output("delete", "pod", "polite", "--wait=false")
	log.expect(`(?s)started\n.*response:404\nleaving\n`)
	polite.until("failed", func() bool { return polite.pod.Status.Phase == corev1.PodFailed })
	r.output("patch", "pod", "polite", "--type=merge", "--patch", `{"metadata":{"finalizers":null}}`)
	testenv.Must(t, same("the exit code", polite.container().State.Terminated.ExitCode, 9))

	deaf.await("ready", "")
	log = r.begin("logs", "--follow", "deaf")
	log.expect("here")
	deaf.sh("kill 1")
	log.expect("no\n")
	deaf.remove()
	log.expect("no\n")
}

func TestAnInteractiveRunGetsItsInputAndEnds(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	g := r.create("once", "node-2", r.with("restartPolicy: Never"), r.withContainer("{command: [tr, a-z, A-Z], stdin: true, stdinOnce: true}"))
	shell := r.create("shell", "node-2", r.with("restartPolicy: Never"), r.withContainer("{command: [sh], stdin: true, stdinOnce: true, tty: true}"))
	g.await("ready", "")
	if got := r.kubectl("shout\n", "attach", "-i", "once"); !strings.HasSuffix(got.stdout, "SHOUT\n") {
		t.Errorf("%+v", got)
	}
	g.until("completed", func() bool { return g.pod.Status.Phase == corev1.PodSucceeded })

	shell.await("ready", "")
	s := r.begin("attach", "shell", "-it")
	s.insist("stty size", "24 80")
	s.insist("code=5; echo set$code", "set5")
	shell.hibernate()
	shell.wake()
	shell.await("ready", "")
	s = r.begin("attach", "shell", "-it")
	s.insist("echo kept$code", "kept5")
	s.send("exit $code\n")
	shell.await("failed", "exit code 5")
	s.exitCode()
}
