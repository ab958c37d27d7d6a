package csi

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/volumes"
	"github.com/torpor/torpor/provider/internal/apicall"
)

var attachmentPoll = backoff.Policy{First: 50 * time.Millisecond, Max: time.Second}

// paths are where a volume is staged and published. A plugin's container sees them, as it does a kubelet's.
type paths struct{ dir, staging, device string }

func (p *Plugins) pathsOf(volume string) paths {
	dir := filepath.Join(p.KubeletDir, "plugins", "torpor.vm", p.Node, volume)
	return paths{dir, filepath.Join(dir, "staging"), filepath.Join(dir, "device")}
}

// stagedAt returns the empty string for a plugin that does not stage.
func (pl *plugin) stagedAt(at paths) string {
	if !pl.stages {
		return ""
	}
	return at.staging
}

// blockAccess asks for a block device, whatever the volume's mode. The guest mounts that.
func blockAccess(volume *corev1.PersistentVolume) *csi.VolumeCapability {
	mode := csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER
	// The attacher goes by the same order.
	if slices.Contains(volume.Spec.AccessModes, corev1.ReadWriteMany) {
		mode = csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER
	} else if slices.Equal(volume.Spec.AccessModes, []corev1.PersistentVolumeAccessMode{corev1.ReadOnlyMany}) {
		mode = csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY
	}
	return &csi.VolumeCapability{
		AccessType: &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}},
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: mode},
	}
}

// Publish waits for the cluster to attach a volume, has its plugin stage and publish it, and returns the path of its device.
func (p *Plugins) Publish(ctx context.Context, volume *corev1.PersistentVolume, pod *corev1.Pod, readOnly bool) (path string, err error) {
	source, at := volume.Spec.CSI, p.pathsOf(volume.Name)
	pl, err := p.find(source.Driver)
	if err != nil {
		return "", err
	}
	request := &csi.NodePublishVolumeRequest{
		VolumeId: source.VolumeHandle, StagingTargetPath: pl.stagedAt(at), TargetPath: at.device, VolumeCapability: blockAccess(volume), Readonly: readOnly,
	}
	stageSecrets, err := p.askCluster(ctx, source, pod, request)
	if err != nil {
		return "", err
	}
	if err := os.MkdirAll(at.staging, 0o750); err != nil {
		return "", err
	}
	err = pl.call(ctx, func(ctx context.Context, node csi.NodeClient) (err error) {
		if pl.stages {
			_, err = node.NodeStageVolume(ctx, &csi.NodeStageVolumeRequest{
				VolumeId: request.GetVolumeId(), PublishContext: request.GetPublishContext(), StagingTargetPath: at.staging,
				VolumeCapability: request.GetVolumeCapability(), Secrets: stageSecrets, VolumeContext: source.VolumeAttributes,
			})
		}
		if err == nil {
			_, err = node.NodePublishVolume(ctx, request)
		}
		return err
	})
	if status.Code(err) == codes.InvalidArgument && ptr.Deref(volume.Spec.VolumeMode, "") != corev1.PersistentVolumeBlock {
		err = fmt.Errorf("%w (%w)", volumes.ErrDirectory, err)
	}
	return at.device, err
}

// askCluster adds to a request what the API server has for it, and returns the secrets for staging.
func (p *Plugins) askCluster(ctx context.Context, source *corev1.CSIPersistentVolumeSource, pod *corev1.Pod, request *csi.NodePublishVolumeRequest) (map[string]string, error) {
	ctx, cancel := context.WithTimeout(ctx, apicall.Timeout)
	defer cancel()
	driver, err := p.Client.StorageV1().CSIDrivers().Get(ctx, source.Driver, metav1.GetOptions{})
	if apicall.IsAbsent(err) {
		driver, err = &storagev1.CSIDriver{}, nil
	}
	if err != nil {
		return nil, err
	}
	if len(driver.Spec.TokenRequests) > 0 {
		return nil, fmt.Errorf("the CSI driver %s has tokenRequests, which the node does not make", source.Driver)
	}
	request.VolumeContext = map[string]string{}
	maps.Copy(request.GetVolumeContext(), source.VolumeAttributes)
	if ptr.Deref(driver.Spec.PodInfoOnMount, false) {
		for key, value := range map[string]string{
			"pod.name": pod.Name, "pod.namespace": pod.Namespace, "pod.uid": string(pod.UID), "serviceAccount.name": pod.Spec.ServiceAccountName, "ephemeral": "false",
		} {
			request.VolumeContext["csi.storage.k8s.io/"+key] = value
		}
	}
	if request.Secrets, err = p.secrets(ctx, source.NodePublishSecretRef); err != nil {
		return nil, err
	}
	stageSecrets, err := p.secrets(ctx, source.NodeStageSecretRef)
	if err == nil && ptr.Deref(driver.Spec.AttachRequired, true) {
		request.PublishContext, err = p.awaitAttachment(ctx, source)
	}
	return stageSecrets, err
}

