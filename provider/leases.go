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
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/provider/internal/apicall"
)

const (
	leaseAnnotation = "torpor.vm/deed"
	leaseVersion    = 2

	// A Lease is labelled with its VM's namespace, a hash of the VM name, and each node that it mentions.
	namespaceLabel  = "torpor.vm/namespace"
	nameLabel       = "torpor.vm/name-hash"
	nodeLabelPrefix = "node.torpor.vm/"

	leasesPerPage = 500
)

// storedLease is the format of a Lease's annotation. deploy/admission.yaml has a pattern for it, which must
// follow any change of this type or of ownership.Entry.
type storedLease struct {
	Version int               `json:"version"`
	VM      string            `json:"vm"`
	Entries []ownership.Entry `json:"entries"`
}

func hashOf(text string) string { return fmt.Sprintf("%.16x", sha256.Sum256([]byte(text))) }

func leaseName(namespace, name string) string { return "vm-" + hashOf(namespace+"/"+name) }

func (c cluster) ReadLease(ctx context.Context, namespace, name string) (ownership.Lease, error) {
	stored, err := call(ctx, c, func(ctx context.Context) (*coordinationv1.Lease, error) {
		return c.client.CoordinationV1().Leases(c.leaseNamespace).Get(ctx, leaseName(namespace, name), metav1.GetOptions{})
	})
	if apicall.IsAbsent(err) {
		return ownership.Lease{Namespace: namespace, Name: name}, nil
	}
	if err != nil {
		return ownership.Lease{}, fmt.Errorf("read the VM name's Lease: %w", err)
	}
	lease, err := decodeLease(stored)
	lease.Namespace, lease.Name = namespace, name
	return lease, err
}

// ListLeases skips a Lease that cannot be decoded, so that it blocks only its own VM.
func (c cluster) ListLeases(ctx context.Context, filter ownership.LeaseFilter) (all []ownership.Lease, err error) {
	wanted := labels.Set{}
	if filter.Name != "" {
		wanted[nameLabel] = hashOf(filter.Name)
	}
	if filter.Node != "" {
		wanted[nodeLabelPrefix+filter.Node] = "true"
	}
	options := metav1.ListOptions{LabelSelector: wanted.String(), Limit: leasesPerPage}
	for {
		page, err := call(ctx, c, func(ctx context.Context) (*coordinationv1.LeaseList, error) {
			return c.client.CoordinationV1().Leases(c.leaseNamespace).List(ctx, options)
		})
		if err != nil {
			return nil, fmt.Errorf("list the Leases of VM names: %w", err)
		}
		for _, stored := range page.Items {
			if lease, err := decodeLease(&stored); err == nil {
				all = append(all, lease)
			}
		}
		if page.Continue == "" {
			return all, nil
		}
		options.Continue = page.Continue
	}
}

func decodeLease(stored *coordinationv1.Lease) (ownership.Lease, error) {
	text := []byte(stored.Annotations[leaseAnnotation])
	lease := ownership.Lease{Namespace: stored.Labels[namespaceLabel], Version: versionOf(stored)}
	s, err := durable.Decode[storedLease](text, leaseVersion)
	if err == nil && s.Version == 1 {
		// Version 1 holds one entry, without a namespace UID. An entry without a node means that the state was
		// lost.
		var only ownership.Entry
		only, err = durable.Decode[ownership.Entry](text, 1)
		only.Released = only.Node == ""
		s.Entries = []ownership.Entry{only}
		lease.Created = stored.CreationTimestamp.Time
	}
	if err == nil && len(s.Entries) == 0 {
		err = errors.New("it has no entry")
	}
	for _, e := range s.Entries {
		if e.Machine == "" || e.NamespaceUID == "" && s.Version > 1 {
			err = errors.New("an entry names no machine or no namespace UID")
		}
	}
	if err != nil {
		return ownership.Lease{}, fmt.Errorf("the Lease %s/%s: %w", stored.Namespace, stored.Name, err)
	}
	lease.Name, lease.Entries = s.VM, s.Entries
	return lease, nil
}

func versionOf(stored *coordinationv1.Lease) string {
	return string(stored.UID) + " " + stored.ResourceVersion
}

func encodeLease(lease ownership.Lease) *coordinationv1.Lease {
	text, _ := json.Marshal(storedLease{leaseVersion, lease.Name, lease.Entries}) // Plain values always encode.
	// Without the UID, an update would recreate a Lease that has been deleted since it was read.
	uid, version, _ := strings.Cut(lease.Version, " ")
	stored := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{
		Name:            leaseName(lease.Namespace, lease.Name),
		UID:             types.UID(uid),
		ResourceVersion: version,
		Labels:          map[string]string{namespaceLabel: lease.Namespace, nameLabel: hashOf(lease.Name)},
		Annotations:     map[string]string{leaseAnnotation: string(text)},
	}}
	if lease.GoesWith != "" {
		volume := spec.Name{Namespace: lease.Namespace, VM: lease.Name}.Volume()
		stored.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "PersistentVolume", Name: volume, UID: types.UID(lease.GoesWith)}}
	}
	for _, e := range lease.Entries {
		if e.Node != "" {
			stored.Labels[nodeLabelPrefix+e.Node] = "true"
		}
		for _, c := range e.Copies {
			stored.Labels[nodeLabelPrefix+c.Node] = "true"
		}
		if !e.Released {
			stored.Spec.HolderIdentity = &e.Node
		}
	}
	return stored
}

// WriteLease creates, updates or deletes the Lease, unless it has changed since it was read. It sets no renewal or
// expiry time, because a silent node still has its VMs.
func (c cluster) WriteLease(ctx context.Context, lease ownership.Lease) (ownership.Lease, error) {
	next := encodeLease(lease)
	leases := c.editor.Client.CoordinationV1().Leases(c.leaseNamespace)
	write := func(ctx context.Context) (*coordinationv1.Lease, error) {
		switch {
		case len(lease.Entries) == 0 && lease.Version == "":
			return nil, nil
		case len(lease.Entries) == 0:
			return nil, leases.Delete(ctx, next.Name, metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &next.UID, ResourceVersion: &next.ResourceVersion}})
		case lease.Version == "":
			return leases.Create(ctx, next, metav1.CreateOptions{})
		default:
			return leases.Update(ctx, next, metav1.UpdateOptions{})
		}
	}
	stored, err := call(ctx, c, write)
	if refusedByPolicy(err) && c.editor.Account != "" && lease.WrittenFor != "" {
		stored, err = call(ctx, c, c.withPermit(next, proofFor(lease), write))
	}
	switch {
	case apierrors.IsConflict(err), apierrors.IsAlreadyExists(err), apicall.IsAbsent(err) && lease.Version != "":
		return ownership.Lease{}, ownership.ErrLeaseChanged
	case err != nil:
		return ownership.Lease{}, fmt.Errorf("write the VM name's Lease: %w", err)
	case stored == nil:
		lease.Version = ""
	default:
		lease.Version = versionOf(stored)
	}
	return lease, nil
}
