package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/snapshot"
)

// listing is a holding as it is shown. Its JSON is a promise.
type listing struct {
	Name string `json:"name"`
	Pod  string `json:"pod,omitempty"`
	// NodeName is the node that has the VM, if the cluster's record names one.
	NodeName string `json:"nodeName,omitempty"`
	// Unclaimed is since when that pod has been gone.
	Unclaimed time.Time   `json:"unclaimed,omitzero"`
	Node      *listedCopy `json:"node,omitempty"`
	Registry  *listedCopy `json:"registry,omitempty"`
}

type listedCopy struct {
	// State is one word, and Problem says more about a bad one.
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

	// Only inspect shows these.
	Machine json.RawMessage `json:"machine,omitempty"`
	Files   []snapshot.File `json:"files,omitempty"`

	snapshot snapshot.Snapshot
}

func newListedCopy(state, location string, bytes int64, s snapshot.Snapshot, problem error) *listedCopy {
	c := &listedCopy{State: state, Location: location, Bytes: bytes, ID: s.ID, Created: s.Created, snapshot: s}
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

func (s *settings) listing(h holding) listing {
	l := listing{Name: h.name}
	if h.local != nil {
		l.Pod, l.Unclaimed = h.local.Pod.Namespace+"/"+h.local.Pod.Name, h.local.Left
	}
	if r := h.recorded; r != nil {
		l.NodeName = r.Node()
		if pod := r.Pod(); pod.Name != "" && (h.local == nil || h.elsewhere()) {
			l.Pod, l.Unclaimed = pod.Namespace+"/"+pod.Name, time.Time{}
		}
	}
	if h.onNode() {
		state := "only"
		if h.local.Pushed != "" && (s.remote == nil || h.lookup == nil && h.stored.ID == h.local.ID) {
			state = "spare"
		}
		l.Node = newListedCopy(state, h.local.Dir, h.local.Bytes, h.local.Snapshot, h.local.Absence)
	}
	if h.inRegistry() {
		state := "stored"
		if h.outdated() || h.recorded != nil && h.recorded.Newest() != h.stored.ID {
			state = "outdated"
		}
		c := newListedCopy(state, s.remote.Reference(h.name), h.stored.Bytes, h.stored.Snapshot, h.lookup)
		c.Digest, c.Format, c.Layers, c.DataBytes, c.Key = h.stored.Digest, h.stored.Format, h.stored.Layers, h.stored.DataBytes, h.stored.Key
		if h.lookup != nil && c.Key != "" {
			c.State = unknown // Most likely the command was not given the key.
		}
		l.Registry = c
	} else if h.remembered() && s.remote != nil {
		l.Registry = &listedCopy{State: "missing", Location: s.remote.Reference(h.name)}
	}
	return l
}

func (l listing) copies() (copies []*listedCopy) {
	for _, c := range []*listedCopy{l.Node, l.Registry} {
		if c != nil {
			copies = append(copies, c)
		}
	}
	return copies
}

func timeText(t time.Time) string {
	if t.IsZero() {
		return "-"
	}
	return t.UTC().Format(time.RFC3339)
}

func (c *listedCopy) summary() string {
	if c == nil {
		return "-"
	} else if c.Bytes == 0 {
		return c.State
	}
	return fmt.Sprintf("%s (%s)", machine.Bytes(c.Bytes), c.State)
}

func (c *listedCopy) keyText() string {
	if c == nil || c.Digest == "" && c.Key == "" {
		return "-"
	}
	return cmp.Or(c.Key, "none")
}

var listingHeader = []string{"NAME", "POD", "SAVED", "ON THE NODE", "IN THE REGISTRY", "KEY", "NODE"}

func (l listing) podText() string {
	if !l.Unclaimed.IsZero() {
		return fmt.Sprintf("%s (unclaimed since %s)", l.Pod, timeText(l.Unclaimed))
	}
	return cmp.Or(l.Pod, "-")
}

func (l listing) row() []string {
	var saved time.Time
	for _, c := range l.copies() {
		saved = cmp.Or(saved, c.Created)
	}
	return []string{l.Name, l.podText(), timeText(saved), l.Node.summary(), l.Registry.summary(), l.Registry.keyText(), cmp.Or(l.NodeName, "-")}
}

// details describes a snapshot once, where both copies are of the same.
func (l listing) details() [][]string {
	rows := [][]string{{"Name:", l.Name}, {"Pod:", l.podText()}, {"Node:", cmp.Or(l.NodeName, "-")}}
	add := func(label, format string, args ...any) {
		rows = append(rows, []string{label, fmt.Sprintf(format, args...)})
	}
	described := ""
	for _, c := range l.copies() {
		if c.ID != "" && c.ID != described {
			described = c.ID
			add("Snapshot:", "%s, saved %s", c.ID, timeText(c.Created))
			for _, fact := range machine.Describe(c.snapshot) {
				add("  "+fact.Label+":", "%s", fact.Text)
			}
			for _, file := range c.snapshot.Files {
				add("  File:", "%s, %s", file.Name, machine.Bytes(file.Size))
			}
		}
		if c == l.Node {
			add("On the node:", "%s in %s", c.summary(), c.Location)
		} else {
			add("In the registry:", "%s as %s", c.summary(), c.Location)
		}
		if c.Digest != "" {
			add("  Digest:", "%s", c.Digest)
			add("  Content:", "format %d, %d layers, %s of pages that are not zero", c.Format, c.Layers, machine.Bytes(c.DataBytes))
			add("  Key:", "%s", c.keyText())
		}
		if c.Problem != "" {
			add("  Problem:", "%s", c.Problem)
		}
	}
	return rows
}
