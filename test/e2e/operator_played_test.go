package e2e

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/rig"
)

func TestFlowsOfThePlayedOperator(t *testing.T) {
	p := &player{Rig: rig.New(t), sets: map[string]*playedSet{}, desires: map[string]*playedDesire{}}
	defineSets(p.Rig)
	ctx, stop := context.WithCancel(p.Ctx)
	var playing sync.WaitGroup
	playing.Go(func() {
		for ticks := time.Tick(100 * time.Millisecond); ctx.Err() == nil; <-ticks {
			p.reconcile()
		}
	})
	t.Cleanup(func() {
		stop()
		playing.Wait()
	})
	runOperatorFlows(t, p, 10*time.Second)
}

// player imitates what cocoon-operator does to pods and tags. It reconciles far more often, to provoke races.
type player struct {
	*rig.Rig
	mu      sync.Mutex
	sets    map[string]*playedSet
	desires map[string]*playedDesire
}

type playedSet struct {
	*player
	name       string
	uid        types.UID
	spec       setSpec
	generation int64
	deleted    bool
	shown      setStatus
	seen       []string
	// pods has the set's pods that are not terminating, and leaving counts the others.
	pods     map[string]*corev1.Pod
	leaving  int
	rebuilds map[string]int
	// releasedOn is the node of a released set's last pod.
	releasedOn string
}

type playedDesire struct{ desire, phase string }

func (p *player) put(name string, spec setSpec) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if old := p.sets[name]; old == nil || old.deleted {
		uid, err := createSet(p.Rig, metav1.NamespaceDefault, name)
		if err != nil {
			return err
		}
		p.sets[name] = &playedSet{player: p, name: name, uid: uid, rebuilds: map[string]int{}}
	}
	p.sets[name].spec = spec
	p.sets[name].generation++
	return nil
}

func (p *player) remove(name string) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sets[name].deleted = true
	return nil
}

func (p *player) status(name string) (setStatus, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if s := p.sets[name]; s.shown.ObservedGeneration == s.generation {
		return s.shown, nil
	}
	return setStatus{}, nil
}

func (p *player) phases(name string) []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.sets[name].seen)
}

func (p *player) desire(pod, desire string) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if desire != "" {
		p.desires[pod] = &playedDesire{desire: desire}
		return nil
	}
	delete(p.desires, pod)
	return errors.Join(p.untag(pod, "hibernate"), lab.Annotate(p.Ctx, p.Client, &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, Name: pod}}, lab.HibernateAnnotation, ""))
}

func (p *player) hibernation(pod string) (string, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return cmp.Or(p.desires[pod], &playedDesire{phase: "Gone"}).phase, nil
}

func (p *player) untag(pod, tag string) error {
	_, err := p.ManifestRequest(http.MethodDelete, "vk-default-"+pod, tag)
	return err
}

func (p *player) tagged(pod string) bool {
	has, _ := p.ManifestRequest(http.MethodHead, "vk-default-"+pod, "hibernate")
	return has
}

// reconcile reconciles every set once. Whatever fails is tried again in the next call.
func (p *player) reconcile() {
	p.mu.Lock()
	defer p.mu.Unlock()
	list, err := p.Client.CoreV1().Pods(metav1.NamespaceDefault).List(p.Ctx, metav1.ListOptions{LabelSelector: rig.SetLabel})
	for _, s := range p.sets {
		if err != nil || s.shown.Phase == "Gone" {
			continue
		}
		s.pods, s.leaving = map[string]*corev1.Pod{}, 0
		for _, pod := range list.Items {
			if pod.Labels[rig.SetLabel] == s.name && pod.DeletionTimestamp == nil {
				s.pods[pod.Name] = &pod
				s.mark(&pod, rig.GenerationAnnotation, fmt.Sprint(s.generation))
				s.followDesire(&pod)
			} else if pod.Labels[rig.SetLabel] == s.name {
				s.leaving++
			}
		}
		s.show(s.next())
	}
}

func (s *playedSet) show(phase string) {
	s.shown = setStatus{Phase: phase, ObservedGeneration: s.generation}
	s.seen = slices.Compact(append(s.seen, phase))
	for _, name := range slices.Sorted(maps.Keys(s.pods)) {
		pod, list := s.pods[name], &s.shown.Agents
		if pod.Labels[rig.RoleLabel] == "toolbox" {
			list = &s.shown.Toolboxes
		}
		*list = append(*list, vmStatus{name, pod.Annotations[rig.IDAnnotation], pod.Annotations[rig.IPAnnotation]})
	}
}

func (s *playedSet) mark(pod *corev1.Pod, key, value string) {
	if pod.Annotations[key] != value && lab.Annotate(s.Ctx, s.Client, pod, key, value) == nil {
		pod.Annotations[key] = value
	}
}

