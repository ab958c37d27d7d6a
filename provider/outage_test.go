package provider

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/tools/cache"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/testenv"
)

func TestOnlyTheClustersDefaultTolerationsAreLifted(t *testing.T) {
	toleration := func(key string, seconds int) string {
		return fmt.Sprintf(`{"key": "node.kubernetes.io/%s", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": %d}`, key, seconds)
	}
	with := func(all ...string) string { return "spec: {tolerations: [" + strings.Join(all, ", ") + "]}\n" }
	notReady, unreachable := toleration("not-ready", 300), toleration("unreachable", 300)
	// under applies the patch of a node with the given setting, and returns the pod's bounds.
	under := func(setting int64, pod *corev1.Pod) (bounds string) {
		p := &Provider{toleration: setting}
		if patch := p.tolerationPatch(pod); patch != nil {
			pod.Spec.Tolerations = nil
			testenv.Must(t, json.Unmarshal(patch, pod))
		}
		if again := p.tolerationPatch(pod); again != nil {
			t.Errorf("it is patched again: %s", again)
		}
		for _, one := range pod.Spec.Tolerations {
			if one.TolerationSeconds == nil {
				bounds += "ever "
			} else {
				bounds += fmt.Sprint(*one.TolerationSeconds, " ")
			}
		}
		return strings.TrimSpace(bounds)
	}
	for patch, want := range map[string]string{
		with(notReady, unreachable):                                "ever ever",
		with(toleration("unreachable", 60), notReady):              "60 ever",
		with(toleration("not-ready", 0), toleration("other", 300)): "0 300",
		with(notReady, toleration("other", 5), unreachable):        "ever 5 ever",
		with(notReady, unreachable) + annotation(corev1.LastAppliedConfigAnnotation, `{"spec": {"tolerations": [`+notReady+`]}}`): "300 ever",
		with(notReady, unreachable) + annotation(tolerationAnnotation, "null"):                                                    "ever ever",
	} {
		if got := under(0, podWith(t, patch)); got != want {
			t.Errorf("%s gives %s, want %s", patch, got, want)
		}
	}

	pod := podWith(t, with(notReady, unreachable))
	got := under(900, pod) + ", " + under(0, pod) + ", " + under(60, pod)
	pod.Spec.Tolerations[1].TolerationSeconds = new(int64(300)) // Its owner's edit.
	if got += ", " + under(0, pod); got != "900 900, ever ever, 60 60, ever 300" {
		t.Errorf("as the setting changes, the pod has %s", got)
	}
}

func TestAPodThatWentWhileTheNodeWasAwayOnlyVanishes(t *testing.T) {
	version := func(uid, number string, deleted bool) *corev1.Pod {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: strings.TrimSuffix(uid, "'"), UID: types.UID(uid), ResourceVersion: number}}
		if deleted {
			pod.DeletionTimestamp = &metav1.Time{}
		}
		return pod
	}
	known := cache.NewStore(cache.MetaNamespaceKeyFunc)
	testenv.Must(t, known.Add(version("forced", "1", false)))
	testenv.Must(t, known.Add(version("heard", "2", true)))
	filter := withoutHindsight(&corev1.PodList{ListMeta: metav1.ListMeta{ResourceVersion: "20"}, Items: []corev1.Pod{*version("graceful", "9", true)}}, known)
	for _, c := range []struct {
		kind    watch.EventType
		pod     *corev1.Pod
		becomes watch.EventType
		deleted bool
	}{
		{watch.Modified, version("graceful", "9", true), watch.Modified, true},
		{watch.Modified, version("forced", "10", true), watch.Bookmark, true},
		{watch.Deleted, version("forced", "11", true), watch.Deleted, false},
		{watch.Added, version("forced'", "12", false), watch.Bookmark, false},
		{watch.Deleted, version("forced'", "13", true), watch.Bookmark, true},
		{watch.Deleted, version("heard", "20", true), watch.Deleted, true},
		{watch.Added, version("later", "21", false), watch.Added, false},
		{watch.Deleted, version("later", "100", true), watch.Deleted, true},
	} {
		event, kept := filter(watch.Event{Type: c.kind, Object: c.pod})
		if pod := event.Object.(*corev1.Pod); !kept || event.Type != c.becomes || pod.DeletionTimestamp != nil != c.deleted || pod.ResourceVersion != c.pod.ResourceVersion {
			t.Errorf("version %s becomes %s %v", c.pod.ResourceVersion, event.Type, pod.ObjectMeta)
		}
	}
}

