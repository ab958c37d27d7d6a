package bench

import (
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/torpor/torpor/test/rig"
)

// transfers holds the seconds that each kind of transfer took.
type transfers struct{ first, idle, work, pull samples }

// The rounds alternate between the two settings, so that a drift of the machine's speed affects both alike.
func BenchmarkEncryption(b *testing.B) {
	r := rig.New(b)
	keys := r.ClusterKeys()
	b.Cleanup(func() { r.SetClusterKeys(keys) })
	files := newCorpus(r)
	g, data := createFilled(r, "sealed", "2Gi", files, 1150*rig.MiB)
	token := g.Page()

	hibernate := func(series string) float64 {
		syscall.Sync()
		return r.Increase(func() { hibernateWatching(g) }, series)[0]
	}
	measure := func(took *transfers, keys string) {
		r.SetClusterKeys(keys)
		r.AwaitKeys("node-1", keys)
		forgetPushes(b, data)
		took.first = append(took.first, hibernate(rig.PushSeconds))
		r.CollectGarbage()
		took.pull = append(took.pull, timeColdWake(g, data).whole)
		// The first hibernation after a pull is left out, since the guest is still settling.
		hibernate(rig.HibernateSeconds)
		for range 3 {
			timeWake(g)
			time.Sleep(time.Second)
			took.idle = append(took.idle, hibernate(rig.HibernateSeconds))
		}
		timeWake(g)
		fillMemory(g, "work", files, 100*rig.MiB)
		took.work = append(took.work, hibernate(rig.HibernateSeconds))
		timeWake(g)
	}
	var with, without transfers
	for range rounds + 2 {
		measure(&without, fmt.Sprint("unencrypted\n", keys))
		measure(&with, keys)
	}
	compare := func(what string, with, without samples) {
		ratio := with.median() / without.median()
		reportTarget(r, ratio <= 1.1, "%s: %v s encrypted, %v s plain: %.2f times as long, of 1.1", what, with, without, ratio)
	}
	compare("first push", with.first, without.first)
	compare("hibernate after idling", with.idle, without.idle)
	compare("hibernate after work", with.work, without.work)
	compare("cold pull", with.pull, without.pull)
	g.WantPage(token)
}
