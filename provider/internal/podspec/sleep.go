package podspec

import (
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/provider/keys"
)

// minSleepAfter keeps a guest from spending all its time going to sleep and waking.
const minSleepAfter = time.Second

// applySleep adds when a pod's VM sleeps and wakes. It names what has no effect.
func applySleep(pod *corev1.Pod, wanted *spec.VM) (ignored []string) {
	after, understood := duration(pod, keys.SleepAnnotation, minSleepAfter)
	if !understood {
		ignored = append(ignored, fmt.Sprintf("%s: %.20q (only a time of %s or more in s, m and h counts, such as 90s, 5m or 24h)", keys.SleepAnnotation, pod.Annotations[keys.SleepAnnotation], minSleepAfter))
	}
	// A Job that waits quietly would never finish.
	if owner := metav1.GetControllerOf(pod); after > 0 && owner != nil && owner.Kind == "Job" && !isTrue(pod, keys.SleepInJobAnnotation) {
		after = 0
		ignored = append(ignored, fmt.Sprintf("%s (a Job's pod sleeps only with %s)", keys.SleepAnnotation, keys.SleepInJobAnnotation))
	}
	schedule := spec.Schedule(strings.TrimSpace(pod.Annotations[keys.WakeScheduleAnnotation]))
	if err := schedule.Check(); schedule != "" && err != nil {
		return append(ignored, fmt.Sprintf("%s: %.64q (%.160s; until it is corrected, the VM stays awake)", keys.WakeScheduleAnnotation, schedule, err))
	}
	wanted.SleepAfter, wanted.WakeSchedule = after, schedule
	return ignored
}
