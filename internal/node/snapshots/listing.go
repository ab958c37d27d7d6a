package snapshots

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/torpor/torpor/snapshot"
)

// Listing describes the saved state of one VM. Its JSON form is a stable interface.
type Listing struct {
	Name string `json:"name"`
	Pod  string `json:"pod,omitempty"`
	// NodeName is the node that has the VM, if the ownership Lease names one.
	NodeName string `json:"nodeName,omitempty"`
	// Unclaimed is the time since which the VM has had no pod.
	Unclaimed time.Time `json:"unclaimed,omitzero"`
	Node      *Copy     `json:"node,omitempty"`
	Registry  *Copy     `json:"registry,omitempty"`
}

// Copy describes a VM's saved state in one place, which is the node or the registry.
type Copy struct {
	// State is one word. If it is a bad one, Problem has the details.
	State    string `json:"state"`
	Problem  string `json:"problem,omitempty"`
	Location string `json:"location"`
	Bytes    int64  `json:"bytes"`

	ID      string    `json:"id,omitempty"`
	Created time.Time `json:"created,omitzero"`

	Digest    string `json:"digest,omitempty"`
	Format    int    `json:"format,omitempty"`
	Layers    int    `json:"layers,omitempty"`
	DataBytes int64  `json:"dataBytes,omitempty"`
	Key       string `json:"key,omitempty"`

	// Machine and Files are set only for torpor snapshot inspect.
	Machine json.RawMessage `json:"machine,omitempty"`
	Files   []snapshot.File `json:"files,omitempty"`

	// Snapshot describes what the copy holds.
	Snapshot snapshot.Snapshot `json:"-"`
}

func newCopy(state, location string, bytes int64, s snapshot.Snapshot, problem error) *Copy {
	c := &Copy{State: state, Location: location, Bytes: bytes, ID: s.ID, Created: s.Created, Snapshot: s}
	switch {
	case problem == nil:
		return c
	case errors.Is(problem, snapshot.ErrAbsent):
		c.State = "incomplete"
	case errors.Is(problem, snapshot.ErrUnreadable), errors.Is(problem, snapshot.ErrDamaged):
		c.State = "unreadable"
	default:
		c.State = unknown
	}
	c.Problem = problem.Error()
	return c
}

const unknown = "unknown"

func (s *Store) describe(v vmState) Listing {
	l := Listing{Name: v.name}
	if v.local != nil {
		l.Pod = v.local.Pod.Namespace + "/" + v.local.Pod.Name
		l.Unclaimed = v.local.Left
	}
	if r := v.recorded; r != nil {
		l.NodeName = r.Node()
		if pod := r.Pod(); pod.Name != "" && (v.local == nil || v.elsewhere()) {
			l.Pod = pod.Namespace + "/" + pod.Name
			l.Unclaimed = time.Time{}
		}
	}
	if v.onNode() {
		state := "only"
		if v.local.Pushed != "" && (s.Remote == nil || v.lookupErr == nil && v.stored.ID == v.local.ID) {
			state = "spare"
		}
		l.Node = newCopy(state, v.local.Dir, v.local.Bytes, v.local.Snapshot, v.local.Absence)
	}
	if v.inRegistry() {
		state := "stored"
		if v.outdated() || v.recorded != nil && v.recorded.Newest() != v.stored.ID {
			state = "outdated"
		}
		c := newCopy(state, s.Remote.Reference(v.name), v.stored.Bytes, v.stored.Snapshot, v.lookupErr)
		c.Digest = v.stored.Digest
		c.Format = v.stored.Format
		c.Layers = v.stored.Layers
		c.DataBytes = v.stored.DataBytes
		c.Key = v.stored.Key
		if v.lookupErr != nil && c.Key != "" {
			c.State = unknown // The likely cause is that the command was not given the key.
		}
		l.Registry = c
	} else if v.remembered() && s.Remote != nil {
		l.Registry = &Copy{State: "missing", Location: s.Remote.Reference(v.name)}
	}
	return l
}

// Copies returns the node's copy and the registry's, as far as they exist.
func (l Listing) Copies() (copies []*Copy) {
	for _, c := range []*Copy{l.Node, l.Registry} {
		if c != nil {
			copies = append(copies, c)
		}
	}
	return copies
}

// List describes the saved state of the named VMs, or of all VMs if there are no names. If a copy could not be
// examined, List returns the listings and an error. After any other error the listings are nil.
func (s *Store) List(ctx context.Context, names []string) ([]Listing, error) {
	found, err := s.survey(ctx, names)
	if err != nil {
		return nil, err
	}
	listings := []Listing{}
	for _, v := range found {
		l := s.describe(v)
		listings = append(listings, l)
		for _, c := range l.Copies() {
			if c.State == unknown && err == nil {
				err = errors.New(c.Problem)
			}
		}
	}
	return listings, err
}
