package e2e

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

func TestAPodEndsAtItsDeadlineOrBeyondItsVolumesLimit(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	const script = "trap 'echo asked; exit 0' TERM; sleep 99999 & wait"
	late := r.Create("overtime", "node-1", rig.Script(script), r.WithSpec("terminationGracePeriodSeconds: 600"))
	full := r.Create("hoarder", "node-2", rig.Script(script), r.WithSpec("volumes: [{name: small, emptyDir: {sizeLimit: 1Mi}}]"), r.WithContainer("volumeMounts: [{name: small, mountPath: /small}]"))
	late.Await("ready", "")
	r.MustKubectl("patch", "pod", "overtime", "--patch", `{"spec": {"activeDeadlineSeconds": 1}}`)
	full.Await("ready", "")
	full.Sh("head -c 2000000 /dev/zero >/small/file")
	for reason, g := range map[string]*rig.Guest{"DeadlineExceeded": late, "Evicted": full} {
		g.Until("failed", func() bool { return g.Pod.Status.Phase == corev1.PodFailed })
		testenv.Must(t, rig.Same("its end", fmt.Sprint(g.Pod.Status.Reason, " ", g.Container().State.Terminated.ExitCode, " ", g.Logs()), reason+" 0 asked\n"))
	}
}

func TestAHostPortLeadsToItsGuestAndAProbesHostIsReachedFromThere(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	const address = "10.200.0.11:8123"
	g := r.Create("published", "node-1", r.WithSpec("terminationGracePeriodSeconds: 1"), r.WithContainer(`
ports: [{containerPort: 80, hostPort: 8123}]
readinessProbe: {httpGet: {host: localhost, port: 80}, periodSeconds: 1, timeoutSeconds: 60}`), func(pod *corev1.Pod) {
		// The pod has as many host ports as it may.
		for n := range int32(255) {
			pod.Spec.Containers[0].Ports = append(pod.Spec.Containers[0].Ports, corev1.ContainerPort{ContainerPort: 9000 + n, HostPort: 9000 + n, Protocol: corev1.ProtocolUDP})
		}
	})
	neighbour := r.Create("next-door", "node-1", r.WithSpec("terminationGracePeriodSeconds: 1"))
	token := g.Page()
	awaitPage := func() {
		testenv.Eventually(t, func() error {
			page, _ := lab.Get(r.Ctx, "http://"+address)
			return rig.Same("the page", page, token)
		})
	}
	awaitPage()
	neighbour.Await("ready", "")
	neighbour.WantSh("timeout 60 wget -qO- http://"+address, token)

	g.Hibernate()
	testenv.Eventually(t, func() error {
		return rig.Same("the rules of a hibernated pod", strings.Contains(r.Run("nsenter", "--net="+r.NetNS("node-1"), "nft", "list", "ruleset"), "8123"), false)
	})
	g.Wake()
	awaitPage()
	r.Create("usurper", "node-1", r.WithContainer("ports: [{containerPort: 80, hostPort: 10250}]")).Await("failed", "the node's own kubelet port")
}
