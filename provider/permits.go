package provider

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
)

const (
	// permitPrefix and a Lease's name form the annotation by which deploy/admission.yaml lets an editor take that Lease.
	permitPrefix = "permit.torpor.vm/"
	// A write is tried this often, because the API server judges it by its cache of the permits.
	permitAttempts = 10
)

var permitLag = backoff.Policy{First: 2 * time.Millisecond, Max: 500 * time.Millisecond}

// refusedByPolicy tells a refusal by an admission policy from a missing role.
func refusedByPolicy(err error) bool {
	return apierrors.IsForbidden(err) && strings.Contains(err.Error(), "ValidatingAdmissionPolicy")
}

type leaseWrite = func(context.Context) (*coordinationv1.Lease, error)

// proofFor names the object that a node may get only if it has business with a Lease: a pod, or else a PersistentVolume.
func proofFor(lease ownership.Lease) string {
	if name := (spec.Name{Namespace: lease.Namespace, VM: lease.Name}); name.IsVolume() {
		return name.Volume()
	}
	return lease.WrittenFor
}

// withPermit returns a write that is made under a permit. The node gets one only for a pod of its own, and it
// holds only for the version of the Lease that was read.
func (c cluster) withPermit(read *coordinationv1.Lease, proof string, write leaseWrite) leaseWrite {
	return func(ctx context.Context) (*coordinationv1.Lease, error) {
		permit := read.Labels[namespaceLabel] + " " + proof + " " + read.ResourceVersion
		if err := c.setPermit(ctx, read.Name, &permit); err != nil {
			// The cause is not wrapped, so that a missing account is not taken for a missing Lease.
			return nil, fmt.Errorf("the VM is another node's, and this node gets no permit to take it: %s", err.Error())
		}
		defer func() { _ = c.setPermit(ctx, read.Name, nil) }() // A permit that is left ends with the Lease's next change.
		for attempt := 0; ; attempt++ {
			stored, err := write(ctx)
			if !refusedByPolicy(err) || attempt == permitAttempts || permitLag.Sleep(ctx, attempt) != nil {
				return stored, err
			}
		}
	}
}

// setPermit removes the permit for a Lease if it is given nil.
func (c cluster) setPermit(ctx context.Context, lease string, permit *string) error {
	annotations, _ := json.Marshal(map[string]*string{permitPrefix + lease: permit}) // Plain values always encode.
	patch := fmt.Appendf(nil, `{"metadata": {"annotations": %s}}`, annotations)
	_, err := c.client.CoreV1().ServiceAccounts(c.leaseNamespace).Patch(ctx, c.editor.Account, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}
