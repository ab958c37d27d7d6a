package bench

import (
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// BenchmarkBoot compares boots with those of the oldest release, which runs on the second host meanwhile.
func BenchmarkBoot(b *testing.B) {
	const released = "released"
	r := rig.New(b)
	r.Cleanup(func() { r.RestoreHost("node-2", released) })
	r.RunPrograms("node-2", released, testenv.OldestRelease(b), r.SharedCredentials())
	onRelease := func(pod *corev1.Pod) { pod.Spec.NodeSelector[corev1.LabelHostname] = released }
	twoMore := r.WithOthers(`
containers:
  - {name: second, command: [sleep, "99999"], resources: {limits: {memory: 32Mi}}}
  - {name: third, command: [sleep, "99999"], resources: {limits: {memory: 32Mi}}}`)

	var old, one, three samples
	for n := range 2*rounds + 2 {
		for name, kind := range map[string]struct {
			times *samples
			edit  func(*corev1.Pod)
		}{"old": {&old, onRelease}, "one": {&one, func(*corev1.Pod) {}}, "three": {&three, twoMore}} {
			g, took := timeStart(r, fmt.Sprint(name, "-", n), kind.edit, r.WithSpec("terminationGracePeriodSeconds: 1"))
			// The first start also converts the image.
			if n > 0 {
				*kind.times = append(*kind.times, took)
			}
			g.Remove()
		}
	}
	reportTarget(r, one.median() <= 0.5*old.median(), "a pod of one container is Ready after %v s, and under the oldest release after %v s: %.2f times as long, of 0.5", one, old, one.median()/old.median())
	reportTarget(r, three.median() <= 1.5*old.median(), "a pod of three is Ready after %v s: %.2f times as long as one under that release, of 1.5", three, three.median()/old.median())
}
