package e2e

import (
	"fmt"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// operator is the real cocoon-operator, or the player that imitates it. All of its objects are in the default namespace.
type operator interface {
	put(name string, spec setSpec) error
	remove(name string) error
	// status returns the set's status for its latest spec. The phase of a deleted set is Gone.
	status(name string) (setStatus, error)
	// phases lists every phase that the set has had.
	phases(name string) []string
	// desire sets the desired state in a pod's CocoonHibernation. An empty one deletes the object.
	desire(pod, desire string) error
	hibernation(pod string) (phase string, err error)
}

// setSpec has the fields of a CocoonSet's spec that the tests use.
type setSpec struct {
	Suspend         bool     `json:"suspend"`
	SnapshotPolicy  string   `json:"snapshotPolicy,omitempty"`
	HibernatePolicy string   `json:"hibernatePolicy,omitempty"`
	NodeName        string   `json:"nodeName,omitempty"`
	Class           string   `json:"snapshotCompatibilityClass,omitempty"`
	Agent           vmSpec   `json:"agent"`
	Toolboxes       []vmSpec `json:"toolboxes,omitempty"`
}

type vmSpec struct {
	Name       string `json:"name,omitempty"`
	Replicas   int    `json:"replicas,omitempty"`
	Image      string `json:"image,omitempty"`
	Mode       string `json:"mode,omitempty"`
	OS         string `json:"os,omitempty"`
	Storage    string `json:"storage,omitempty"`
	ProbePort  int    `json:"probePort,omitempty"`
	ForcePull  bool   `json:"forcePull,omitempty"`
	StaticIP   string `json:"staticIP,omitempty"`
	StaticVMID string `json:"staticVMID,omitempty"`
}

type setStatus struct {
	Phase              string     `json:"phase"`
	ObservedGeneration int64      `json:"observedGeneration"`
	Agents             []vmStatus `json:"agents"`
	Toolboxes          []vmStatus `json:"toolboxes"`
}

type vmStatus struct {
	PodName string `json:"podName"`
	VMID    string `json:"vmID"`
	IP      string `json:"ip"`
}

// set is a CocoonSet that is deleted when the test ends.
type set struct {
	*rig.Rig
	operator
	*rig.History
	name string
	spec setSpec
	// fails is true if the test expects the set's pods to fail.
	fails bool
}

func newSet(r *rig.Rig, o operator, name string, spec setSpec) *set {
	s := &set{Rig: r, operator: o, History: r.Record(metav1.ListOptions{LabelSelector: rig.SetLabel + "=" + name}), name: name, spec: spec}
	testenv.Must(r, o.put(name, spec))
	r.Cleanup(func() {
		s.delete()
		if !s.fails {
			s.WantNever(r, "failed", rig.IsFailed)
			if slices.Contains(o.phases(name), "Failed") {
				r.Errorf("the set went through %q", o.phases(name))
			}
		}
	})
	return s
}

func (s *set) edit(change func(*setSpec)) {
	s.Helper()
	change(&s.spec)
	testenv.Must(s, s.put(s.name, s.spec))
}

func (s *set) await(phase string) (status setStatus) {
	s.Helper()
	testenv.Eventually(s, func() (err error) {
		status, err = s.status(s.name)
		if err == nil && status.Phase != phase {
			err = fmt.Errorf("the set %s is %q and not %s, after %q\n%s", s.name, status.Phase, phase, s.phases(s.name), s.DescribeLast())
		}
		return err
	})
	return status
}

func (s *set) suspend() {
	s.Helper()
	s.edit(func(spec *setSpec) { spec.Suspend = true })
	s.await("Suspended")
}

func (s *set) unsuspend() { s.edit(func(spec *setSpec) { spec.Suspend = false }) }

func (s *set) delete() {
	s.Helper()
	testenv.Must(s, s.remove(s.name))
	s.await("Gone")
}

// pod returns the set's pod with the given slot number or toolbox name.
func (s *set) pod(slot string) *rig.Guest { return s.Existing(s.name + "-" + slot) }

func (s *set) awaitHibernation(pod *rig.Guest, desire, phase string) {
	s.Helper()
	testenv.Must(s, s.desire(pod.Pod.Name, desire))
	testenv.Eventually(s, func() error {
		got, err := s.hibernation(pod.Pod.Name)
		if err == nil {
			err = rig.Same("the CocoonHibernation's phase", got, phase)
		}
		return err
	})
}
