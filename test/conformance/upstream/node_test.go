//nolint:unused // The file of Kubernetes that is laid over this directory uses these.
package e2enode

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/onsi/ginkgo/v2"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
	cri "k8s.io/cri-api/pkg/apis"
	"k8s.io/kubernetes/test/e2e/framework"
	"k8s.io/kubernetes/test/e2e/framework/pod"
	"k8s.io/kubernetes/test/utils/image"
)

// These are what the tests of container lifecycles take from the rest of their package.
var (
	SIGDescribe  = framework.SIGDescribe("node")
	busyboxImage = image.GetE2EImage(image.BusyBox)
	agnhostImage = image.GetE2EImage(image.Agnhost)
	defaultImage = busyboxImage
)

const testFinalizer, kubeletHealthCheckURL = "example.com/test-finalizer", ""

// WaitForPodContainerRestartCount waits until the nth container has restarted that often.
func WaitForPodContainerRestartCount(ctx context.Context, c kubernetes.Interface, namespace, name string, n int, count int32, timeout time.Duration) error {
	return pod.WaitForPodCondition(ctx, c, namespace, name, "restarted", timeout, func(p *corev1.Pod) (bool, error) {
		return nth(p.Status.ContainerStatuses, n).RestartCount >= count, nil
	})
}

// WaitForPodInitContainerRestartCount waits until the nth init container has restarted that often.
func WaitForPodInitContainerRestartCount(ctx context.Context, c kubernetes.Interface, namespace, name string, n int, count int32, timeout time.Duration) error {
	return pod.WaitForPodCondition(ctx, c, namespace, name, "restarted", timeout, func(p *corev1.Pod) (bool, error) {
		return nth(p.Status.InitContainerStatuses, n).RestartCount >= count, nil
	})
}

// WaitForPodInitContainerToFail waits until the nth init container waits for that reason. The pod must stay Pending.
func WaitForPodInitContainerToFail(ctx context.Context, c kubernetes.Interface, namespace, name string, n int, reason string, timeout time.Duration) error {
	return pod.WaitForPodCondition(ctx, c, namespace, name, "waiting with "+reason, timeout, func(p *corev1.Pod) (bool, error) {
		if p.Status.Phase != corev1.PodPending {
			return false, fmt.Errorf("the pod is %s", p.Status.Phase)
		}
		waiting := nth(p.Status.InitContainerStatuses, n).State.Waiting
		return waiting != nil && waiting.Reason == reason, nil
	})
}

func nth(statuses []corev1.ContainerStatus, n int) corev1.ContainerStatus {
	if n >= len(statuses) {
		return corev1.ContainerStatus{}
	}
	return statuses[n]
}

// The controller manager deletes a test's pods with its namespace.
func addAfterEachForCleaningUpPods(*framework.Framework) {}

// Only the tests that are marked Serial stop a kubelet or call its container runtime. A Torpor node has neither.
var errNoKubelet = errors.New("this test needs a kubelet and a container runtime")

func kubeletHealthCheck(string) bool { return false }

func getCRIClient() (cri.RuntimeService, cri.ImageManagerService, error) {
	return nil, nil, errNoKubelet
}

func mustStopKubelet(context.Context, *framework.Framework) func(context.Context) {
	ginkgo.Fail(errNoKubelet.Error())
	return nil
}
