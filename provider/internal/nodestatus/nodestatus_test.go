package nodestatus

import (
	"context"
	"log/slog"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/torpor/torpor/internal/host/hoststat"
	"github.com/torpor/torpor/internal/hypervisor"
	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmtest"
)

func newReporter(client *fake.Clientset) *Reporter {
	backends := hypervisor.Set{Default: "fake", Drivers: map[string]vm.Driver{"fake": vmtest.NewFake()}}
	return New(Config{Client: client, Editor: client, VolumesInUse: func() []corev1.UniqueVolumeName { return nil }, Node: Node{Name: "n", Capacity: corev1.ResourceList{}}, Backends: backends, Log: slog.New(slog.DiscardHandler)})
}

func TestPressureShowsAtOnceAndClearsOnlyAfterFiveQuietMinutes(t *testing.T) {
	plenty := hoststat.Room{FreeMemory: 100 << 20, Bytes: 1000, FreeBytes: 100, Inodes: 1000, FreeInodes: 50}
	for name, c := range map[string]struct {
		change func(*hoststat.Room)
		kind   corev1.NodeConditionType
		reason string
	}{
		"memory": {func(r *hoststat.Room) { r.FreeMemory-- }, corev1.NodeMemoryPressure, "KubeletHasInsufficientMemory"},
		"bytes":  {func(r *hoststat.Room) { r.FreeBytes-- }, corev1.NodeDiskPressure, "KubeletHasDiskPressure"},
		"inodes": {func(r *hoststat.Room) { r.FreeInodes-- }, corev1.NodeDiskPressure, "KubeletHasDiskPressure"},
	} {
		synctest.Test(t, func(t *testing.T) {
			short, client := plenty, fake.NewSimpleClientset()
			c.change(&short)
			var room atomic.Pointer[hoststat.Room]
			room.Store(&plenty)

			p := newReporter(client)
			ctx, cancel := context.WithCancel(t.Context())
			var tasks sync.WaitGroup
			defer tasks.Wait()
			defer cancel()
			tasks.Go(func() { p.keepRegistered(ctx) })
			tasks.Go(func() { p.pressure.watch(ctx, func() (hoststat.Room, error) { return *room.Load(), nil }) })

			// after returns the condition, and checks that no other reports pressure.
			after := func(has *hoststat.Room, d time.Duration) (found corev1.NodeCondition) {
				room.Store(has)
				time.Sleep(d)
				for _, condition := range testenv.Value(client.CoreV1().Nodes().Get(ctx, "n", metav1.GetOptions{}))(t).Status.Conditions {
					if condition.Type == c.kind {
						found = condition
					} else if (condition.Status == corev1.ConditionTrue) != (condition.Type == corev1.NodeReady) {
						t.Errorf("%s: %+v", name, condition)
					}
				}
				return found
			}
			if got := after(&plenty, time.Minute+time.Second); got.Status != corev1.ConditionFalse {
				t.Fatalf("%s, at the threshold: %+v", name, got)
			}
			first := after(&short, pressureInterval)
			if first.Status != corev1.ConditionTrue || first.Reason != c.reason {
				t.Fatalf("%s, below the threshold: %+v", name, first)
			}
			for _, has := range []*hoststat.Room{&plenty, &short, &plenty} {
				if got := after(has, 4*time.Minute); got.Status != corev1.ConditionTrue || !got.LastTransitionTime.Equal(&first.LastTransitionTime) {
					t.Fatalf("%s flaps: %+v", name, got)
				}
			}
			if got := after(&plenty, time.Minute+pressureInterval); got.Status != corev1.ConditionFalse {
				t.Errorf("%s does not clear: %+v", name, got)
			}
		})
	}
}

func TestOnlyTheAPIServersOwn404MeansThatTheNodeIsGone(t *testing.T) {
	nodes := corev1.Resource("nodes")
	for gone, answer := range map[bool]error{
		true: apierrors.NewNotFound(nodes, "n"),
		// This is what client-go makes of an answer that is no Status.
		false: apierrors.NewGenericServerResponse(http.StatusNotFound, http.MethodGet, nodes, "n", "404 page not found", 0, true),
	} {
		synctest.Test(t, func(t *testing.T) {
			client, began := fake.NewSimpleClientset(), time.Now()
			client.PrependReactor("get", "nodes", func(clienttesting.Action) (bool, runtime.Object, error) {
				return time.Since(began) > time.Second, nil, answer
			})
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			err := newReporter(client).runNodeController(ctx)
			if ended := ctx.Err() == nil; ended != gone {
				t.Errorf("after %q, the controller has ended: %t, with %v", answer, ended, err)
			}
		})
	}
}

func TestHugePagesAreNotOfferedAsMemoryToo(t *testing.T) {
	offered := Node{
		Capacity:      corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("64Gi"), "hugepages-2Mi": resource.MustParse("24Gi")},
		HugePageBytes: 24 << 30, ReservePercent: 10,
	}.Allocatable()
	if huge := offered["hugepages-2Mi"]; offered.Memory().String() != "36Gi" || huge.String() != "24Gi" {
		t.Errorf("%s of memory and %s of huge pages are offered", offered.Memory(), &huge)
	}
}
