package provider

import (
	"context"
	"encoding/json"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/torpor/torpor/provider/internal/apicall"
	"github.com/torpor/torpor/provider/internal/keys"
	"github.com/torpor/torpor/provider/internal/podstatus"
)

// defaultToleration is what the API server gives a pod that has none for an outage of its node.
const defaultToleration = 300

// lift returns the pod as it is afterwards, and an error only if another attempt may work.
func (p *Provider) lift(ctx context.Context, pod *corev1.Pod) (*corev1.Pod, error) {
	patch := p.tolerationPatch(pod)
	if patch == nil {
		return pod, nil
	}
	ctx, cancel := context.WithTimeout(ctx, apicall.Timeout/3)
	defer cancel()
	lifted, err := p.client.CoreV1().Pods(pod.Namespace).Patch(ctx, pod.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	if err == nil {
		return lifted, nil
	} else if !apierrors.IsForbidden(err) && !apierrors.IsInvalid(err) && !apierrors.IsBadRequest(err) {
		return pod, err
	}
	p.unlifted.Do(func() {
		p.log.Warn("cannot lift a pod's default tolerations, so an outage evicts it", "pod", pod.Namespace+"/"+pod.Name, "error", err)
	})
	return pod, nil
}

// tolerationPatch returns nil unless the pod has that default, or what the node has put in
// its place under another setting. A second toleration would not help, as the shortest counts.
func (p *Provider) tolerationPatch(pod *corev1.Pod) []byte {
	if pod.DeletionTimestamp != nil || podstatus.HasEnded(pod) {
		return nil
	}
	var applied struct {
		Spec struct{ Tolerations []corev1.Toleration }
	}
	_ = json.Unmarshal([]byte(pod.Annotations[corev1.LastAppliedConfigAnnotation]), &applied) // Most pods have none.
	var lifted map[string]int64
	if json.Unmarshal([]byte(pod.Annotations[keys.TolerationAnnotation]), &lifted) != nil || lifted == nil {
		lifted = map[string]int64{}
	}
	var wanted *int64
	if p.toleration > 0 {
		wanted = &p.toleration
	}

	tolerations, changed := slices.Clone(pod.Spec.Tolerations), false
	for n := range tolerations {
		t := &tolerations[n]
		has := int64(0)
		if t.TolerationSeconds != nil {
			has = *t.TolerationSeconds
		}
		forOutage := (t.Key == corev1.TaintNodeNotReady || t.Key == corev1.TaintNodeUnreachable) && t.Operator == corev1.TolerationOpExists && t.Effect == corev1.TaintEffectNoExecute
		chosen := slices.ContainsFunc(applied.Spec.Tolerations, func(own corev1.Toleration) bool { return own.MatchToleration(t) })
		set, marked := lifted[t.Key]
		unchosen := marked && has == set || !marked && has == defaultToleration
		if forOutage && !chosen && unchosen && has != p.toleration {
			t.TolerationSeconds, lifted[t.Key], changed = wanted, p.toleration, true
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
	note, _ := json.Marshal(lifted) // These are plain values.
	patch.Metadata.UID, patch.Metadata.ResourceVersion, patch.Metadata.Annotations = pod.UID, pod.ResourceVersion, map[string]string{keys.TolerationAnnotation: string(note)}
	patch.Spec.Tolerations = tolerations
	text, _ := json.Marshal(patch)
	return text
}
