package provider

import (
	"context"
	"encoding/json"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/torpor/torpor/provider/internal/apicall"
	"github.com/torpor/torpor/provider/internal/podstatus"
	"github.com/torpor/torpor/provider/keys"
)

// defaultToleration is the number of seconds that the API server lets a pod stay on an unreachable node, unless
// the pod says otherwise.
const defaultToleration = 300

// extendTolerations replaces a pod's default tolerations of an outage with the node's setting. It returns the pod
// as it is afterwards, and an error only if another attempt may succeed.
func (p *Provider) extendTolerations(ctx context.Context, pod *corev1.Pod) (*corev1.Pod, error) {
	patch := p.tolerationPatch(pod)
	if patch == nil {
		return pod, nil
	}
	ctx, cancel := context.WithTimeout(ctx, apicall.Timeout/3)
	defer cancel()
	extended, err := p.editor.CoreV1().Pods(pod.Namespace).Patch(ctx, pod.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	if err == nil {
		return extended, nil
	}
	if !apierrors.IsForbidden(err) && !apierrors.IsInvalid(err) && !apierrors.IsBadRequest(err) {
		return pod, err
	}
	p.tolerationWarning.Do(func() {
		p.log.Warn("cannot extend a pod's default tolerations, so an outage of the node evicts it; allow the node to patch pods", "pod", pod.Namespace+"/"+pod.Name, "error", err)
	})
	return pod, nil
}

// tolerationPatch returns the patch for extendTolerations, or nil if none is needed. It changes only a toleration
// that has the default time, or the time that the node gave it under an earlier setting. Adding a second
// toleration would not work, because the shortest one counts.
func (p *Provider) tolerationPatch(pod *corev1.Pod) []byte {
	if pod.DeletionTimestamp != nil || podstatus.HasEnded(pod) {
		return nil
	}
	var applied struct {
		Spec struct{ Tolerations []corev1.Toleration }
	}
	_ = json.Unmarshal([]byte(pod.Annotations[corev1.LastAppliedConfigAnnotation]), &applied) // Most pods do not have this annotation.
	var extended map[string]int64
	err := json.Unmarshal([]byte(pod.Annotations[keys.TolerationAnnotation]), &extended)
	if err != nil || extended == nil {
		extended = map[string]int64{}
	}
	var wanted *int64
	if p.toleration > 0 {
		wanted = &p.toleration
	}

	tolerations := slices.Clone(pod.Spec.Tolerations)
	changed := false
	for n := range tolerations {
		t := &tolerations[n]
		seconds := ptr.Deref(t.TolerationSeconds, 0)
		forOutage := (t.Key == corev1.TaintNodeNotReady || t.Key == corev1.TaintNodeUnreachable) &&
			t.Operator == corev1.TolerationOpExists && t.Effect == corev1.TaintEffectNoExecute
		chosen := slices.ContainsFunc(applied.Spec.Tolerations, func(own corev1.Toleration) bool { return own.MatchToleration(t) })
		expected, ok := extended[t.Key]
		if !ok {
			expected = defaultToleration
		}
		if forOutage && !chosen && seconds == expected && seconds != p.toleration {
			t.TolerationSeconds = wanted
			extended[t.Key] = p.toleration
			changed = true
		}
	}
	if !changed {
		return nil
	}
	var patch struct {
		Metadata struct {
			UID             types.UID         `json:"uid"`
			ResourceVersion string            `json:"resourceVersion"`
			Annotations     map[string]string `json:"annotations"`
		} `json:"metadata"`
		Spec struct {
			Tolerations []corev1.Toleration `json:"tolerations"`
		} `json:"spec"`
	}
	note, _ := json.Marshal(extended) // Plain values always encode.
	patch.Metadata.UID = pod.UID
	patch.Metadata.ResourceVersion = pod.ResourceVersion
	patch.Metadata.Annotations = map[string]string{keys.TolerationAnnotation: string(note)}
	patch.Spec.Tolerations = tolerations
	text, _ := json.Marshal(patch)
	return text
}
