// Package snapshots lists, verifies, exports, removes and publishes saved VMs, for the torpor snapshot commands.
//
// It is safe to use while the node runs, and gives up the last copy of a VM's state only when forced to.
package snapshots

import (
	"context"

	"github.com/torpor/torpor/internal/machine/gc"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/node/config"
	"github.com/torpor/torpor/snapshot"
)

// Store is the saved state that one command works on. It is not safe for concurrent use.
type Store struct {
	*config.Settings
	// Warn receives problems that make a result incomplete without failing the command.
	Warn func(error)
	// Progress is called at the start of each transfer. It returns functions that report its progress and its end.
	Progress func(label string) (move func(done, total int64), end func())

	// cluster is set by a survey. If the survey could not read the ownership Leases, clusterErr says why.
	cluster    ownership.Cluster
	clusterErr error
}

// These are the places where a copy can be.
const (
	onNode     = "node"
	inRegistry = "registry"
	inCluster  = "cluster"
)

// Failed is the result of an operation that did not succeed on a copy.
const Failed = "failed"

// Outcome is what an operation did to one copy. Its JSON form is a stable interface.
type Outcome struct {
	Name   string `json:"name"`
	Copy   string `json:"copy"`
	Result string `json:"result"`
	Bytes  int64  `json:"bytes"`
	Detail string `json:"detail,omitempty"`
}

type outcomes []Outcome

// add appends an outcome with the given result, or a failed one if err is not nil, and returns it.
func (o *outcomes) add(name, where, result string, bytes int64, err error) *Outcome {
	one := Outcome{Name: name, Copy: where, Result: result, Bytes: bytes}
	if err != nil {
		one.Result, one.Detail = Failed, err.Error()
	}
	*o = append(*o, one)
	return &(*o)[len(*o)-1]
}

// withProgress reports progress under label while do runs.
func (s *Store) withProgress(label string, do func(func(snapshot.Progress)) error) error {
	move, end := s.Progress(label)
	defer end()
	return do(func(p snapshot.Progress) { move(p.Done, p.Total) })
}

// withRegistry calls do with a registry client that reports progress, or with nil if no registry is set.
func (s *Store) withRegistry(ctx context.Context, c gc.Copy, do func(context.Context, *snapshot.Remote) error) error {
	if s.Remote == nil {
		return do(ctx, nil)
	}
	return s.withProgress(c.Name+" in the registry", func(progress func(snapshot.Progress)) error {
		return do(ctx, s.Remote.For(snapshot.Caller{Progress: progress}))
	})
}