func (s *playedSet) drop(pod *corev1.Pod) {
	_ = s.Client.CoreV1().Pods(pod.Namespace).Delete(s.Ctx, pod.Name, *metav1.NewPreconditionDeleteOptions(string(pod.UID)))
}

func (s *playedSet) hibernated(pod *corev1.Pod) bool {
	return pod.Annotations[lab.StateAnnotation] == "hibernated" && pod.Annotations[rig.ObservedAnnotation] == fmt.Sprint(s.generation) && s.tagged(pod.Name)
}

func (s *playedSet) followDesire(pod *corev1.Pod) {
	switch d := s.desires[pod.Name]; {
	case d == nil || d.phase == "Active":
	case d.desire == "Hibernate":
		s.mark(pod, lab.HibernateAnnotation, "true")
		if d.phase != "Hibernated" && s.hibernated(pod) {
			d.phase = "Hibernated"
		}
	default:
		s.mark(pod, lab.HibernateAnnotation, "")
		if rig.IsLive(pod) && s.untag(pod.Name, "hibernate") == nil {
			d.phase = "Active"
		}
	}
}

// next takes one step, and returns the set's phase.
func (s *playedSet) next() string {
	main, phase := s.pods[s.name+"-0"], s.shown.Phase
	moving := phase == "Migrating" || phase == "Waking"
	switch {
	case s.deleted:
		return s.tearDown()
	case main != nil && rig.IsFailed(main):
		s.replaceIfDrifted(main, s.spec.Agent)
		return "Failed"
	case s.spec.Suspend:
		return s.suspend(main)
	case main == nil:
		released := s.releasedOn != "" && (phase == "Suspended" || phase == "Waking")
		s.createMain(moving || released || s.desires[s.name+"-0"] != nil)
		switch {
		case released:
			return "Waking"
		case moving:
			return phase
		}
		return "Pending"
	case s.spec.NodeName != "" && main.Spec.NodeName != "" && main.Spec.NodeName != s.spec.NodeName:
		if tagged := s.tagged(main.Name); tagged && main.Annotations[lab.HibernateAnnotation] != "" {
			s.drop(main)
		} else if !tagged || s.untag(main.Name, "hibernate") == nil {
			s.mark(main, lab.HibernateAnnotation, "true")
		}
		return "Migrating"
	}
	for _, pod := range s.pods {
		if s.desires[pod.Name] == nil && pod.Annotations[lab.HibernateAnnotation] != "" {
			s.mark(pod, lab.HibernateAnnotation, "")
			if pod == main && s.spec.NodeName != "" {
				phase, moving = "Migrating", true
			}
		}
	}
	if moving && (!rig.IsLive(main) || s.untag(main.Name, "hibernate") != nil) {
		return phase
	} else if s.replaceIfDrifted(main, s.spec.Agent) || !(&rig.Guest{Pod: main}).IsReady() {
		return "Pending"
	}
	return s.scale(main)
}

func (s *playedSet) replaceIfDrifted(pod *corev1.Pod, vm vmSpec) bool {
	for key, want := range s.annotations(pod.Name, vm) {
		if pod.Annotations[key] != want {
			s.drop(pod)
			return true
		}
	}
	return false
}

func (s *playedSet) suspend(main *corev1.Pod) string {
	release := s.spec.HibernatePolicy == "release"
	if main == nil && release {
		return "Suspended"
	} else if main == nil {
		s.createMain(true)
		return "Suspending"
	}
	phase := "Suspended"
	for _, pod := range s.pods {
		s.mark(pod, lab.HibernateAnnotation, "true")
		if pod.Annotations[rig.ModeAnnotation] != "static" && !rig.IsFailed(pod) && !s.hibernated(pod) {
			phase = "Suspending"
		}
	}
	if release && phase == "Suspended" {
		s.releasedOn = main.Spec.NodeName
		s.mark(main, rig.KeepAnnotation, "true")
		s.drop(main)
	}
	return phase
}

func (s *playedSet) scale(main *corev1.Pod) string {
	wanted := map[string]vmSpec{}
	for slot := range s.spec.Agent.Replicas {
		wanted[fmt.Sprint(s.name, "-", slot+1)] = s.spec.Agent
	}
	for _, toolbox := range s.spec.Toolboxes {
		wanted[s.name+"-"+toolbox.Name] = toolbox
	}
	phase := "Running"
	for name, vm := range wanted {
		switch pod := s.pods[name]; {
		case pod == nil && vm.Name != "":
			s.create(s.build(name, "toolbox", vm))
		case pod == nil:
			pod = s.build(name, "sub-agent", vm)
			pod.Spec.NodeName = main.Spec.NodeName
			pod.Annotations[rig.ForkAnnotation] = "vk-default-" + main.Name
			s.create(pod)
		case rig.IsFailed(pod) && vm.Name == "" && s.rebuilds[name] == 4:
			s.mark(pod, rig.DeadLetterAnnotation, "true")
		case rig.IsFailed(pod):
			s.rebuilds[name]++
			s.drop(pod)
		case !s.replaceIfDrifted(pod, vm) && (&rig.Guest{Pod: pod}).IsReady():
			continue
		}
		phase = "Scaling"
	}
	return phase
}

