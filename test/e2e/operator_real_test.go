package e2e

import (
	"encoding/json"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

const (
	operatorGroup = "cocoonset.cocoonstack.io/v1"
	sets          = "cocoonsets"
	hibernations  = "cocoonhibernations"
)

func TestFlowsOfTheRealOperator(t *testing.T) {
	binary := os.Getenv("TORPOR_TEST_OPERATOR")
	crds := os.Getenv("TORPOR_TEST_CRDS")
	if binary == "" || crds == "" {
		testenv.Without(t, testenv.Operator, "missing: cocoon-operator and its CRDs, which TORPOR_TEST_OPERATOR and TORPOR_TEST_CRDS name; see `make test-operator`")
	}
	r := rig.New(t)
	r.MustKubectl("create", "--filename="+crds)
	r.MustKubectl("wait", "--for=condition=Established", "--filename="+crds)

	r.StartDaemon(nil, "env", "--ignore-environment", "KUBECONFIG="+os.Getenv("KUBECONFIG"), "OCI_REGISTRY="+os.Getenv("OCI_REGISTRY"),
		binary, "--leader-elect=false", "--metrics-bind-address=127.0.0.1:18080", "--health-probe-bind-address=127.0.0.1:18081")
	o := &realOperator{Rig: r, seen: map[string][]string{}}
	changes := testenv.Value(o.request("GET", sets, "").Param("watch", "true").Param("resourceVersion", "0").Stream(r.Ctx))(t)
	defer changes.Close()
	go o.follow(json.NewDecoder(changes))
	runOperatorFlows(t, o, 3*time.Minute)
}

type realOperator struct {
	*rig.Rig
	mu   sync.Mutex
	seen map[string][]string
}

// object is a CocoonSet or a CocoonHibernation.
type object[Spec setSpec | hibernationSpec] struct {
	metav1.TypeMeta
	Metadata metav1.ObjectMeta `json:"metadata"`
	Spec     Spec              `json:"spec"`
	Status   setStatus         `json:"status,omitzero"`
}

type hibernationSpec struct {
	PodRef struct {
		Name string `json:"name"`
	} `json:"podRef"`
	Desire string `json:"desire"`
}

func (o *realOperator) request(verb, resource, name string) *rest.Request {
	return o.Client.CoreV1().RESTClient().Verb(verb).AbsPath("apis", operatorGroup, "namespaces", metav1.NamespaceDefault, resource, name).SetHeader("Accept", "application/json")
}

func (o *realOperator) follow(changes *json.Decoder) {
	for {
		var change struct{ Object object[setSpec] }
		if changes.Decode(&change) != nil {
			return
		}
		o.mu.Lock()
		name := change.Object.Metadata.Name
		o.seen[name] = slices.Compact(append(o.seen[name], change.Object.Status.Phase))
		o.mu.Unlock()
	}
}

func (o *realOperator) phases(name string) []string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Clone(o.seen[name])
}

func applyObject[Spec setSpec | hibernationSpec](o *realOperator, resource, kind, name string, spec Spec) error {
	body, err := json.Marshal(object[Spec]{TypeMeta: metav1.TypeMeta{APIVersion: operatorGroup, Kind: kind}, Metadata: metav1.ObjectMeta{Name: name}, Spec: spec})
	if err == nil {
		_, err = o.request("PATCH", resource, name).SetHeader("Content-Type", string(types.ApplyPatchType)).Param("fieldManager", "test").Param("force", "true").Body(body).DoRaw(o.Ctx)
	}
	return err
}

func (o *realOperator) put(name string, spec setSpec) error {
	return applyObject(o, sets, "CocoonSet", name, spec)
}

func (o *realOperator) deleteObject(resource, name string) error {
	if _, err := o.request("DELETE", resource, name).DoRaw(o.Ctx); !apierrors.IsNotFound(err) {
		return err
	}
	return nil
}

func (o *realOperator) remove(name string) error { return o.deleteObject(sets, name) }

func (o *realOperator) statusOf(resource, name string) (setStatus, error) {
	body, err := o.request("GET", resource, name).DoRaw(o.Ctx)
	if apierrors.IsNotFound(err) {
		return setStatus{Phase: "Gone"}, nil
	}
	var found object[setSpec]
	if err == nil {
		err = json.Unmarshal(body, &found)
	}
	if found.Status.ObservedGeneration != found.Metadata.Generation {
		found.Status.Phase += ", for an earlier spec"
	}
	return found.Status, err
}

func (o *realOperator) status(name string) (setStatus, error) { return o.statusOf(sets, name) }

func (o *realOperator) desire(pod, desire string) error {
	if desire == "" {
		return o.deleteObject(hibernations, pod)
	}
	spec := hibernationSpec{Desire: desire}
	spec.PodRef.Name = pod
	return applyObject(o, hibernations, "CocoonHibernation", pod, spec)
}

func (o *realOperator) hibernation(pod string) (string, error) {
	status, err := o.statusOf(hibernations, pod)
	return status.Phase, err
}
