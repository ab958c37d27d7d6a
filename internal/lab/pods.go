package lab

import (
	"context"
	"encoding/json"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/yaml"

	"github.com/torpor/torpor/deploy"
)

// Annotations that the demo and the tests use. They are spelled out here, so that a test notices if the node renames one.
const (
	HibernateAnnotation = "vm.cocoonstack.io/hibernate"
	SleepAnnotation     = "torpor.vm/sleep-after"
	StateAnnotation     = "vm.cocoonstack.io/lifecycle-state"
	MessageAnnotation   = "vm.cocoonstack.io/lifecycle-state-message"
)

// Pod returns the example pod with the given name. Like cocoon-operator's pods, it has its own toleration in place of
// the RuntimeClass. The upgrade test runs it on the oldest release, which refuses a pod that names a class.
func Pod(name string) (*corev1.Pod, error) {
	pod := &corev1.Pod{}
	err := yaml.UnmarshalStrict([]byte(deploy.ExamplePod), pod)
	pod.Namespace, pod.Name = metav1.NamespaceDefault, name
	pod.Spec.RuntimeClassName = nil
	pod.Spec.NodeSelector = map[string]string{"type": "virtual-kubelet"}
	pod.Spec.Tolerations = []corev1.Toleration{
		{Key: "virtual-kubelet.io/provider", Operator: corev1.TolerationOpExists},
		// The lab's nodes share this machine's disk, and some tests fill theirs.
		{Key: corev1.TaintNodeDiskPressure, Operator: corev1.TolerationOpExists},
	}
	return pod, err
}

// Annotate sets one annotation, or removes it if value is empty.
func Annotate(ctx context.Context, client kubernetes.Interface, pod *corev1.Pod, key, value string) error {
	change := map[string]*string{key: nil}
	if value != "" {
		change[key] = &value
	}
	annotations, err := json.Marshal(change)
	if err == nil {
		patch := fmt.Appendf(nil, `{"metadata":{"annotations":%s}}`, annotations)
		_, err = client.CoreV1().Pods(pod.Namespace).Patch(ctx, pod.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	}
	return err
}

// Asleep returns the status of the pod's Asleep condition, or "" if it has none.
func Asleep(pod *corev1.Pod) corev1.ConditionStatus {
	for _, c := range pod.Status.Conditions {
		if c.Type == "torpor.vm/Asleep" {
			return c.Status
		}
	}
	return ""
}

// Events lists the events of one pod, without those of earlier pods with the same name.
func Events(ctx context.Context, client kubernetes.Interface, pod *corev1.Pod) ([]corev1.Event, error) {
	list, err := client.CoreV1().Events(pod.Namespace).List(ctx, metav1.ListOptions{FieldSelector: "involvedObject.uid=" + string(pod.UID)})
	if err != nil {
		return nil, err
	}
	return list.Items, nil
}
