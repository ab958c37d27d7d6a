// Package state is what a node stores of each VM: its directory and its record.
//
// A record is written by sync and rename, before the action that it allows. Only Store.Advance and
// its variants change its stage. A new stored fact is a field of Record, or of Machine if it must
// travel with a snapshot. The JSON of both is a released format.
package state

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/snapshot"
)

const recordVersion = 2

// Record is what the node stores of one VM.
type Record struct {
	Version int `json:"version"`
	// ID names the VM's directory. The same VM has another ID on each node that it visits.
	ID      string          `json:"id"`
	Name    string          `json:"name"`
	Pod     spec.Pod        `json:"pod"`
	Stage   lifecycle.Stage `json:"stage"`
	Machine Machine         `json:"machine"`
	// OtherRepository is the VM's name in the registry, if another namespace has taken its plain name there.
	OtherRepository string `json:"repository,omitempty"`
	// Reserved is true once no other namespace can be about to push to the same repository.
	Reserved bool `json:"reserved,omitempty"`
	// Owner, Lifetime and Network are those of the pod's spec.
	Owner    string        `json:"owner,omitempty"`
	Lifetime spec.Lifetime `json:"lifetime,omitzero"`
	Network  string        `json:"network,omitempty"`
	// PullSecrets are the names of the pod's pull secrets, for a push that follows the pod's end.
	PullSecrets []string `json:"pullSecrets,omitempty"`

	// Snapshot is the newest snapshot. In every stage but Saved, a guest may have run past it.
	Snapshot Snapshot `json:"snapshot,omitzero"`
	// Pin is set from just before a lazy pull until its tag has been removed.
	Pin Pin `json:"pin,omitzero"`
	// Pushed is the time of the newest state that the registry has been given, as a snapshot or a checkpoint.
	Pushed    time.Time `json:"pushed,omitzero"`
	Scheduled Scheduled `json:"scheduled,omitzero"`
	// Unsettled is set from just before the push of a checkpoint, until that is taken or its tags are known not to leak.
	Unsettled CheckpointTags `json:"unsettled,omitzero"`
	// Saves counts the VM's snapshots, and so reveals a record that has been restored from a backup.
	Saves int `json:"saves,omitempty"`
	// Parent is the ID of the snapshot that the VM was started from.
	Parent string `json:"parent,omitempty"`
	// NewFork is set for a fork that is made in the registry, until its pod asks to keep it.
	NewFork NewFork `json:"newFork,omitzero"`
	// Aside is true if a pod has gone on without this VM's state. Name is then one that no pod can ask for.
	Aside bool `json:"aside,omitempty"`
	// Displaced is true if another VM on this node has the same name.
	Displaced bool `json:"displaced,omitempty"`
	// Left is when the VM was first seen without a pod.
	Left time.Time `json:"left,omitzero"`
	// Removed is true if an administrator has ended the VM, and given up its files.
	Removed bool `json:"removed,omitempty"`
	// Retire is true if a Discarded VM's state is given up, so that its tag must go too.
	Retire bool `json:"retire,omitempty"`

	// Users are the VMs that have a volume attached.
	Users []User `json:"users,omitempty"`

	Sleep Sleep `json:"sleep,omitzero"`

	// Launched is when a hypervisor was last started for the VM, other than to end a sleep.
	Launched time.Time      `json:"launched,omitzero"`
	Ended    time.Time      `json:"ended,omitzero"`
	Wait     lifecycle.Wait `json:"wait,omitzero"`
	// These describe the main container, as the fields of a Container do any other.
	Restarts int        `json:"restarts,omitempty"`
	Reruns   int        `json:"reruns,omitempty"`
	Started  time.Time  `json:"started,omitzero"`
	ExitCode uint8      `json:"exitCode,omitempty"`
	Exit     guest.Exit `json:"exit,omitzero"`
	Done     bool       `json:"done,omitempty"`

	// PodExitCode is the exit code of a Finished VM's pod, where that may differ from the main container's.
	PodExitCode uint8 `json:"podExitCode,omitempty"`
	// Interrupted says why a Finished VM's containers were ended, if that was for exceeding a limit.
	Interrupted lifecycle.Reason `json:"interrupted,omitempty"`
	// Cause says why a finished command could not start, or which limit was exceeded.
	Cause string `json:"cause,omitempty"`
}

// Snapshot names one of a VM's snapshots, and says where it is in the registry.
type Snapshot struct {
	ID string `json:"id"`
	// Asleep is true if the guest was saved for being idle, and its pod is still told that it runs.
	Asleep bool `json:"asleep,omitempty"`
	// Reference, Digest and Bytes are set once the registry has the snapshot.
	Reference string `json:"reference,omitempty"`
	Digest    string `json:"digest,omitempty"`
	Bytes     int64  `json:"bytes,omitempty"`
	// Untagged is true if the snapshot was pushed, and its tag has since been found deleted.
	Untagged bool `json:"untagged,omitempty"`
}

