package machine_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	ggcr "github.com/google/go-containerregistry/pkg/registry"

	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/netwatch/dhcp"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/testenv"
)

func expiring(c *machine.Config) { c.KeepUnclaimed = time.Nanosecond }

func TestAnOnlyCopyNeverExpires(t *testing.T) {
	for _, want := range []lifecycle.Want{lifecycle.Keep, lifecycle.Release} {
		onFakeClock(t, func(n *node) {
			memory := n.run("a")
			n.leave("a", want)
			time.Sleep(time.Hour)
			n.restart()
			n.Sweep(nil)
			time.Sleep(time.Hour)
			n.wantMetric("torpor_vms", "unclaimed", 1)
			if n.metric("torpor_snapshot_store_bytes", "only") == 0 {
				n.Error("the copy is not counted as an only one")
			}
			n.resume("b", memory)
		}, func(c *machine.Config) { c.KeepUnclaimed, c.ReviewEvery = 10*time.Minute, time.Minute })
	}
}

func TestTheRemainsOfAnOnlyCopyOutlastItsPod(t *testing.T) {
	onFakeClock(t, func(n *node) {
		memory := n.run("a")
		description := n.data(n.hibernate("a"), "snapshot.json")
		testenv.Must(n, os.Rename(description, description+".away"))
		n.Set(pod("a", lifecycle.Run))
		n.await("a", lifecycle.Failed, "put either copy back")
		n.leave("a", lifecycle.Delete)
		n.Set(pod("b", lifecycle.Run))
		n.await("b", lifecycle.Creating, "is on this node, and cannot be used")
		testenv.Must(n, os.Rename(description+".away", description))
		n.resume("b", memory)

		n.hibernate("b")
		testenv.Must(n, os.Remove(description))
		n.leave("b", lifecycle.Release)
		if n.run("c", declaredLost) == memory {
			n.Error("a damaged snapshot woke")
		}
		n.awaitEvent("Superseded")
		testenv.Value(os.Stat(filepath.Join(filepath.Dir(description), "disk")))(n)
	}, func(c *machine.Config) { c.KeepUnclaimed, c.ReviewEvery = time.Second, time.Minute })
}

func TestACopyGoesOnlyOnceTheRegistrysHasBeenReadWhole(t *testing.T) {
	harms := map[string]func(*node, *testenv.Registry){
		"no tag":     func(n *node, _ *testenv.Registry) { n.untag() },
		"no blob":    func(n *node, r *testenv.Registry) { testenv.Must(n, os.Remove(r.Largest())) },
		"a bad blob": func(n *node, r *testenv.Registry) { testenv.Flip(n, r.Largest(), 5000) },
	}
	for what, harm := range harms {
		for how, want := range map[string]lifecycle.Want{"its time is up": lifecycle.Keep, "its pod is deleted": lifecycle.Release} {
			t.Run(what+" when "+how, func(t *testing.T) {
				registry, one, two := twoReviewing(t, expiring)
				memory := one.run("a")
				disk := one.work("a", mib)
				one.hibernate("a")
				one.stop()
				harm(one, registry)
				testenv.Must(t, one.start())
				one.leave("a", want)
				one.awaitEmpty()
				two.resume("b", memory)
				two.wantDisk("b", disk)
			})
		}
	}
}

func TestADeletedPodDoesNotWaitForItsSpareCopyToGo(t *testing.T) {
	registry, one, _ := twoNodes(t)
	memory := one.run("a")
	one.work("a", mib)
	one.hibernate("a")
	reading := make(chan struct{}, 16)
	pack := stall(filepath.Base(filepath.Dir(registry.Largest())), reading)
	registry.Break(func(w http.ResponseWriter, r *http.Request) bool { return r.Method == http.MethodGet && pack(w, r) })
	one.leave("a", lifecycle.Release)
	<-reading
	one.awaitKept("desk")
	one.resume("b", memory)
}

func TestAKeptCopyRepairsTheRegistryForAPodOnAnotherNode(t *testing.T) {
	registry, one, two := twoReviewing(t)
	memory := one.run("a")
	disk := one.work("a", mib)
	one.leave("a", lifecycle.Keep)
	testenv.Flip(t, registry.Largest(), 5000)
	two.resume("b", memory)
	two.wantDisk("b", disk)
	one.awaitEvent("RegistryCopyDamaged")
	one.awaitEmpty()
}

func TestAKeptCopyCountsAsTheOnlyOneUntilItIsPushedAgain(t *testing.T) {
	registry, one, _ := twoReviewing(t)
	one.run("a")
	one.leave("a", lifecycle.Keep)
	awaitOnly := func(want bool) {
		t.Helper()
		testenv.Eventually(t, func() error {
			if only := one.metric("torpor_snapshot_store_bytes", "only"); only > 0 != want {
				return fmt.Errorf("only copies take %v bytes", only)
			}
			return nil
		})
	}
	awaitOnly(false)
	registry.Break(func(w http.ResponseWriter, r *http.Request) bool {
		return r.Method == http.MethodPut && testenv.Status(http.StatusBadGateway)(w, r)
	})
	one.untag()
	awaitOnly(true)
	registry.Break(nil)
	awaitOnly(false)
	testenv.Value(one.config.Remote.Lookup(t.Context(), "desk", ""))(t)
}

