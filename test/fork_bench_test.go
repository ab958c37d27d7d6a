package test

import (
	"fmt"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/test/testenv"
)

const children = 32

// timeStart is from creating a pod until the API server shows it Ready.
func (r *rig) timeStart(name string, edits ...func(*corev1.Pod)) (g *guest, seconds float64) {
	changes := r.watch(named(name))
	defer changes.Stop()
	defer time.AfterFunc(testenv.Patience, changes.Stop).Stop()
	seconds = timed(func() {
		g = r.create(name, "node-1", edits...)
		for change := range changes.ResultChan() {
			if g.pod = change.Object.(*corev1.Pod); g.isReady() {
				return
			}
		}
		r.Fatalf("%s is not ready: %v", name, g.pod.Annotations)
	})
	return g, seconds
}

// private is the memory of a guest's hypervisor that is its alone and in no file: the
// guest's changed pages, and the hypervisor's own.
func (g *guest) private() float64 {
	pid := g.pid(filepath.Join(g.files(), "run"))
	return float64(testenv.Value(testenv.Value(procfs.NewProc(pid))(g).NewStatus())(g).RssAnon)
}

func BenchmarkFork(b *testing.B) {
	r := newRig(b)
	// The scheduler counts requests, and children need far less than their limit.
	size := r.withContainer("resources: {requests: {cpu: 10m, memory: 128Mi}, limits: {memory: 1Gi}}")
	parent, _ := r.timeStart("parent", size) // It also converts the image.
	token := parent.page()

	var cold, forked samples
	for n := range 2*rounds + 1 {
		booted, took := r.timeStart(fmt.Sprint("cold-", n), size, r.with("terminationGracePeriodSeconds: 1"))
		cold = append(cold, took)
		booted.remove()
		child, took := r.timeStart(fmt.Sprint("single-", n), size, forkOf(parent), r.with("terminationGracePeriodSeconds: 1"))
		forked = append(forked, took)
		child.wantPage(token)
		child.remove()
	}
	r.target(5*forked.median() <= cold.median(), "a child is Ready after %v s, and a cold boot after %v s: %.1f times sooner, of 5", forked, cold, cold.median()/forked.median())

	// What the parent holds is what a child must not need again.
	parent.sh("head -c 16m /dev/urandom >/dev/shm/0; for n in $(seq 24); do cat /dev/shm/0 >/dev/shm/$n; done")
	parent.until("known to have been paused", func() bool { return parent.events(corev1.EventTypeNormal, "Copied") == int32(len(forked)) })
	var all []*guest
	took := timed(func() {
		for n := range children {
			all = append(all, r.create(fmt.Sprint("child-", n), "node-1", size, forkOf(parent), r.with("terminationGracePeriodSeconds: 1")))
		}
		for _, child := range all {
			child.await("ready", "")
		}
	})
	time.Sleep(idling)
	var private samples
	for _, child := range all {
		child.wantPage(token)
		private = append(private, child.private()/mib)
	}
	pauses := parent.events(corev1.EventTypeNormal, "Copied") - int32(len(forked))
	r.target(pauses == 1, "%d children of a parent that holds 400 MiB of files are Ready after %.1f s; it was paused %d times, of 1", children, took, pauses)
	r.target(slices.Max(private) <= gib/mib/10.0, "an idle child's private memory: %v MiB, at most %.1f%% of its RAM, of 10%%", private, 100*slices.Max(private)*mib/gib)
}
