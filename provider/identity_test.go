package provider

import (
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/metrics"
	"github.com/torpor/torpor/provider/api"
	"github.com/torpor/torpor/provider/keys"
	"github.com/torpor/torpor/test/testenv"
)

func TestAHostTakesOverANameOnlyOnceTheOtherIsSilent(t *testing.T) {
	for _, renews := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			lease := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Namespace: corev1.NamespaceNodeLease, Name: "n", ResourceVersion: "1"}}
			client := fake.NewSimpleClientset(lease, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: metav1.NamespaceSystem}}, &corev1.Node{
				ObjectMeta: metav1.ObjectMeta{Name: "n", Annotations: map[string]string{keys.HostAnnotation: "other"}},
				Status:     corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}},
			})
			time.AfterFunc(30*time.Second, func() {
				lease.ResourceVersion = "2"
				if renews {
					_, _ = client.CoordinationV1().Leases(lease.Namespace).Update(t.Context(), lease, metav1.UpdateOptions{})
				}
			})
			machines := testenv.Value(machine.Open(machine.Config{Dir: t.TempDir(), Network: network.Untouched{}, Metrics: metrics.New(prometheus.NewRegistry(), "", nil)}))(t)
			p := New(Config{Client: client, API: new(api.Client), Machines: machines, Node: Node{Name: "n", Host: "this"}, AdmitCluster: func(string) error { return nil }, Log: slog.New(slog.DiscardHandler)})
			began := time.Now()
			err := p.checkIdentity(t.Context())
			if renews {
				testenv.Refused(t, err, "another state directory")
			} else if waited := time.Since(began); err != nil || waited < 40*time.Second || waited > time.Minute {
				t.Errorf("after %s: %v", waited, err)
			}
		})
	}
}
