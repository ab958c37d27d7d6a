package bench

import (
	"fmt"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

const children = 32

// timeStart creates a pod, and returns the seconds until the API server shows it as Ready.
func timeStart(r *rig.Rig, name string, edits ...func(*corev1.Pod)) (g *rig.Guest, seconds float64) {
	changes := r.Watch(rig.Named(name))
	defer changes.Stop()
	defer time.AfterFunc(testenv.Patience, changes.Stop).Stop()
	seconds = timed(func() {
		g = r.Create(name, "node-1", edits...)
		for change := range changes.ResultChan() {
			g.Pod = change.Object.(*corev1.Pod)
			if g.IsReady() {
				return
			}
		}
		r.Fatalf("%s is not ready: %v", name, g.Pod.Annotations)
	})
	return g, seconds
}

// privateMemory returns the bytes of anonymous memory in a guest's hypervisor. They are the pages that the guest has changed,
// and the hypervisor's own.
func privateMemory(g *rig.Guest) float64 {
	pid := g.PID(filepath.Join(g.VMDir(), "run"))
	return float64(testenv.Value(testenv.Value(procfs.NewProc(pid))(g).NewStatus())(g).RssAnon)
}

func BenchmarkFork(b *testing.B) {
	r := rig.New(b)
	// The scheduler counts requests, and children need far less than their limit.
	size := r.WithContainer("resources: {requests: {cpu: 10m, memory: 128Mi}, limits: {memory: 1Gi}}")
	parent, _ := timeStart(r, "parent", size) // This first start also converts the image, so it is not counted.
	token := parent.Page()

	var cold, forked samples
	for n := range 2*rounds + 1 {
		booted, took := timeStart(r, fmt.Sprint("cold-", n), size, r.WithSpec("terminationGracePeriodSeconds: 1"))
		cold = append(cold, took)
		booted.Remove()
		child, took := timeStart(r, fmt.Sprint("single-", n), size, rig.ForkOf(parent), r.WithSpec("terminationGracePeriodSeconds: 1"))
		forked = append(forked, took)
		child.WantPage(token)
		child.Remove()
	}
	reportTarget(r, 5*forked.median() <= cold.median(), "a child is Ready after %v s, and a cold boot after %v s: %.1f times sooner, of 5", forked, cold, cold.median()/forked.median())

	// The parent fills 400 MiB of its memory, which the children must share and not copy.
	parent.Sh("head -c 16m /dev/urandom >/dev/shm/0; for n in $(seq 24); do cat /dev/shm/0 >/dev/shm/$n; done")
	parent.Until("known to have been paused", func() bool { return parent.Events(corev1.EventTypeNormal, "Copied") == int32(len(forked)) })
	var all []*rig.Guest
	took := timed(func() {
		for n := range children {
			all = append(all, r.Create(fmt.Sprint("child-", n), "node-1", size, rig.ForkOf(parent), r.WithSpec("terminationGracePeriodSeconds: 1")))
		}
		for _, child := range all {
			child.Await("ready", "")
		}
	})
	time.Sleep(idling)
	var private samples
	for _, child := range all {
		child.WantPage(token)
		private = append(private, privateMemory(child)/rig.MiB)
	}
	pauses := parent.Events(corev1.EventTypeNormal, "Copied") - int32(len(forked))
	reportTarget(r, pauses == 1, "%d children of a parent that holds 400 MiB of files are Ready after %.1f s; it was paused %d times, of 1", children, took, pauses)
	reportTarget(r, slices.Max(private) <= rig.GiB/rig.MiB/10.0, "an idle child's private memory: %v MiB, at most %.1f%% of its RAM, of 10%%", private, 100*slices.Max(private)*rig.MiB/rig.GiB)
}
