// Package api has Torpor's two kinds of objects, and a client for them. deploy/crds.yaml defines them for the API server.
// The kubectl plugin uses this package too, so it builds for every system.
package api

import (
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// VMCheckpoint asks for a checkpoint of a pod's VM, and then stands for that. Deleting it removes the checkpoint.
type VMCheckpoint struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              CheckpointSpec   `json:"spec"`
	Status            CheckpointStatus `json:"status,omitzero"`
}

// CheckpointSpec never changes.
type CheckpointSpec struct {
	Pod string `json:"pod"`
	// Kind is empty unless a node has asked for the checkpoint.
	Kind string `json:"kind,omitempty"`
}

// CheckpointStatus is the stored form of checkpoint.Status, which describes the fields.
type CheckpointStatus struct {
	VM           string    `json:"vm,omitempty"`
	Node         string    `json:"node,omitempty"`
	Repositories []string  `json:"repositories,omitempty"`
	PullSecrets  []string  `json:"pullSecrets,omitempty"`
	Message      string    `json:"message,omitempty"`
	Refused      bool      `json:"refused,omitempty"`
	Snapshot     string    `json:"snapshot,omitempty"`
	Time         time.Time `json:"time,omitzero"`
	MAC          string    `json:"mac,omitempty"`
	Image        string    `json:"image,omitempty"`
	Bytes        int64     `json:"bytes,omitempty"`
}

// Taken reports whether the registry has had all of the checkpoint.
func (c *VMCheckpoint) Taken() bool { return c.Status.Snapshot != "" }

// SavedVM shows a namespace a VM of its own that has state and no pod. Nodes keep it in step with the VM's Lease, which
// tenants cannot read. Nothing depends on it.
type SavedVM struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Status            SavedVMStatus `json:"status"`
}

// SavedVMStatus says where a VM's newest state is.
type SavedVMStatus struct {
	VM string `json:"vm"`
	// ID tells this state from an earlier or a later one under the same name.
	ID string `json:"id"`
	// Pod is the last that had the VM, and Node is where that ran.
	Pod  string `json:"pod,omitempty"`
	Node string `json:"node,omitempty"`
	// Copies lists the nodes that have the newest state.
	Copies     []string  `json:"copies,omitempty"`
	InRegistry bool      `json:"inRegistry,omitempty"`
	Size       string    `json:"size,omitempty"`
	PushedAt   time.Time `json:"pushedAt,omitzero"`
}

// VMCheckpointList is what listing returns.
type VMCheckpointList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`
	Items           []*VMCheckpoint `json:"items"`
}

// SavedVMList is what listing returns.
type SavedVMList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`
	Items           []*SavedVM `json:"items"`
}

// DeepCopyObject implements runtime.Object.
func (c *VMCheckpoint) DeepCopyObject() runtime.Object {
	copied := *c
	c.DeepCopyInto(&copied.ObjectMeta)
	copied.Status.Repositories, copied.Status.PullSecrets = slices.Clone(c.Status.Repositories), slices.Clone(c.Status.PullSecrets)
	return &copied
}

// DeepCopyObject implements runtime.Object.
func (v *SavedVM) DeepCopyObject() runtime.Object {
	copied := *v
	v.DeepCopyInto(&copied.ObjectMeta)
	copied.Status.Copies = slices.Clone(v.Status.Copies)
	return &copied
}

// DeepCopyObject implements runtime.Object.
func (l *VMCheckpointList) DeepCopyObject() runtime.Object {
	return &VMCheckpointList{l.TypeMeta, *l.DeepCopy(), copyAll(l.Items)}
}

// DeepCopyObject implements runtime.Object.
func (l *SavedVMList) DeepCopyObject() runtime.Object {
	return &SavedVMList{l.TypeMeta, *l.DeepCopy(), copyAll(l.Items)}
}

func copyAll[T runtime.Object](items []T) (copies []T) {
	for _, item := range items {
		copies = append(copies, item.DeepCopyObject().(T))
	}
	return copies
}