// countingRegistry is one in memory, for a fake clock.
type countingRegistry struct {
	http.Handler
	requests, manifestReads atomic.Int64
}

func (c *countingRegistry) RoundTrip(r *http.Request) (*http.Response, error) {
	c.requests.Add(1)
	if r.Method == http.MethodGet && strings.Contains(r.URL.Path, "/manifests/") {
		c.manifestReads.Add(1)
	}
	r = r.Clone(r.Context())
	if r.Body == nil {
		r.Body = http.NoBody
	}
	defer r.Body.Close()
	answer := httptest.NewRecorder()
	c.ServeHTTP(answer, r)
	response := answer.Result()
	response.Request = r
	return response, nil
}

func inMemory(t *testing.T) (*countingRegistry, func(*machine.Config)) {
	counted := &countingRegistry{Handler: ggcr.New(ggcr.Logger(log.New(io.Discard, "", 0)))}
	option := func(c *machine.Config) {
		c.Remote = testenv.Value(snapshot.OpenRemote("registry.test/vms", snapshot.Options{Transport: counted}))(t)
	}
	// The process makes its codecs at their first use, and their channels must not belong to a fake clock.
	n := newNode(t, option)
	n.run("warm", named("warm"))
	n.leave("warm", lifecycle.Release, named("warm"))
	n.awaitEmpty()
	n.stop()
	return counted, option
}

func TestASpareCopyIsKeptForItsTimeAcrossRestarts(t *testing.T) {
	_, withRemote := inMemory(t)
	onFakeClock(t, func(n *node) {
		memory := n.run("a")
		n.leave("a", lifecycle.Keep)
		time.Sleep(50 * time.Minute)
		n.resume("b", memory)

		// A new pod starts the time anew, and a restart does not.
		n.leave("b", lifecycle.Keep)
		time.Sleep(50 * time.Minute)
		n.restart()
		n.Sweep(nil)
		time.Sleep(5 * time.Minute)
		n.wantMetric("torpor_vms", "unclaimed", 1)
		time.Sleep(10 * time.Minute)
		if n.kept() != "" {
			n.Error("it is kept after its time")
		}
		n.awaitEmpty()
		n.resume("c", memory)
	}, withRemote, func(c *machine.Config) { c.KeepUnclaimed, c.ReviewEvery = time.Hour, time.Minute })
}

func TestAnIdleNodeWithManyHibernatedVMsAsksTheRegistryLittle(t *testing.T) {
	const vms, watched = 256, 15 * time.Minute
	counted, withRemote := inMemory(t)
	onFakeClock(t, func(n *node) {
		n.stop()
		n.Pool = testenv.Value(dhcp.OpenPool(filepath.Join(filepath.Dir(n.config.Dir), "leases.json"), netip.MustParsePrefix("10.9.0.0/22")))(n)
		testenv.Must(n, n.start())
		for i := range vms {
			n.Set(pod(fmt.Sprint(i), lifecycle.Hibernate, named(fmt.Sprint("vm-", i))))
		}
		for i := range vms {
			n.await(fmt.Sprint(i), lifecycle.Hibernated, "")
		}
		before, readsBefore := counted.requests.Load(), counted.manifestReads.Load()
		time.Sleep(watched)
		if requests := counted.requests.Load() - before; requests < vms || requests > int64(watched/time.Second) || counted.manifestReads.Load() != readsBefore {
			n.Errorf("%d requests in %s, of which %d read a manifest", requests, watched, counted.manifestReads.Load()-readsBefore)
		}
	}, withRemote, onSmallDisk(t, 512*mib), func(c *machine.Config) {
		c.ReviewEvery, c.Reserve = time.Minute, func(path string, _ int64) error { return os.WriteFile(path, nil, 0o600) }
	})
}

// slowImages never finishes a disk of one image.
type slowImages struct {
	machine.Images
	slow string
}

func (s slowImages) Make(ctx context.Context, r image.Request) (image.Config, error) {
	if strings.HasPrefix(r.Reference, s.slow) {
		<-ctx.Done()
		return image.Config{}, ctx.Err()
	}
	return s.Images.Make(ctx, r)
}

func TestSlowImagesHoldUpNeitherOtherImagesNorHibernations(t *testing.T) {
	onFakeClock(t, func(n *node) {
		ask := func(name, image string) {
			n.Set(pod(name, lifecycle.Run, named(name), func(in *spec.Intent) { in.Spec.Image = image }))
		}
		for i := range 8 {
			ask(fmt.Sprint("same-", i), "slow:1")
		}
		synctest.Wait()
		n.run("a")
		for i := range 8 {
			ask(fmt.Sprint("each-", i), fmt.Sprint("slow:", i))
		}
		synctest.Wait()
		n.hibernate("a")
	}, func(c *machine.Config) { c.Images = slowImages{c.Images, "slow:"} })
}
