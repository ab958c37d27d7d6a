package podspec

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/provider/keys"
)

const (
	// minCheckpointEvery keeps a guest from spending all its time on checkpoints.
	minCheckpointEvery = 5 * time.Second
	defaultKeep        = 10
	maxKeep            = 1000
	// maxRequest limits the text by which a pod asks for a rollback or a boot, since the VM stores that.
	maxRequest = 320
)

// applyHistory adds what a pod asks for in the way of checkpoints, rollbacks and boots. It names what it does not understand.
func applyHistory(pod *corev1.Pod, wanted *spec.VM) (ignored []string) {
	ignore := func(key, format string, args ...any) {
		ignored = append(ignored, fmt.Sprintf("%s: %.40q (%s)", key, pod.Annotations[key], fmt.Sprintf(format, args...)))
	}
	var understood bool
	if wanted.CheckpointEvery, understood = duration(pod, keys.CheckpointEveryAnnotation, minCheckpointEvery); !understood {
		ignore(keys.CheckpointEveryAnnotation, "only a time of %s or more in s, m and h counts, such as 15m or 24h", minCheckpointEvery)
	}
	keep, err := strconv.Atoi(cmp.Or(normalized(pod, keys.CheckpointKeepAnnotation), strconv.Itoa(defaultKeep)))
	if err != nil || keep < 1 || keep > maxKeep {
		// A mistake must not cost checkpoints.
		keep = maxKeep
		ignore(keys.CheckpointKeepAnnotation, "only a number from 1 to %d counts; until it is corrected, %[1]d are kept", maxKeep)
	}
	wanted.KeepCheckpoints = keep

	rollback := strings.TrimSpace(pod.Annotations[keys.RollbackAnnotation])
	switch name, _, _ := strings.Cut(rollback, "@"); {
	case rollback == "":
	case len(rollback) > maxRequest || !isObjectName(name):
		ignore(keys.RollbackAnnotation, "only a checkpoint's name counts, which @ and a short text may follow")
	default:
		wanted.Rollback = spec.Rollback{Request: rollback, Checkpoint: name}
	}
	if wanted.Reboot = strings.TrimSpace(pod.Annotations[keys.RebootAnnotation]); len(wanted.Reboot) > maxRequest {
		wanted.Reboot = ""
		ignore(keys.RebootAnnotation, "it has more than %d bytes", maxRequest)
	}
	wanted.Discard = strings.TrimSpace(pod.Annotations[keys.DiscardAnnotation])
	return ignored
}

func isObjectName(name string) bool { return len(validation.IsDNS1123Subdomain(name)) == 0 }
