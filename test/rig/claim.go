package rig

import (
	"errors"
	"fmt"
	"net/http"
	"path/filepath"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/torpor/torpor/internal/machine/gc"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/test/testenv"
)

// Claim is a PersistentVolumeClaim in the default namespace.
type Claim struct {
	*Rig
	Name string
}

// CreateClaim creates a claim of the default class, with the YAML merged into its spec. It removes that when the test ends.
func (r *Rig) CreateClaim(name, size string, spec ...string) Claim {
	r.Helper()
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Name: name}}
	claim.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}
	claim.Spec.Resources.Requests = corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(size)}
	for _, text := range spec {
		testenv.Must(r, yaml.UnmarshalStrict([]byte(text), &claim.Spec))
	}
	testenv.Value(r.Client.CoreV1().PersistentVolumeClaims(metav1.NamespaceDefault).Create(r.Ctx, claim, metav1.CreateOptions{}))(r)
	c := Claim{r, name}
	r.Cleanup(c.Remove)
	return c
}

// Remove deletes the claim, and waits until it is gone.
func (c Claim) Remove() { c.KubectlWait("delete", "pvc", c.Name, "--ignore-not-found") }

// Get reads the claim.
func (c Claim) Get() *corev1.PersistentVolumeClaim {
	c.Helper()
	return testenv.Value(c.Client.CoreV1().PersistentVolumeClaims(metav1.NamespaceDefault).Get(c.Ctx, c.Name, metav1.GetOptions{}))(c.Rig)
}

// ProvisionOn does what the scheduler does for a claim's first pod, and returns the name of the volume.
func (c Claim) ProvisionOn(node string) string {
	c.MustKubectl("annotate", "pvc", c.Name, "volume.kubernetes.io/selected-node="+node)
	return c.Volume()
}

// Volume waits until the claim is bound, and returns the name of its PersistentVolume.
func (c Claim) Volume() string {
	c.Helper()
	testenv.Eventually(c.Rig, func() error { return Same("the phase of "+c.Name, c.Get().Status.Phase, corev1.ClaimBound) })
	return c.Get().Spec.VolumeName
}

// Expand asks for another size, and does not wait for it.
func (c Claim) Expand(size string) {
	c.Helper()
	c.MustKubectl("patch", "pvc", c.Name, "--patch", fmt.Sprintf(`{"spec": {"resources": {"requests": {"storage": %q}}}}`, size))
}

// AwaitCapacity waits until the claim's status has the size, and no condition.
func (c Claim) AwaitCapacity(size string) {
	c.Helper()
	testenv.Eventually(c.Rig, func() error {
		status := c.Get().Status
		return Same("the capacity and the conditions of "+c.Name, fmt.Sprint(status.Capacity.Storage(), status.Conditions), size+" []")
	})
}

// At returns a pod edit that mounts the claim in the pod's container, as a volume of the claim's name.
func (c Claim) At(path string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) {
		c.addTo(pod)
		main := &pod.Spec.Containers[0]
		main.VolumeMounts = append(main.VolumeMounts, corev1.VolumeMount{Name: c.Name, MountPath: path})
	}
}

// DeviceAt is At for the raw device.
func (c Claim) DeviceAt(path string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) {
		c.addTo(pod)
		main := &pod.Spec.Containers[0]
		main.VolumeDevices = append(main.VolumeDevices, corev1.VolumeDevice{Name: c.Name, DevicePath: path})
	}
}

func (c Claim) addTo(pod *corev1.Pod) {
	source := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: c.Name}}
	pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: c.Name, VolumeSource: source})
}

// VolumeFile returns the path of a node's copy of a volume of the class torpor, or the empty string if it has none.
func (r *Rig) VolumeFile(node, volume string) string {
	copies, _ := gc.Copies(state.Root(filepath.Join(r.Lab.StateDir(node), "vms"))) // A record that is being removed is no copy.
	for _, c := range copies {
		if c.Name == volume+"__volume" {
			return filepath.Join(c.Dir, state.DiskFile)
		}
	}
	return ""
}

// VolumeIsTagged reports whether the registry has a volume of the class torpor.
func (r *Rig) VolumeIsTagged(volume string) bool {
	return testenv.Value(r.ManifestRequest(http.MethodHead, volume+"__volume", "hibernate"))(r)
}

// AwaitReclaimed waits until a volume of the class torpor has neither a PersistentVolume nor a tag.
func (r *Rig) AwaitReclaimed(volume string) {
	r.Helper()
	testenv.Eventually(r, func() error {
		_, err := r.Client.CoreV1().PersistentVolumes().Get(r.Ctx, volume, metav1.GetOptions{})
		return errors.Join(Same(volume+" is gone", apierrors.IsNotFound(err), true), Same("it has a tag", r.VolumeIsTagged(volume), false))
	})
}
