package volumes

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

func clientAs(r *rig.Rig, user string, groups ...string) kubernetes.Interface {
	config := testenv.Value(clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG")))(r)
	config.Impersonate.UserName, config.Impersonate.Groups, config.QPS = user, groups, -1
	return kubernetes.NewForConfigOrDie(config)
}

func TestANodeHasNoPowerOverTheVolumesOfAnothersPods(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	claim := r.CreateClaim("guarded", "32Mi")
	r.Create("guarded", "node-2", rig.Hasty, claim.At("/data")).Await("ready", "")
	name := claim.Volume()
	createVolume(r, "foreign", "32Mi", "local: {path: /nowhere}")

	editor, dry := clientAs(r, "system:serviceaccount:torpor-vms:torpor-editor-node-1"), []string{metav1.DryRunAll}
	volumes := editor.CoreV1().PersistentVolumes()
	patch := func(name, text string) error {
		_, err := volumes.Patch(r.Ctx, name, types.MergePatchType, []byte(text), metav1.PatchOptions{DryRun: dry})
		return err
	}
	create := func(edit func(*corev1.PersistentVolume)) error {
		volume := testenv.Value(r.Client.CoreV1().PersistentVolumes().Get(r.Ctx, name, metav1.GetOptions{}))(t)
		volume.ObjectMeta, volume.Spec.ClaimRef.UID, volume.Spec.CSI.VolumeHandle = metav1.ObjectMeta{Name: "pvc-new"}, "new", "pvc-new"
		edit(volume)
		_, err := volumes.Create(r.Ctx, volume, metav1.CreateOptions{DryRun: dry})
		return err
	}
	leases := testenv.Value(r.Client.CoordinationV1().Leases("torpor-vms").List(r.Ctx, metav1.ListOptions{}))(t).Items
	lease := leases[slices.IndexFunc(leases, func(l coordinationv1.Lease) bool { return strings.Contains(l.Annotations["torpor.vm/deed"], name) })]
	permit := func(node string) error {
		text := fmt.Appendf(nil, `{"metadata": {"annotations": {"permit.torpor.vm/%s": "torpor.volumes %s %s"}}}`, lease.Name, name, lease.ResourceVersion)
		_, err := clientAs(r, "system:node:"+node, "system:nodes").CoreV1().ServiceAccounts("torpor-vms").
			Patch(r.Ctx, "torpor-editor-"+node, types.MergePatchType, text, metav1.PatchOptions{DryRun: dry})
		return err
	}

	testenv.Must(t, errors.Join(create(func(*corev1.PersistentVolume) {}), patch(name, `{"spec": {"capacity": {"storage": "1Gi"}}}`), permit("node-2")))
	for what, err := range map[string]error{
		"gets a permit":          permit("node-1"),
		"deletes the Lease":      editor.CoordinationV1().Leases("torpor-vms").Delete(r.Ctx, lease.Name, metav1.DeleteOptions{DryRun: dry}),
		"deletes the volume":     volumes.Delete(r.Ctx, name, metav1.DeleteOptions{DryRun: dry}),
		"unbinds it":             patch(name, `{"spec": {"claimRef": null}}`),
		"changes its policy":     patch(name, `{"spec": {"persistentVolumeReclaimPolicy": "Retain"}}`),
		"shrinks it":             patch(name, `{"spec": {"capacity": {"storage": "1Mi"}}}`),
		"removes its protection": patch(name, `{"metadata": {"finalizers": null}}`),
		"gives it an owner":      patch(name, `{"metadata": {"ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": "gone", "uid": "gone"}]}}`),
		"grows another's kind":   patch("foreign", `{"spec": {"capacity": {"storage": "1Gi"}}}`),
		"makes an alias":         create(func(v *corev1.PersistentVolume) { v.Spec.CSI.VolumeHandle = name }),
		"binds another's name":   create(func(v *corev1.PersistentVolume) { v.Spec.ClaimRef.UID = "other" }),
		"makes a host path": create(func(v *corev1.PersistentVolume) {
			v.Spec.CSI, v.Spec.HostPath = nil, &corev1.HostPathVolumeSource{Path: "/nowhere"}
		}),
	} {
		if !apierrors.IsForbidden(err) {
			t.Errorf("node-1 %s: %v", what, err)
		}
	}
}
