// Package podstatus renders a VM's status as its pod's status and annotations.
//
// Its functions are pure. They change only the fields that the node owns, and rendering the same status twice
// gives no second patch.
package podstatus

import (
	"cmp"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/provider/api"
	"github.com/torpor/torpor/provider/internal/podconfig"
	"github.com/torpor/torpor/provider/internal/podspec"
	"github.com/torpor/torpor/provider/keys"
)

// Render returns a copy of pod in which every field that the node owns reflects the VM's status. It changes no
// other field.
func Render(pod *corev1.Pod, s machine.Status, hostIP string, now time.Time) *corev1.Pod {
	pod = pod.DeepCopy()
	setAnnotations(pod, s)
	setStatusFields(pod, s, hostIP, now)
	setConditions(pod, s, now)
	return pod
}

func setAnnotations(pod *corev1.Pod, s machine.Status) {
	var id, ip, bytes, size, pushed, rolledBack string
	if s.Live {
		id = s.ID
	}
	if s.Address.IsValid() {
		ip = s.Address.String()
	}
	if s.Snapshot != "" {
		bytes = strconv.FormatInt(s.SnapshotBytes, 10)
	}
	if s.Used && s.Size.CPUs > 0 {
		size = api.FormatSize(s.Size.CPUs, s.Size.MemoryBytes, s.Size.DiskBytes)
	}
	if !s.Pushed.IsZero() {
		pushed = s.Pushed.UTC().Format(time.RFC3339)
	}
	if s.Rollback.Done {
		rolledBack = s.Rollback.Request
	}
	for key, value := range map[string]string{
		keys.SizeAnnotation:             size,
		keys.PushedAnnotation:           pushed,
		keys.CopiesAnnotation:           copiesOf(s),
		keys.ObservedRollbackAnnotation: rolledBack,
		keys.ObservedRebootAnnotation:   s.Rebooted,
		keys.StateAnnotation:            string(s.State),
		keys.MessageAnnotation:          s.Message,
		keys.ObservedAnnotation:         s.Generation,
		keys.Backend:                    s.Hypervisor,
		keys.IDAnnotation:               id,
		keys.IPAnnotation:               ip,
		keys.SnapshotAnnotation:         s.Snapshot,
		keys.SnapshotBytesAnnotation:    bytes,
	} {
		if s.Reason == external && (key == keys.IDAnnotation || key == keys.IPAnnotation) {
			continue // The operator writes these two on a static pod.
		}
		if value == "" {
			delete(pod.Annotations, key)
		} else {
			metav1.SetMetaDataAnnotation(&pod.ObjectMeta, key, value)
		}
	}
}

func copiesOf(s machine.Status) string {
	var places []string
	if s.State == lifecycle.Hibernated && s.OnNode {
		places = append(places, "node")
	}
	if s.State == lifecycle.Hibernated && s.Snapshot != "" {
		places = append(places, "registry")
	}
	return strings.Join(places, ",")
}

func setStatusFields(pod *corev1.Pod, s machine.Status, hostIP string, now time.Time) {
	status := &pod.Status
	status.Phase = phaseOf(pod, s)
	status.Reason, status.Message = "", ""
	if s.Reason == lifecycle.DeadlineExceeded || s.Reason == lifecycle.Evicted || s.Reason == skipped {
		status.Reason, status.Message = string(s.Reason), s.Message
	}
	// kubectl shows this as the STATUS of a pod whose containers all run.
	if s.Sleep.Asleep && s.State == lifecycle.Ready {
		status.Reason = "Asleep"
	}
	status.HostIP = hostIP
	status.HostIPs = []corev1.HostIP{{IP: hostIP}}
	status.PodIP, status.PodIPs = "", nil
	if s.Address.IsValid() {
		status.PodIP = s.Address.String()
		status.PodIPs = []corev1.PodIP{{IP: status.PodIP}}
	}
	status.StartTime = cmp.Or(status.StartTime, &metav1.Time{Time: now})
	setContainerStatuses(pod, s)
}

// phaseOf is terminal only for a VM that has ended for good, because a pod can never leave a terminal phase.
// As on a kubelet, a pod is Running once all of its ordinary containers have been started.
func phaseOf(pod *corev1.Pod, s machine.Status) corev1.PodPhase {
	// Clients connect as soon as a pod is Running, so one that is about to get its address waits for that.
	awaitsAddress := s.Running && !s.Address.IsValid() && s.Reason == lifecycle.AwaitingAddress && !s.Overdue
	switch {
	case s.Finished && s.ExitCode == 0:
		return corev1.PodSucceeded
	case s.Finished:
		return corev1.PodFailed
	case s.Used && pod.Status.Phase == corev1.PodRunning, allBegan(pod, s) && !awaitsAddress:
		return corev1.PodRunning
	default:
		return corev1.PodPending
	}
}

// deleted is the reason in the last status of a pod that is kept by a finalizer.
const deleted lifecycle.Reason = "Deleted"

// Deleted returns the last status of a deleted pod. Last is its status when its containers ended, and is zero if they did not.
func Deleted(pod *corev1.Pod, last machine.Status) machine.Status {
	final := last
	final.Generation, final.Ended = podspec.Generation(pod), time.Now()
	final.Report, final.Containers = lifecycle.Report{Finished: true, Reason: deleted}, nil
	for of := range podconfig.Containers(pod) {
		c := last.Container(of.InGuest)
		c.Name, c.ContainerReport = of.InGuest, lifecycle.ContainerReport{Done: true}
		if c.Last.Ended.IsZero() {
			c.LastCode = lifecycle.Killed
		}
		if of.Role == guest.Ordinary {
			final.ExitCode = cmp.Or(final.ExitCode, c.LastCode)
		}
		final.Containers = append(final.Containers, c)
	}
	return final
}

// external is the reason in the status of a static pod, which represents a VM that runs elsewhere.
const external lifecycle.Reason = "External"

// Static returns the status of a static pod, which is always Ready. The pod gets no podIP, because anyone who can
// write its annotations could then make the cluster send requests to any address.
func Static(pod *corev1.Pod) machine.Status {
	s := machine.Status{Report: lifecycle.Report{State: lifecycle.Ready, Reason: external, Running: true, Started: true}, Generation: podspec.Generation(pod)}
	for c := range podconfig.Containers(pod) {
		s.Containers = append(s.Containers, machine.ContainerStatus{
			ContainerReport: lifecycle.ContainerReport{Running: true, Started: true, Ready: true},
			Name:            c.InGuest, Began: true, Released: true, Launched: pod.CreationTimestamp.Time,
		})
	}
	return s
}

const skipped lifecycle.Reason = "Skipped"

// Skipped returns the status of a pod that is meant for hosts, and for which nothing runs. It is Ready all the same,
// because a DaemonSet's roll-out would otherwise halt for the whole cluster. It has no address, so it is in no Service.
func Skipped(pod *corev1.Pod) machine.Status {
	s := Static(pod)
	s.Reason = skipped
	s.Message = "nothing runs for this pod, and it counts as Ready only so that its DaemonSet can roll out; " + podspec.HostAgentHint
	return s
}

// HasEnded reports whether the pod is in a terminal phase.
func HasEnded(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}