// Unpushed returns the same snapshot, once the registry is no longer known to have it.
func (s Snapshot) Unpushed() Snapshot { return Snapshot{ID: s.ID} }

// NewFork has the ID of a fork's first snapshot, and the UID of the pod for which that was made.
type NewFork struct {
	Snapshot string `json:"snapshot"`
	Pod      string `json:"pod"`
}

// IsNewFork reports whether the VM is hibernated only because its pod is still being started from a copy in the registry.
func (r Record) IsNewFork() bool {
	return r.Hibernated() && r.NewFork.Snapshot != "" && r.NewFork == NewFork{r.Snapshot.ID, r.Pod.UID}
}

// Scheduled describes the VM's last scheduled checkpoint.
type Scheduled struct {
	Time time.Time `json:"time,omitzero"`
	// Snapshot is the ID of the one that it was made from, if the VM was saved then.
	Snapshot string `json:"snapshot,omitempty"`
}

// CheckpointTags says where the tags of a checkpoint may be.
type CheckpointTags struct {
	Name         string   `json:"name"`
	UID          string   `json:"uid"`
	Repositories []string `json:"repositories"`
}

// NextCheckpoint returns when the next scheduled checkpoint is due. It reports false without a schedule, and while the VM has not run since the last.
func (r Record) NextCheckpoint(wanted spec.VM) (due time.Time, scheduled bool) {
	hasRun := r.Stage == lifecycle.Live || r.Stage == lifecycle.Saved && r.Snapshot.ID != r.Scheduled.Snapshot
	return cmp.Or(r.Scheduled.Time, wanted.Created).Add(wanted.CheckpointEvery), wanted.CheckpointEvery > 0 && hasRun
}

// NotePushed records that the registry has the VM's state of the given time.
func (r *Record) NotePushed(state time.Time) {
	if state.After(r.Pushed) {
		r.Pushed = state
	}
}

// WakeTag is the tag of a Pin in the VM's own repository.
const WakeTag = "waking"

// Pin is a tag that keeps the snapshot with the given ID in the registry.
type Pin struct {
	Repository string `json:"repository"`
	Tag        string `json:"tag"`
	Snapshot   string `json:"snapshot"`
}

// Sleep is what a daemon needs to wake a sleeping VM before it has heard from the API server.
type Sleep struct {
	Allowed         bool  `json:"allowed,omitempty"`
	MilliCPURequest int64 `json:"milliCpuRequest,omitempty"`
	MilliCPULimit   int64 `json:"milliCpuLimit,omitempty"`
	// Began is when the command's run began, as of the last sleep.
	Began time.Time `json:"began,omitzero"`
	// Connections are the guest's oldest open connections.
	Connections []network.Connection `json:"connections,omitempty"`
	// LeaseEnds is when a DHCP lease from another server ends. The guest must be awake by WakeBy to renew it.
	LeaseEnds time.Time `json:"leaseEnds,omitzero"`
	WakeBy    time.Time `json:"wakeBy,omitzero"`
	// Asked is the time at which the guest has asked to be woken, and Due the next of its pod's Schedule. Either may be zero.
	Asked    time.Time     `json:"asked,omitzero"`
	Due      time.Time     `json:"due,omitzero"`
	Schedule spec.Schedule `json:"schedule,omitempty"`
	// MemoryBytes is what the hypervisor held when its guest fell asleep.
	MemoryBytes int64 `json:"memoryBytes,omitempty"`
}

// NewRecord returns the record of a blank VM with a random ID and MAC.
func NewRecord(in spec.Intent) Record {
	mac := make(net.HardwareAddr, 6)
	_, _ = rand.Read(mac) // It never fails.
	mac[0] = 0x02         // The address is unicast, and locally administered.
	return Record{
		Version: recordVersion, ID: strings.ToLower(rand.Text()), Name: in.Spec.Name, Stage: lifecycle.Blank,
		Machine: Machine{Version: machineVersion, Namespace: in.Pod.Namespace, Image: in.Spec.Image, Size: in.Spec.Size, Asked: &in.Spec.Asked, MAC: mac.String(), Windows: in.Spec.Windows},
	}
}