func (s *playedSet) tearDown() string {
	for _, pod := range s.pods {
		s.drop(pod)
	}
	if len(s.pods)+s.leaving > 0 {
		return s.shown.Phase
	}
	if err := deleteSet(s.Rig, metav1.NamespaceDefault, s.name); err != nil && !apierrors.IsNotFound(err) {
		return s.shown.Phase
	}
	for slot := range s.spec.Agent.Replicas + 1 + len(s.spec.Toolboxes) {
		name := fmt.Sprint(s.name, "-", slot)
		if slot > s.spec.Agent.Replicas {
			name = s.name + "-" + s.spec.Toolboxes[slot-s.spec.Agent.Replicas-1].Name
		}
		_ = s.untag(name, "hibernate")
		if s.spec.SnapshotPolicy == "never" || s.spec.SnapshotPolicy == "main-only" && slot > 0 {
			_ = s.untag(name, "latest")
		}
	}
	return "Gone"
}

func (s *playedSet) create(pod *corev1.Pod) {
	_, _ = s.Client.CoreV1().Pods(pod.Namespace).Create(s.Ctx, pod, metav1.CreateOptions{})
}

func (s *playedSet) createMain(restore bool) {
	pod := s.build(s.name+"-0", "main", s.spec.Agent)
	if restore && s.tagged(pod.Name) {
		pod.Annotations[rig.RestoreAnnotation] = "true"
	}
	if s.spec.NodeName != "" {
		pod.Spec.NodeSelector[corev1.LabelHostname] = s.spec.NodeName
	} else if s.releasedOn != "" {
		there := corev1.NodeSelectorRequirement{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{s.releasedOn}}
		pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{PreferredDuringSchedulingIgnoredDuringExecution: []corev1.PreferredSchedulingTerm{
			{Weight: 100, Preference: corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{there}}},
		}}}
	}
	s.create(pod)
}

// annotations returns the annotations whose change makes the operator replace a pod. An empty value means that the annotation
// is absent.
func (s *playedSet) annotations(name string, vm vmSpec) map[string]string {
	defaultMode := "run"
	if vm.Name == "" {
		defaultMode = "clone"
	}
	all := map[string]string{
		"vm.cocoonstack.io/name": "vk-default-" + name, rig.AskedBackendAnnotation: "cloud-hypervisor", rig.ImageAnnotation: vm.Image,
		rig.ModeAnnotation: cmp.Or(vm.Mode, defaultMode), "cocoonset.cocoonstack.io/managed": "true",
		"cocoonset.cocoonstack.io/os": cmp.Or(vm.OS, "linux"), "cocoonset.cocoonstack.io/storage": vm.Storage, rig.PolicyAnnotation: cmp.Or(s.spec.SnapshotPolicy, "always"),
	}
	if vm.ProbePort != 0 {
		all["vm.cocoonstack.io/probe-port"] = strconv.Itoa(vm.ProbePort)
	}
	if vm.ForcePull {
		all["cocoonset.cocoonstack.io/force-pull"] = "true"
	}
	if vm.Mode == "static" {
		all["cocoonset.cocoonstack.io/managed"] = ""
		all[rig.IDAnnotation] = vm.StaticVMID
		all[rig.IPAnnotation] = vm.StaticIP
	}
	return all
}

func (s *playedSet) build(name, role string, vm vmSpec) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{
		Namespace: metav1.NamespaceDefault, Name: name, Labels: map[string]string{rig.SetLabel: s.name, rig.RoleLabel: role}, Annotations: s.annotations(name, vm),
		OwnerReferences: []metav1.OwnerReference{{APIVersion: operatorGroup, Kind: "CocoonSet", Name: s.name, UID: s.uid, Controller: new(true)}},
	}}
	maps.DeleteFunc(pod.Annotations, func(_, value string) bool { return value == "" })
	pod.Annotations[rig.GenerationAnnotation] = fmt.Sprint(s.generation)
	s.WithSpec(`{terminationGracePeriodSeconds: 1, nodeSelector: {cocoonstack.io/pool: default}, containers: [{name: agent, image: "placeholder.invalid/none:latest"}],
		tolerations: [{key: virtual-kubelet.io/provider, operator: Exists}, {key: node.kubernetes.io/not-ready, operator: Exists}, {key: node.kubernetes.io/unreachable, operator: Exists}]}`)(pod)
	if s.spec.Class != "" {
		pod.Spec.NodeSelector["cocoonstack.io/snapshot-cpu-class"] = s.spec.Class
	}
	if vm.Storage != "" {
		pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceEphemeralStorage: resource.MustParse(vm.Storage)}
	}
	return pod
}
