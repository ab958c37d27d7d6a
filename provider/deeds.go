package provider

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/torpor/torpor/internal/durable"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/turns"
)

const (
	deedAnnotation = "torpor.vm/deed"
	deedVersion    = 1
	// deedLabel has the VM's namespace.
	deedLabel       = "torpor.vm/namespace"
	maxDeedRequests = 16
)

// storedDeed is the format of a Lease's annotation.
type storedDeed struct {
	Version  int         `json:"version"`
	VM       string      `json:"vm"`
	Node     string      `json:"node"`
	Machine  string      `json:"machine"`
	Pod      machine.Pod `json:"pod"`
	Owner    string      `json:"owner,omitempty"`
	Snapshot string      `json:"snapshot,omitempty"`
}

// NewDeeds keeps each in a Lease of the given namespace. None is renewed or expires:
// a node that is silent still has its VMs.
func NewDeeds(client kubernetes.Interface, namespace string) machine.Deeds {
	return deeds{client, namespace, make(turns.Gate, maxDeedRequests)}
}

type deeds struct {
	client    kubernetes.Interface
	namespace string
	requests  turns.Gate
}

func leaseName(namespace, name string) string {
	return fmt.Sprintf("vm-%.16x", sha256.Sum256([]byte(namespace+"/"+name)))
}

func (d deeds) Read(ctx context.Context, namespace, name string) (machine.Deed, error) {
	var lease *coordinationv1.Lease
	err := d.requests.Within(ctx, requestTimeout, func(ctx context.Context) (err error) {
		lease, err = d.client.CoordinationV1().Leases(d.namespace).Get(ctx, leaseName(namespace, name), metav1.GetOptions{})
		return err
	})
	// A bare 404 may come from a proxy that has lost its way.
	if apierrors.IsNotFound(err) && !apierrors.IsUnexpectedServerError(err) {
		return machine.Deed{}, nil
	} else if err != nil {
		return machine.Deed{}, fmt.Errorf("read the VM name's Lease: %w", err)
	}
	return deedOf(lease)
}

func deedOf(lease *coordinationv1.Lease) (machine.Deed, error) {
	s, err := durable.Decode[storedDeed]([]byte(lease.Annotations[deedAnnotation]), deedVersion)
	if err == nil && s.Machine == "" {
		err = errors.New("it names no machine")
	}
	if err != nil {
		return machine.Deed{}, fmt.Errorf("the Lease %s/%s: %w", lease.Namespace, lease.Name, err)
	}
	return machine.Deed{Node: s.Node, Machine: s.Machine, Pod: s.Pod, Owner: s.Owner, Snapshot: s.Snapshot, Version: string(lease.UID) + " " + lease.ResourceVersion}, nil
}

func (d deeds) Swap(ctx context.Context, namespace, name string, old, next machine.Deed) error {
	text, _ := json.Marshal(storedDeed{deedVersion, name, next.Node, next.Machine, next.Pod, next.Owner, next.Snapshot}) // These are plain values.
	// Without its UID, an update would create a Lease that has been deleted meanwhile.
	uid, version, _ := strings.Cut(old.Version, " ")
	lease := &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{
			Name: leaseName(namespace, name), UID: types.UID(uid), ResourceVersion: version,
			Labels: map[string]string{deedLabel: namespace}, Annotations: map[string]string{deedAnnotation: string(text)},
		},
		Spec: coordinationv1.LeaseSpec{HolderIdentity: &next.Node},
	}
	err := d.requests.Within(ctx, requestTimeout, func(ctx context.Context) (err error) {
		switch leases := d.client.CoordinationV1().Leases(d.namespace); {
		case next.Machine == "":
			err = leases.Delete(ctx, lease.Name, *metav1.NewRVDeletionPrecondition(version))
		case old.Machine == "":
			_, err = leases.Create(ctx, lease, metav1.CreateOptions{})
		default:
			_, err = leases.Update(ctx, lease, metav1.UpdateOptions{})
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("write the VM name's Lease: %w", err)
	}
	return nil
}

func (d deeds) Occupied(ctx context.Context, id machine.Pod) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	pod, err := d.client.CoreV1().Pods(id.Namespace).Get(ctx, id.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return false, nil
	}
	return err == nil && string(pod.UID) == id.UID && pod.DeletionTimestamp == nil, err
}
