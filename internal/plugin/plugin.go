// Package plugin does the work of `kubectl torpor`. It only reads and writes objects of the user's namespace, so a
// manifest can ask for all that it does. It builds for every system.
package plugin

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/torpor/torpor/provider/api"
	"github.com/torpor/torpor/provider/keys"
)

// runtimeClass is the name that deploy/runtimeclass.yaml gives it.
const runtimeClass = "torpor"

// Client acts in one namespace. Only List takes the empty one, for all.
type Client struct {
	Kubernetes kubernetes.Interface
	API        *api.Client
	Namespace  string
	// Progress is told what an object is waiting for. It is called from several goroutines.
	Progress func(string)
}

func (c *Client) pods() coreclient.PodInterface { return c.Kubernetes.CoreV1().Pods(c.Namespace) }

// isVM is true for a pod that a Torpor node has or is to get.
func isVM(pod *corev1.Pod) bool {
	class := pod.Spec.RuntimeClassName
	return class != nil && *class == runtimeClass || pod.Annotations[keys.StateAnnotation] != ""
}

func (c *Client) pod(ctx context.Context, name string) (*corev1.Pod, error) {
	pod, err := c.pods().Get(ctx, name, metav1.GetOptions{})
	if err == nil && !isVM(pod) {
		err = fmt.Errorf("the pod %s does not run on a Torpor node", name)
	}
	return pod, err
}

// Selection names pods, or matches them by their labels. All matches every VM.
type Selection struct {
	Names    []string
	Selector string
	All      bool
}

func (c *Client) selected(ctx context.Context, s Selection) (pods []*corev1.Pod, err error) {
	if len(s.Names) > 0 == (s.All || s.Selector != "") {
		return nil, errors.New("name pods, or else give --selector or --all")
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(s.Names))) {
		pod, err := c.pod(ctx, name)
		if err != nil {
			return nil, err
		}
		pods = append(pods, pod)
	}
	if len(pods) > 0 {
		return pods, nil
	}
	pods, err = c.listPods(ctx, s.Selector)
	if pods = slices.DeleteFunc(pods, func(pod *corev1.Pod) bool { return hasEnded(pod) || pod.DeletionTimestamp != nil }); err == nil && len(pods) == 0 {
		err = fmt.Errorf("no VM of the namespace %s matches", c.Namespace)
	}
	return pods, err
}

func (c *Client) listPods(ctx context.Context, selector string) (pods []*corev1.Pod, err error) {
	list, err := c.pods().List(ctx, metav1.ListOptions{LabelSelector: selector})
	if err != nil {
		return nil, err
	}
	for n := range list.Items {
		if isVM(&list.Items[n]) {
			pods = append(pods, &list.Items[n])
		}
	}
	return pods, nil
}

// annotate removes a key whose value is nil. It fails if the pod has been replaced.
func (c *Client) annotate(ctx context.Context, pod *corev1.Pod, annotations map[string]*string) (*corev1.Pod, error) {
	return c.edit(ctx, pod, annotations, "")
}

// edit is annotate that also sets the first container's image, unless that is empty.
func (c *Client) edit(ctx context.Context, pod *corev1.Pod, annotations map[string]*string, image string) (*corev1.Pod, error) {
	text, _ := json.Marshal(annotations) // Plain values always encode.
	var spec string
	if image != "" {
		quoted, _ := json.Marshal(image)
		spec = fmt.Sprintf(`, "spec": {"containers": [{"name": %q, "image": %s}]}`, pod.Spec.Containers[0].Name, quoted)
	}
	patch := fmt.Appendf(nil, `{"metadata": {"uid": %q, "annotations": %s}%s}`, pod.UID, text, spec)
	return c.pods().Patch(ctx, pod.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{})
}

// token tells a request from all earlier ones.
func token() string { return strings.ToLower(rand.Text()[:10]) }

// forEach works on all pods at once, and returns the VMs of those for which that has succeeded.
func forEach(pods []*corev1.Pod, do func(*corev1.Pod) (*corev1.Pod, error)) ([]VM, error) {
	failures := make([]error, len(pods))
	var tasks sync.WaitGroup
	for n := range pods {
		tasks.Go(func() { pods[n], failures[n] = do(pods[n]) })
	}
	tasks.Wait()
	done := []VM{}
	for n, pod := range pods {
		if failures[n] == nil {
			done = append(done, vmOf(pod))
		}
	}
	return done, errors.Join(failures...)
}

// withManifests explains the error of a cluster that lacks Torpor's kinds.
func withManifests(err error) error {
	if apierrors.IsNotFound(err) && apierrors.IsUnexpectedServerError(err) {
		return fmt.Errorf("%w; an administrator must apply Torpor's manifests", err)
	}
	return err
}
