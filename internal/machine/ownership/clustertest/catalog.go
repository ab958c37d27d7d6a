package clustertest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/torpor/torpor/internal/machine/checkpoint"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/test/testenv"
)

// Catalog is a checkpoint.Catalog. It also stands in for the cluster's garbage collector, and for the node that removes tags.
type Catalog struct {
	mu      sync.Mutex
	created int
	all     []listed
}

type listed struct {
	checkpoint.Checkpoint
	// owner is the UID of the pod or the controller that it goes with, if there is one.
	owner   string
	deleted bool
}

func (c *Catalog) find(namespace, name string) *listed {
	if n := slices.IndexFunc(c.all, func(l listed) bool { return l.Namespace == namespace && l.Name == name }); n >= 0 {
		return &c.all[n]
	}
	return nil
}

// Get implements checkpoint.Catalog.
func (c *Catalog) Get(_ context.Context, namespace, name string) (checkpoint.Checkpoint, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if found := c.find(namespace, name); found != nil && !found.deleted {
		return found.Checkpoint, nil
	}
	return checkpoint.Checkpoint{}, checkpoint.ErrGone
}

// List implements checkpoint.Catalog.
func (c *Catalog) List(_ context.Context, vm spec.Name) ([]checkpoint.Checkpoint, error) {
	return slices.DeleteFunc(c.All(), func(one checkpoint.Checkpoint) bool { return one.Namespace != vm.Namespace || one.VM != vm.VM }), nil
}

// All returns those that have not been deleted, in the order in which they were asked for.
func (c *Catalog) All() []checkpoint.Checkpoint { return c.those(false) }

// Deleted returns those that wait for Forget.
func (c *Catalog) Deleted() []checkpoint.Checkpoint { return c.those(true) }

func (c *Catalog) those(deleted bool) (all []checkpoint.Checkpoint) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, l := range c.all {
		if l.deleted == deleted {
			all = append(all, l.Checkpoint)
		}
	}
	return all
}

// Requests returns the field Checkpoints of a pod's intent.
func (c *Catalog) Requests(pod spec.Pod) (requests []spec.CheckpointRequest) {
	for _, one := range c.All() {
		if one.Namespace == pod.Namespace && one.Pod == pod.Name && !one.Taken() && !one.Refused {
			requests = append(requests, spec.CheckpointRequest{Name: one.Name, UID: one.UID, ForFork: one.Kind == checkpoint.ForFork})
		}
	}
	return requests
}

// Ask implements checkpoint.Catalog. A user asks with the zero Pod.
func (c *Catalog) Ask(ctx context.Context, by spec.Pod, asked checkpoint.Checkpoint) (checkpoint.Checkpoint, error) {
	c.mu.Lock()
	if c.find(asked.Namespace, asked.Name) == nil {
		c.created++
		asked.UID = fmt.Sprint("uid-", c.created)
		owner := cmp.Or(asked.Owner.UID, by.UID)
		asked.Owner = spec.Controller{}
		c.all = append(c.all, listed{Checkpoint: asked, owner: owner})
	}
	c.mu.Unlock()
	return c.Get(ctx, asked.Namespace, asked.Name)
}

// Save implements checkpoint.Catalog.
func (c *Catalog) Save(_ context.Context, by spec.Pod, saved checkpoint.Checkpoint) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch found := c.find(saved.Namespace, saved.Name); {
	case found == nil, found.deleted, found.UID != saved.UID:
		return checkpoint.ErrGone
	case !found.Taken():
		if found.Status = saved.Status; saved.Taken() && saved.Kind != checkpoint.ForFork && found.owner == by.UID {
			found.owner = ""
		}
	}
	return nil
}

// Delete implements checkpoint.Catalog.
func (c *Catalog) Delete(_ context.Context, _ spec.Pod, deleted checkpoint.Checkpoint) error {
	c.delete(func(l listed) bool { return l.UID == deleted.UID })
	return nil
}

// OwnerRemoved deletes those that go with a pod or a controller.
func (c *Catalog) OwnerRemoved(uid string) { c.delete(func(l listed) bool { return l.owner == uid }) }

func (c *Catalog) delete(matches func(listed) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for n, l := range c.all {
		c.all[n].deleted = l.deleted || matches(l)
	}
	c.all = slices.DeleteFunc(c.all, func(l listed) bool { return l.deleted && len(l.Repositories) == 0 })
}

// Forget is for a deleted checkpoint whose tags have been removed.
func (c *Catalog) Forget(removed checkpoint.Checkpoint) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.all = slices.DeleteFunc(c.all, func(l listed) bool { return l.UID == removed.UID })
}

// CatalogConformance checks what machines rely on. The pod must exist, and no node may take its checkpoints.
func CatalogConformance(t *testing.T, catalog checkpoint.Catalog, pod spec.Pod) {
	ctx, vm := t.Context(), spec.Name{Namespace: pod.Namespace, VM: "desk"}
	wantGone := func(what string, err error) {
		t.Helper()
		if !errors.Is(err, checkpoint.ErrGone) {
			t.Errorf("%s: %v", what, err)
		}
	}
	wantListed := func(vm spec.Name, want ...checkpoint.Checkpoint) {
		t.Helper()
		if got := testenv.Value(catalog.List(ctx, vm))(t); len(got)+len(want) > 0 && !reflect.DeepEqual(got, want) {
			t.Errorf("%v has %+v, want %+v", vm, got, want)
		}
	}
	asked := checkpoint.Checkpoint{Namespace: pod.Namespace, Name: "desk.auto", Pod: pod.Name, Kind: checkpoint.Scheduled}
	_, err := catalog.Get(ctx, asked.Namespace, asked.Name)
	wantGone("before it is asked for", err)
	c := testenv.Value(catalog.Ask(ctx, pod, asked))(t)
	if again := testenv.Value(catalog.Ask(ctx, pod, asked))(t); c.UID == "" || c.Kind != asked.Kind || c.Pod != pod.Name || !reflect.DeepEqual(again, c) {
		t.Errorf("asking gives %+v, and then %+v", c, again)
	}
	wantListed(vm)

	c.Status = checkpoint.Status{VM: vm.VM, Node: "a", Repositories: []string{"desk"}, PullSecrets: []string{"login"}, Message: "not yet"}
	testenv.Must(t, catalog.Save(ctx, pod, c))
	wantListed(vm, c)
	wantListed(spec.Name{Namespace: vm.Namespace, VM: "other"})
	begun := c
	c.MAC, c.Image = "02:00:00:00:00:01", "desktop:1"
	c.Message, c.Snapshot, c.Time, c.Bytes = "", "ID", time.Date(2030, 1, 2, 3, 4, 5, 6, time.UTC), 1<<40
	testenv.Must(t, errors.Join(catalog.Save(ctx, pod, c), catalog.Save(ctx, pod, begun)))
	wantListed(vm, c)

	earlier := c
	earlier.UID = "earlier"
	wantGone("saving an earlier one of the name", catalog.Save(ctx, pod, earlier))
	testenv.Must(t, catalog.Delete(ctx, pod, earlier))
	wantListed(vm, c)
	testenv.Must(t, errors.Join(catalog.Delete(ctx, pod, c), catalog.Delete(ctx, pod, c)))
	wantListed(vm)
	wantGone("saving a deleted one", catalog.Save(ctx, pod, c))
}