func TestAPodThatWasRemovedByForceFromAFrozenNodeKeepsItsVM(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var a absence
		want := func(uid string, grace int64, want lifecycle.Want) {
			t.Helper()
			if got := a.want(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{UID: types.UID(uid), DeletionTimestamp: &metav1.Time{}, DeletionGracePeriodSeconds: &grace}}); got != want {
				t.Errorf("%s wants %d", uid, got)
			}
		}
		a.answered()
		want("heard", 0, lifecycle.Delete)
		want("graceful", 30, lifecycle.Delete)
		time.Sleep(time.Minute)
		want("graceful", 0, lifecycle.Delete)
		want("patient", 30, lifecycle.Delete)
		want("first", 0, lifecycle.Keep)
		a.answered()
		want("second", 0, lifecycle.Keep)
		time.Sleep(catchingUp)
		want("first", 0, lifecycle.Keep)
		want("later", 0, lifecycle.Delete)
	})
}

func TestADeedOfVersion1OpensAndANewerIsRefused(t *testing.T) {
	fixture := string(testenv.Value(os.ReadFile("testdata/deed-v1.json"))(t))
	read := func(text string) (machine.Deed, error) {
		return deedOf(&coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: "vm-1", UID: "l", ResourceVersion: "7", Annotations: map[string]string{deedAnnotation: text}}})
	}
	want := machine.Deed{Node: "node-1", Machine: "m7ycxhvmylj4zkznm274ynj4zu", Pod: machine.Pod{UID: "u1", Namespace: "team", Name: "desk"}, Owner: "o1", Snapshot: "S1", Version: "l 7"}
	if got := testenv.Value(read(fixture))(t); got != want || leaseName("team", "vk-team-desk") != "vm-de6513ca7d3233a198c432f64615a2ff" {
		t.Errorf("%+v, in the Lease %s", got, leaseName("team", "vk-team-desk"))
	}
	for text, says := range map[string]string{strings.Replace(fixture, ":1,", ":2,", 1): "newer release", "": "vm-1", `{"version": 1}`: "names no machine"} {
		_, err := read(text)
		testenv.Refused(t, err, says)
	}
}

func TestAHostTakesOverANameOnlyOnceTheOtherIsSilent(t *testing.T) {
	for _, renews := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			lease := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Namespace: corev1.NamespaceNodeLease, Name: "n", ResourceVersion: "1"}}
			client := fake.NewSimpleClientset(lease, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: metav1.NamespaceSystem}}, &corev1.Node{
				ObjectMeta: metav1.ObjectMeta{Name: "n", Annotations: map[string]string{hostAnnotation: "other"}},
				Status:     corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}},
			})
			time.AfterFunc(30*time.Second, func() {
				if lease.ResourceVersion = "2"; renews {
					_, _ = client.CoordinationV1().Leases(lease.Namespace).Update(t.Context(), lease, metav1.UpdateOptions{})
				}
			})
			p := New(Config{Client: client, Node: Node{Name: "n", Host: "this"}, AdmitCluster: func(string) error { return nil }, Log: slog.New(slog.DiscardHandler)})
			began := time.Now()
			if err := p.checkPlace(t.Context()); renews {
				testenv.Refused(t, err, "another state directory")
			} else if waited := time.Since(began); err != nil || waited < 40*time.Second || waited > time.Minute {
				t.Errorf("after %s: %v", waited, err)
			}
		})
	}
}