func (p *Plugins) secrets(ctx context.Context, ref *corev1.SecretReference) (map[string]string, error) {
	if ref == nil {
		return nil, nil
	}
	secret, err := p.Client.CoreV1().Secrets(ref.Namespace).Get(ctx, ref.Name, metav1.GetOptions{})
	if err != nil {
		return nil, fmt.Errorf("a Secret of its CSI driver: %w", err)
	}
	values := map[string]string{}
	for key, value := range secret.Data {
		values[key] = string(value)
	}
	return values, nil
}

// awaitAttachment returns what the driver's controller has to tell its node plugin.
func (p *Plugins) awaitAttachment(ctx context.Context, source *corev1.CSIPersistentVolumeSource) (metadata map[string]string, err error) {
	name := fmt.Sprintf("csi-%x", sha256.Sum256([]byte(source.VolumeHandle+source.Driver+p.Node)))
	problem := errors.New("another node may still have it, or the driver's attacher does not run")
	err = attachmentPoll.Until(ctx, func() (bool, error) {
		found, err := p.Client.StorageV1().VolumeAttachments().Get(ctx, name, metav1.GetOptions{})
		switch {
		case apierrors.IsNotFound(err), apierrors.IsForbidden(err): // A node may not even ask for an attachment that does not exist.
			return false, nil
		case err != nil:
			return false, err
		case found.Status.AttachError != nil:
			problem = errors.New(found.Status.AttachError.Message)
		}
		metadata = found.Status.AttachmentMetadata
		return found.Status.Attached && found.DeletionTimestamp == nil, nil
	})
	if err != nil && ctx.Err() != nil {
		err = fmt.Errorf("the cluster has not attached it to the node yet: %w", problem)
	}
	return metadata, err
}

// Unpublish undoes all or any part of Publish.
func (p *Plugins) Unpublish(ctx context.Context, volume string, device spec.Device) error {
	at := p.pathsOf(volume)
	if _, err := os.Stat(at.dir); errors.Is(err, os.ErrNotExist) {
		return nil // No plugin has been called.
	}
	pl, err := p.find(device.Driver)
	if err != nil {
		return err
	}
	err = pl.call(ctx, func(ctx context.Context, node csi.NodeClient) error {
		_, err := node.NodeUnpublishVolume(ctx, &csi.NodeUnpublishVolumeRequest{VolumeId: device.Handle, TargetPath: at.device})
		if pl.stages && (err == nil || status.Code(err) == codes.NotFound) {
			_, err = node.NodeUnstageVolume(ctx, &csi.NodeUnstageVolumeRequest{VolumeId: device.Handle, StagingTargetPath: at.staging})
		}
		return err
	})
	if status.Code(err) == codes.NotFound {
		err = nil
	}
	// One path at a time, since whatever is still mounted there holds a user's data.
	for _, path := range []string{at.device, at.staging, at.dir} {
		if err == nil {
			if failed := os.Remove(path); !errors.Is(failed, os.ErrNotExist) {
				err = failed
			}
		}
	}
	return err
}

// Expand has a plugin show the host the new size of a published volume.
func (p *Plugins) Expand(ctx context.Context, volume *corev1.PersistentVolume, bytes int64) error {
	source, at := volume.Spec.CSI, p.pathsOf(volume.Name)
	pl, err := p.find(source.Driver)
	if err != nil || !pl.expands {
		return err
	}
	return pl.call(ctx, func(ctx context.Context, node csi.NodeClient) error {
		secrets, err := p.secrets(ctx, source.NodeExpandSecretRef)
		if err == nil {
			_, err = node.NodeExpandVolume(ctx, &csi.NodeExpandVolumeRequest{
				VolumeId: source.VolumeHandle, VolumePath: at.device, StagingTargetPath: pl.stagedAt(at),
				CapacityRange: &csi.CapacityRange{RequiredBytes: bytes}, VolumeCapability: blockAccess(volume), Secrets: secrets,
			})
		}
		return err
	})
}
