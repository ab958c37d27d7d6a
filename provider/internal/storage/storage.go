// Package storage is the node's side of PersistentVolumes. It finds the volumes of pods' claims, provisions and
// reclaims those of Torpor's own class, and brings the devices of other storage to the host.
package storage

import (
	"context"
	"log/slog"
	"sync"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/provider/api"
	"github.com/torpor/torpor/provider/internal/apicall"
	"github.com/torpor/torpor/provider/internal/csi"
)

const (
	// Driver is the provisioner of Torpor's own volumes, and the CSI driver that their PersistentVolumes name.
	Driver = api.Provisioner
	// Class is the StorageClass of deploy/storageclass.yaml.
	Class = "torpor"
)

// Config is what a Storage needs.
type Config struct {
	// Editor writes PersistentVolumes, which a node may not.
	Client, Editor kubernetes.Interface
	Node           string
	// Pinned is true if the node has no registry, so that the volumes which it provisions cannot leave it.
	Pinned bool
	// KubeletDir is the directory in which CSI drivers expect a kubelet.
	KubeletDir string
	// Delete gives up the state of one of Torpor's own volumes.
	Delete func(ctx context.Context, volume string) error
	// Pod returns the current version of a pod, or nil if it is not on the node.
	Pod func(spec.Pod) *corev1.Pod
	// Changed is called when a claim of the namespace or its volume has changed. The namespace is empty for all.
	Changed func(namespace, claim string)
	// InUseChanged is called when the Node has other volumes in use. It must not block.
	InUseChanged func()
	Log          *slog.Logger
}

// Storage implements volumes.Storage.
type Storage struct {
	Config
	claims  apicall.Cache[*corev1.PersistentVolumeClaim]
	volumes apicall.Cache[*corev1.PersistentVolume]
	classes apicall.Cache[*storagev1.StorageClass]
	plugins *csi.Plugins
}

// New returns a Storage that makes no request until it is run.
func New(c Config) *Storage {
	core := c.Client.CoreV1()
	return &Storage{
		Config:  c,
		claims:  apicall.NewCache(core.PersistentVolumeClaims(metav1.NamespaceAll), &corev1.PersistentVolumeClaim{}, "", trim[*corev1.PersistentVolumeClaim]),
		volumes: apicall.NewCache(core.PersistentVolumes(), &corev1.PersistentVolume{}, "", trim[*corev1.PersistentVolume]),
		classes: apicall.NewCache(c.Client.StorageV1().StorageClasses(), &storagev1.StorageClass{}, "", trim[*storagev1.StorageClass]),
		plugins: csi.New(csi.Config{Client: c.Client, Node: c.Node, KubeletDir: c.KubeletDir, Log: c.Log}),
	}
}

func trim[T metav1.Object](object T) T {
	if object.GetManagedFields() != nil {
		object.SetManagedFields(nil)
		delete(object.GetAnnotations(), corev1.LastAppliedConfigAnnotation)
	}
	return object
}

// Synced reports whether the cluster's claims and volumes have been listed.
func (s *Storage) Synced() bool { return s.claims.HasSynced() && s.volumes.HasSynced() }

// Run works until ctx ends.
func (s *Storage) Run(ctx context.Context) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	s.claims.OnChange(func(before, after *corev1.PersistentVolumeClaim) {
		if after == nil {
			after = before
		}
		s.Changed(after.Namespace, after.Name)
	})
	s.volumes.OnChange(func(before, after *corev1.PersistentVolume) {
		for _, volume := range []*corev1.PersistentVolume{before, after} {
			if volume != nil && volume.Spec.ClaimRef != nil {
				s.Changed(volume.Spec.ClaimRef.Namespace, volume.Spec.ClaimRef.Name)
			}
		}
	})
	provisioning := s.newController(ctx)
	for _, run := range []func(context.Context){s.claims.RunWithContext, s.volumes.RunWithContext, s.classes.RunWithContext, s.plugins.Run, provisioning.Run} {
		tasks.Go(func() { run(ctx) })
	}
	if cache.WaitForCacheSync(ctx.Done(), s.Synced) {
		s.Changed(metav1.NamespaceAll, "")
	}
}
