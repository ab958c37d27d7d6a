package api

import (
	"crypto/sha256"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/torpor/torpor/provider/keys"
)

// MaxVMName is the length limit of a VM name.
const MaxVMName = 150

// Provisioner is that of Torpor's own volumes.
const Provisioner = "torpor.vm"

// VMName returns the name in the pod's annotation, or else derives one by cocoon-operator's rule.
func VMName(pod *corev1.Pod) string {
	if name := pod.Annotations[keys.NameAnnotation]; name != "" {
		return name
	}
	name := "vk-" + pod.Namespace + "-" + pod.Name
	if len(name) <= MaxVMName {
		return name
	}
	sum := sha256.Sum256([]byte(name))
	return fmt.Sprintf("%s-%x", strings.TrimRight(name[:MaxVMName-17], "-."), sum[:8])
}

// SavedVMName is the VM's own name, unless an object cannot have that.
func SavedVMName(vm string) string {
	if len(validation.IsDNS1123Subdomain(vm)) == 0 {
		return vm
	}
	return fmt.Sprintf("vm-%.16x", sha256.Sum256([]byte(vm)))
}

// FormatSize writes a VM's size as its pod's annotation and a SavedVM have it.
func FormatSize(cpus int, memoryBytes, diskBytes int64) string {
	return fmt.Sprintf("cpu=%d,memory=%s,disk=%s", cpus, resource.NewQuantity(memoryBytes, resource.BinarySI), resource.NewQuantity(diskBytes, resource.BinarySI))
}