// InheritedRecord returns the record of a VM that so far exists only as a snapshot in the registry.
func InheritedRecord(in spec.Intent, machine Machine, remote *snapshot.Remote, repository string, stored snapshot.Stored) Record {
	machine.Template, machine.TemplateFor = false, nil
	r := Record{
		Version: recordVersion, ID: strings.ToLower(rand.Text()), Name: in.Spec.Name, Stage: lifecycle.Saved,
		Machine: machine, Parent: stored.ID, Reserved: true, Scheduled: Scheduled{Snapshot: stored.ID},
	}
	r.SetRepository(repository)
	r.SetPushed(remote, stored)
	return r
}

func (r Record) check() error {
	if r.Version != recordVersion {
		return fmt.Errorf("it has the format version %d, and this release reads version %d", r.Version, recordVersion)
	}
	if r.Pod.UID == "" || !r.Stage.Storable() {
		return errors.New("it has no pod, or no known stage")
	}
	return errors.Join(snapshot.CheckName(r.Name), snapshot.CheckName(r.Repository()), r.Machine.check())
}

// Used reports whether the VM has state to lose.
func (r Record) Used() bool { return !r.Launched.IsZero() || r.Snapshot.ID != "" }

// Asleep reports whether the VM is saved while its pod is told that it runs.
func (r Record) Asleep() bool { return r.Stage == lifecycle.Saved && r.Snapshot.Asleep }

// Hibernated reports whether the VM is saved, and not merely asleep.
func (r Record) Hibernated() bool { return r.Stage == lifecycle.Saved && !r.Snapshot.Asleep }

// Active reports whether the VM runs or sleeps, and so has an address and a tap.
func (r Record) Active() bool { return r.Stage == lifecycle.Live || r.Asleep() }

// RanPast reports whether the VM descends from the given snapshot, and has newer state.
func (r Record) RanPast(s snapshot.Snapshot) bool {
	descends := s.ID != "" && (s.Writer == r.ID || s.ID == r.Parent)
	return descends && (r.Stage != lifecycle.Saved || s.ID != r.Snapshot.ID)
}

// Lineage says which snapshots the VM may replace under its tag.
func (r Record) Lineage() snapshot.Lineage { return snapshot.Lineage{Writer: r.ID, Parent: r.Parent} }

// NIC returns the VM's network interface, as the host knows it.
func (r Record) NIC() network.NIC {
	return network.NIC{Owner: r.ID, Network: r.Network, MAC: r.Machine.HardwareAddr(), Pod: network.Pod(r.Pod)}
}

// ServedName is the name of the VM's worker. No pod can ask for that of a displaced VM.
func (r Record) ServedName() spec.Name {
	if r.Displaced {
		return spec.Name{Namespace: r.Namespace(), VM: spec.DisplacedName(r.Name, r.ID)}
	}
	return spec.Name{Namespace: r.Namespace(), VM: r.Name}
}

// SetAside returns the record of a VM whose name has gone on without its state, under a name that no pod can ask for.
func (r Record) SetAside() Record {
	r.Name, r.OtherRepository = spec.LostName(r.Name, r.ID), ""
	r.Aside, r.Displaced = true, false
	r.Snapshot = r.Snapshot.Unpushed()
	return r
}

// Repository returns the VM's name in the registry.
func (r Record) Repository() string { return cmp.Or(r.OtherRepository, r.Name) }

// SetRepository sets the VM's name in the registry.
func (r *Record) SetRepository(repository string) {
	r.OtherRepository = repository
	if repository == r.Name {
		r.OtherRepository = ""
	}
}

// Repositories lists those that the VM may use, in order of preference.
func (r Record) Repositories() []string {
	return spec.Name{Namespace: r.Namespace(), VM: r.Name}.Repositories(r.Machine.NamespaceUID)
}

// RepositoryRank is the index of the VM's repository among its Repositories, or -1 if it is not among them.
func (r Record) RepositoryRank() int { return slices.Index(r.Repositories(), r.Repository()) }

// SetPushed records that the VM's repository has the given snapshot.
func (r *Record) SetPushed(remote *snapshot.Remote, stored snapshot.Stored) {
	r.Snapshot = Snapshot{ID: stored.ID, Reference: remote.Reference(r.Repository()), Digest: stored.Digest, Bytes: stored.Bytes}
	r.NotePushed(stored.Created)
}

// LifetimeChanged reports whether the VM's pod asks for another lifetime than it did. A pod that is gone has no spec.
func (r Record) LifetimeChanged(in spec.Intent) bool {
	return in.Pod == r.Pod && in.Spec.Name != "" && in.Spec.Lifetime != r.Lifetime
}

// PullSecretsFor returns the names of the pod's pull secrets. A pod that is gone has no spec, so the stored names stand in.
func (r Record) PullSecretsFor(in spec.Intent) []string {
	if len(in.Spec.PullSecrets) == 0 && in.Pod == r.Pod {
		return r.PullSecrets
	}
	return in.Spec.PullSecrets
}
