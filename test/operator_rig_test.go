package test

import (
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/internal/testenv"
)

const (
	setLabel             = "cocoonset.cocoonstack.io/name"
	roleLabel            = "cocoonset.cocoonstack.io/role"
	generationAnnotation = "cocoonset.cocoonstack.io/generation"
	observedAnnotation   = "vm.cocoonstack.io/lifecycle-observed-generation"
	restoreAnnotation    = "vm.cocoonstack.io/restore-from-hibernate"
	keepAnnotation       = "vm.cocoonstack.io/keep-snapshot-on-delete"
	deadLetterAnnotation = "cocoonset.cocoonstack.io/dead-letter"
)

// operator is cocoon-operator, or what plays its side. All is in the default namespace.
type operator interface {
	put(name string, spec setSpec) error
	remove(name string) error
	// status is that of the latest spec. Its phase is Gone once the set is.
	status(name string) (setStatus, error)
	// phases are all that the set has had.
	phases(name string) []string
	// desire sets that of a pod's CocoonHibernation, or deletes it if that is empty.
	desire(pod, desire string) error
	hibernation(pod string) (phase string, err error)
}

// setSpec has the fields of a CocoonSet's.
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

// manifest sends one request about a tag, as the operator does, and reports whether it was there.
func (r *rig) manifest(method, repository, tag string) (bool, error) {
	host, prefix, _ := strings.Cut(os.Getenv("OCI_REGISTRY"), "/")
	request, err := http.NewRequestWithContext(r.ctx, method, fmt.Sprintf("http://%s/v2/%s/%s/manifests/%s", host, prefix, repository, tag), nil)
	if err != nil {
		return false, err
	}
	request.Header.Set("Accept", "application/vnd.oci.image.manifest.v1+json")
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return false, err
	}
	defer response.Body.Close()
	if response.StatusCode/100 != 2 && response.StatusCode != http.StatusNotFound {
		return false, fmt.Errorf("%s %s: %s", method, request.URL, response.Status)
	}
	return response.StatusCode/100 == 2, nil
}

func (r *rig) hasTag(pod, tag string) bool {
	r.Helper()
	return testenv.Value(r.manifest(http.MethodHead, "vk-default-"+pod, tag))(r)
}

func (r *rig) deleteTag(pod string) {
	r.Helper()
	testenv.Value(r.manifest(http.MethodDelete, "vk-default-"+pod, "hibernate"))(r)
}

func isLive(pod *corev1.Pod) bool {
	return pod.Annotations[idAnnotation] != "" && slices.ContainsFunc(pod.Status.ContainerStatuses, func(c corev1.ContainerStatus) bool { return c.State.Running != nil })
}

// watch begins at any version, since the lab's etcd is too old to say which is the latest.
func (r *rig) watch(which metav1.ListOptions) watch.Interface {
	which.ResourceVersion = "0"
	return testenv.Value(r.client.CoreV1().Pods(metav1.NamespaceDefault).Watch(r.ctx, which))(r)
}

// history has every version of some pods.
type history struct {
	mu       sync.Mutex
	versions []*corev1.Pod
}

// record begins one, and holds each version to what the operator relies on.
func (r *rig) record(which metav1.ListOptions) *history {
	h, changes := &history{}, r.watch(which)
	var reading sync.WaitGroup
	reading.Go(func() {
		for change := range changes.ResultChan() {
			if pod, is := change.Object.(*corev1.Pod); is {
				h.mu.Lock()
				h.versions = append(h.versions, pod)
				h.mu.Unlock()
			}
		}
	})
	r.Cleanup(func() {
		changes.Stop()
		reading.Wait()
		for what, breaks := range map[string]func(*corev1.Pod) bool{
			"hibernated and seems live": func(p *corev1.Pod) bool {
				return p.Annotations[lab.StateAnnotation] == "hibernated" && (p.Annotations[idAnnotation] != "" || p.Status.ContainerStatuses[0].State.Running != nil)
			},
			"in a terminal phase": func(p *corev1.Pod) bool {
				return p.Status.Phase == corev1.PodSucceeded || p.Status.Phase == corev1.PodFailed
			},
			"in a state with no generation": func(p *corev1.Pod) bool {
				return p.Annotations[lab.StateAnnotation] != "" && p.Annotations[observedAnnotation] == ""
			},
		} {
			h.wantNever(r, what, breaks)
		}
	})
	return h
}

func (h *history) wantNever(r *rig, what string, is func(*corev1.Pod) bool) {
	r.Helper()
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.versions) == 0 {
		r.Error("no pod was seen")
	} else if n := slices.IndexFunc(h.versions, is); n >= 0 {
		r.Errorf("%s was %s: %v", h.versions[n].Name, what, h.versions[n].Annotations)
	}
}

func isFailed(pod *corev1.Pod) bool { return pod.Annotations[lab.StateAnnotation] == "failed" }

// uids counts the pods that have had a name.
func (h *history) uids(name string) int {
	h.mu.Lock()
	defer h.mu.Unlock()
	seen := map[string]bool{}
	for _, pod := range h.versions {
		if pod.Name == name {
			seen[string(pod.UID)] = true
		}
	}
	return len(seen)
}

// set is a CocoonSet, until the test ends.
type set struct {
	*rig
	operator
	*history
	name string
	spec setSpec
	// fails means that its pods are meant to.
	fails bool
}

func (r *rig) newSet(o operator, name string, spec setSpec) *set {
	s := &set{rig: r, operator: o, history: r.record(metav1.ListOptions{LabelSelector: setLabel + "=" + name}), name: name, spec: spec}
	testenv.Must(r, o.put(name, spec))
	r.Cleanup(func() {
		if s.delete(); !s.fails {
			s.wantNever(r, "failed", isFailed)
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
		if status, err = s.status(s.name); err == nil && status.Phase != phase {
			err = fmt.Errorf("the set %s is %q and not %s, after %q\n%s", s.name, status.Phase, phase, s.phases(s.name), s.describe())
		}
		return err
	})
	return status
}

func (s *set) describe() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.versions) == 0 {
		return "it has had no pod"
	}
	last := s.versions[len(s.versions)-1]
	return fmt.Sprint(last.Name, last.Annotations)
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

// pod is the set's with the given slot or toolbox name.
func (s *set) pod(slot string) *guest { return s.existing(s.name + "-" + slot) }

// successor waits for the next pod of a guest's name.
func (g *guest) successor() *guest {
	g.Helper()
	next := &guest{g.rig, g.pod}
	next.until("replaced", func() bool { return next.pod.UID != g.pod.UID })
	return next
}

func (s *set) awaitHibernation(pod *guest, desire, phase string) {
	s.Helper()
	testenv.Must(s, s.desire(pod.pod.Name, desire))
	testenv.Eventually(s, func() error {
		got, err := s.hibernation(pod.pod.Name)
		if err == nil {
			err = same("the CocoonHibernation's phase", got, phase)
		}
		return err
	})
}

func (r *rig) awaitUntagged(pod string) {
	r.Helper()
	testenv.Eventually(r, func() error { return same("the tag's presence", fmt.Sprint(r.hasTag(pod, "hibernate")), "false") })
}
