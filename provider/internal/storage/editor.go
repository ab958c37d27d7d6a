package storage

import (
	"context"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
)

// sharedEditor is a client for which deleting a PersistentVolume that is gone succeeds. Every node reclaims a volume that
// no node has, and the provisioner library would log an error on all but the first.
type sharedEditor struct{ kubernetes.Interface }

func (e sharedEditor) CoreV1() corev1client.CoreV1Interface { return sharedCore{e.Interface.CoreV1()} }

type sharedCore struct{ corev1client.CoreV1Interface }

func (c sharedCore) PersistentVolumes() corev1client.PersistentVolumeInterface {
	return sharedVolumes{c.CoreV1Interface.PersistentVolumes()}
}

type sharedVolumes struct {
	corev1client.PersistentVolumeInterface
}

func (v sharedVolumes) Delete(ctx context.Context, name string, options metav1.DeleteOptions) error {
	if err := v.PersistentVolumeInterface.Delete(ctx, name, options); !apierrors.IsNotFound(err) {
		return err
	}
	return nil
}
