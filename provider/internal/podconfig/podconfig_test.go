package podconfig

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	faking "k8s.io/client-go/testing"
	"sigs.k8s.io/yaml"

	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/test/testenv"
)

func podOf(t *testing.T, podSpec string) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: "desk", UID: "u"}}
	testenv.Must(t, yaml.UnmarshalStrict([]byte(podSpec), &pod.Spec))
	return pod
}

// supplier is for what a real API server cannot be made to do: fail, and let time pass.
func supplier(t *testing.T, client *fake.Clientset, podSpec string) func() (spec.PodConfig, error) {
	pod := podOf(t, podSpec)
	source := New(t.Context(), Config{Client: client, Pod: func(spec.Pod) *corev1.Pod { return pod }})
	return func() (spec.PodConfig, error) {
		return source.Supply(t.Context(), spec.Pod{UID: "u"}, netip.Addr{})
	}
}

func TestATokenIsReplacedBeforeItExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, began, away := fake.NewClientset(), time.Now(), false
		client.PrependReactor("create", "serviceaccounts", func(action faking.Action) (bool, runtime.Object, error) {
			if away {
				return true, nil, errors.New("the API server is away")
			}
			request := action.(faking.CreateAction).GetObject().(*authenticationv1.TokenRequest)
			request.Status.Token = fmt.Sprint(request.Spec.Audiences, request.Spec.BoundObjectRef.UID, " ", time.Since(began))
			return true, request, nil
		})
		supply := supplier(t, client, `{containers: [{name: c, volumeMounts: [{name: v, mountPath: /v}]}],
			volumes: [{name: v, projected: {sources: [{serviceAccountToken: {path: t, audience: vault, expirationSeconds: 600}}]}}]}`)
		wantToken := func(want string) spec.PodConfig {
			t.Helper()
			supplies := testenv.Value(supply())(t)
			if got := string(supplies.Mounts[0].Files[0].Content); got != want {
				t.Fatalf("the token is %q, want %q", got, want)
			}
			return supplies
		}
		wantToken("[vault]u 0s")
		<-wantToken("[vault]u 0s").Changed
		supplies := wantToken("[vault]u 8m0s")

		for away = true; time.Since(began) < 18*time.Minute; <-supplies.Changed {
			wantToken("[vault]u 8m0s")
		}
		time.Sleep(time.Second)
		_, err := supply()
		testenv.Refused(t, err, "the volume v", "is away")
	})
}

func TestAFailureIsNotAbsenceAndShowsNoSecret(t *testing.T) {
	client := fake.NewClientset(&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: "m"}, Data: map[string]string{"zero": "hunter2\x00", "big": strings.Repeat("x", 1<<20-99)}})
	client.PrependReactor("list", "secrets", func(faking.Action) (bool, runtime.Object, error) { return true, nil, errors.New("forbidden") })
	for says, podSpec := range map[string]string{
		`the Secret "s": forbidden`: `{containers: [{envFrom: [{secretRef: {name: s, optional: true}}], volumeMounts: [{name: v, mountPath: /v, subPathExpr: "$(A)"}]}], volumes: [{name: v, emptyDir: {}}]}`,
		`has no key "absent"`:       `containers: [{env: [{name: A, valueFrom: {configMapKeyRef: {name: m, key: absent}}}]}]`,
		`"A" has a zero byte`:       `containers: [{env: [{name: A, valueFrom: {configMapKeyRef: {name: m, key: zero}}}]}]`,
		"larger than 1 MiB":         `containers: [{env: [{name: A, valueFrom: {configMapKeyRef: {name: m, key: big}}}], args: ["$(A)"]}]`,
		"leads out of its volume":   `{containers: [{env: [{name: A, value: ../hunter2}], volumeMounts: [{name: v, mountPath: /v, subPathExpr: "$(A)"}]}], volumes: [{name: v, emptyDir: {}}]}`,
		"over 4 MiB": `{volumes: [{name: v, configMap: {name: m}}], containers: [{volumeMounts: [` +
			`{name: v, mountPath: /1}, {name: v, mountPath: /2}, {name: v, mountPath: /3}, {name: v, mountPath: /4}, {name: v, mountPath: /5}]}]}`,
	} {
		supplies, err := supplier(t, client, podSpec)()
		testenv.Refused(t, err, says)
		if supplies.Workload != nil || len(supplies.Mounts) == 1 || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%v comes with a command to run or a mount of a whole volume, or shows a value", err)
		}
	}
}

func TestReferencesExpandAsInKubernetes(t *testing.T) {
	v := newVariables()
	v.set("A", v.expand("$(B)"))
	v.set("B", "b")
	if got := strings.Join(v.expandAll([]string{"$(B) $$(B) $(date) $$$(B) $B $(", "$(A)"}), "|"); got != "b $(B) $(date) $b $B $(|$(B)" {
		t.Errorf("got %q", got)
	}
}

func TestAPodsResolverFollowsItsPolicy(t *testing.T) {
	dns := DNS{Cluster: []netip.Addr{netip.MustParseAddr("10.96.0.10")}, Domain: "k8s"}
	dns.Default = ParseResolver("# comment\r\nnameserver\t10.0.0.1 ; first\r\nnameserver nonsense\ndomain old\nsearch office .\noptions edns0\n")
	for podSpec, want := range map[string]string{
		"{}":                 "search team.svc.k8s svc.k8s k8s office|nameserver 10.96.0.10|options ndots:5|",
		"dnsPolicy: Default": "search office|nameserver 10.0.0.1|options edns0|",
		"{dnsPolicy: None, dnsConfig: {nameservers: [10.0.0.2]}}":                                               "nameserver 10.0.0.2|",
		`dnsConfig: {searches: [office, lab], options: [{name: ndots, value: "2"}, {name: "a\nnameserver b"}]}`: "search team.svc.k8s svc.k8s k8s office lab|nameserver 10.96.0.10|options ndots:2 a nameserver b|",
	} {
		if got := strings.ReplaceAll(dns.For(podOf(t, podSpec)).String(), "\n", "|"); got != want {
			t.Errorf("%s gives %s, want %s", podSpec, got, want)
		}
	}
}
