package rig

import (
	"cmp"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

// Annotated returns a pod edit that sets an annotation.
func Annotated(key, value string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) { metav1.SetMetaDataAnnotation(&pod.ObjectMeta, key, value) }
}

// Sleepy is a pod edit that lets the guest sleep after one idle second.
var Sleepy = Annotated(lab.SleepAnnotation, "1s")

// Hasty is a pod edit that shortens the grace period to a second.
func Hasty(pod *corev1.Pod) { pod.Spec.TerminationGracePeriodSeconds = new(int64(1)) }

// WithImage returns a pod edit that sets the container's image.
func WithImage(reference string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) { pod.Spec.Containers[0].Image = reference }
}

// Script returns a pod edit that runs shell commands in place of the image's command. Such a command ignores SIGTERM
// unless it has a trap, so the pod gets a short grace period unless it already has one.
func Script(text string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Command = []string{"sh", "-c", text}
		pod.Spec.TerminationGracePeriodSeconds = cmp.Or(pod.Spec.TerminationGracePeriodSeconds, new(int64(1)))
	}
}

// ThenServe ends a Script with a web server for /dev/shm.
const ThenServe = "; exec httpd -f -p 80 -h /dev/shm"

// WithSpec returns a pod edit that merges YAML into the pod's spec.
func (r *Rig) WithSpec(text string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) { testenv.Must(r, yaml.UnmarshalStrict([]byte(text), &pod.Spec)) }
}

// WithContainer returns a pod edit that merges YAML into the pod's container.
func (r *Rig) WithContainer(text string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) { testenv.Must(r, yaml.UnmarshalStrict([]byte(text), &pod.Spec.Containers[0])) }
}

// WithOthers returns a pod edit that adds the initContainers and containers in YAML. They get the image of the pod's
// container unless they name one.
func (r *Rig) WithOthers(text string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) {
		var more corev1.PodSpec
		testenv.Must(r, yaml.UnmarshalStrict([]byte(text), &more))
		for _, list := range [][]corev1.Container{more.InitContainers, more.Containers} {
			for n := range list {
				list[n].Image = cmp.Or(list[n].Image, pod.Spec.Containers[0].Image)
			}
		}
		pod.Spec.InitContainers = append(pod.Spec.InitContainers, more.InitContainers...)
		pod.Spec.Containers = append(pod.Spec.Containers, more.Containers...)
	}
}

// InNamespace returns a pod edit that sets the namespace. A missing namespace is created, and stays until the lab ends.
func (r *Rig) InNamespace(namespace string) func(*corev1.Pod) {
	_, err := r.Client.CoreV1().Namespaces().Create(r.Ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: namespace}}, metav1.CreateOptions{})
	if !apierrors.IsAlreadyExists(err) {
		testenv.Must(r, err)
	}
	// No pod is admitted without this account. The controller manager tries to create it only once if the API server's
	// cache still shows an earlier namespace of the name as terminating.
	testenv.Eventually(r, func() error {
		account := &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: "default"}}
		if _, err := r.Client.CoreV1().ServiceAccounts(namespace).Create(r.Ctx, account, metav1.CreateOptions{}); !apierrors.IsAlreadyExists(err) {
			return err
		}
		return nil
	})
	return func(pod *corev1.Pod) { pod.Namespace = namespace }
}

// ForkOf returns a pod edit that makes the pod a fork of the parent.
func ForkOf(parent *Guest) func(*corev1.Pod) { return Annotated(ForkAnnotation, parent.VMName()) }

// CloneOf returns a pod edit that makes the pod a clone of a template.
func CloneOf(template string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) {
		Annotated(ModeAnnotation, "clone")(pod)
		Annotated(ImageAnnotation, template)(pod)
	}
}

// Labelled gives a pod a label.
func Labelled(key, value string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) { metav1.SetMetaDataLabel(&pod.ObjectMeta, key, value) }
}
