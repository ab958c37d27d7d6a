package storage

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	affinity "k8s.io/component-helpers/storage/volume"

	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/provider/internal/apicall"
)

// Publish implements volumes.Storage.
func (s *Storage) Publish(ctx context.Context, id spec.Pod, claim spec.Claim) (path string, err error) {
	volume, err := s.volumeOf(claim)
	if err != nil {
		return "", err
	}
	// No scheduler has checked this for a pod that names its node. Here, the path of another host's volume is another disk.
	if err := s.checkAffinity(ctx, volume); err != nil || claim.Device.Driver == "" {
		return claim.Device.Path, err
	}
	pod := s.Pod(id)
	if pod == nil {
		return "", errors.New("the pod is gone")
	}
	return s.plugins.Publish(ctx, volume, pod, claim.ReadOnly)
}

func (s *Storage) volumeOf(claim spec.Claim) (*corev1.PersistentVolume, error) {
	volume, found := s.volumes.Get("", claim.Volume)
	if !found || string(volume.UID) != claim.Device.UID {
		return nil, errors.New("its volume no longer exists")
	}
	return volume, nil
}

func (s *Storage) checkAffinity(ctx context.Context, volume *corev1.PersistentVolume) error {
	ctx, cancel := context.WithTimeout(ctx, apicall.Timeout)
	defer cancel()
	node, err := s.Client.CoreV1().Nodes().Get(ctx, s.Node, metav1.GetOptions{})
	if err != nil {
		return err
	}
	if err := affinity.CheckNodeAffinity(volume, node.Labels); err != nil {
		return fmt.Errorf("the nodeAffinity of its volume %s leaves out this node: %w", volume.Name, err)
	}
	return nil
}

// Unpublish implements volumes.Storage.
func (s *Storage) Unpublish(ctx context.Context, volume string, device spec.Device) error {
	if device.Driver == "" {
		return nil
	}
	return s.plugins.Unpublish(ctx, volume, device)
}

// Expand implements volumes.Storage.
func (s *Storage) Expand(ctx context.Context, claim spec.Claim) error {
	volume, err := s.volumeOf(claim)
	if err != nil || claim.Device.Driver == "" {
		return err
	}
	return s.plugins.Expand(ctx, volume, claim.Bytes)
}

// DevicesChanged implements volumes.Storage.
func (s *Storage) DevicesChanged() { s.InUseChanged() }

// InUse returns the names by which a Node keeps the cluster from detaching devices.
func InUse(devices []spec.Device) (names []corev1.UniqueVolumeName) {
	for _, d := range devices {
		if d.Driver != "" {
			names = append(names, corev1.UniqueVolumeName("kubernetes.io/csi/"+d.Driver+"^"+d.Handle))
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// NodeIsGone implements volumes.Storage. It lists the Node, because a node may get only its own.
func (s *Storage) NodeIsGone(ctx context.Context, node string) bool {
	ctx, cancel := context.WithTimeout(ctx, apicall.Timeout)
	defer cancel()
	list, err := s.Client.CoreV1().Nodes().List(ctx, metav1.SingleObject(metav1.ObjectMeta{Name: node}))
	return err == nil && (len(list.Items) == 0 ||
		slices.ContainsFunc(list.Items[0].Spec.Taints, func(t corev1.Taint) bool { return t.Key == corev1.TaintNodeOutOfService }))
}
