package machine

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/vm"
)

const (
	recordVersion   = 2
	identityVersion = 2
)

// A machine's directory holds its record and three directories: the files that
// make up a snapshot, those of a running hypervisor, and the pod's log.
const (
	recordFile = "record.json"
	dataDir    = "data"
	runDir     = "run"
	logDir     = "logs"
	// headroomFile only takes up space.
	headroomFile = "headroom"

	memoryFile    = "memory"
	diskFile      = "disk"
	kernelFile    = "kernel"
	initramfsFile = "initramfs"
	firmwareFile  = "firmware"
	seedFile      = "seed"
	consoleFile   = "console.log"
)

// record is what the node stores of one machine.
type record struct {
	Version int `json:"version"`
	// ID names the machine's directory.
	ID      string          `json:"id"`
	Name    string          `json:"name"`
	Pod     Pod             `json:"pod"`
	Stage   lifecycle.Stage `json:"stage"`
	Machine identity        `json:"machine"`
	// Repository is the VM's name in the registry, if another namespace has its own.
	Repository string `json:"repository,omitempty"`
	// Reserved is true once no other namespace can be about to push to the same repository.
	Reserved bool `json:"reserved,omitempty"`
	// Owner and Network are those of the pod's spec.
	Owner   string `json:"owner,omitempty"`
	Network string `json:"network,omitempty"`
	// PullSecrets are the pod's, by name, for the push that may follow its end.
	PullSecrets []string `json:"pullSecrets,omitempty"`

	// Snapshot is the newest one. Only in the stage Saved has no guest run past it.
	Snapshot savedAs `json:"snapshot,omitzero"`
	// Saves counts the machine's snapshots, and so shows a record that has been restored from a backup.
	Saves int `json:"saves,omitempty"`
	// Parent is the ID of the snapshot that the machine was started from.
	Parent string `json:"parent,omitempty"`
	// Aside is true if a pod has gone on without this machine's state. Name is then one that no pod can ask for.
	Aside bool `json:"aside,omitempty"`
	// Displaced is true if another machine of this node stands under the same name.
	Displaced bool `json:"displaced,omitempty"`
	// Left is when the machine was first seen without a pod.
	Left time.Time `json:"left,omitzero"`
	// Removed means that an administrator has ended the machine, and given up its files.
	Removed bool `json:"removed,omitempty"`
	// Retire is true if a discarded machine's state is given up, and it may have a snapshot in the registry.
	Retire bool `json:"retire,omitempty"`

	Sleep sleep `json:"sleep,omitzero"`

	// Launched is when a hypervisor was last started for it, other than to end a sleep.
	Launched time.Time      `json:"launched,omitzero"`
	Ended    time.Time      `json:"ended,omitzero"`
	Wait     lifecycle.Wait `json:"wait,omitzero"`
	// Restarts counts those before the current boot, and Reruns those of the command since.
	Restarts int `json:"restarts,omitempty"`
	Reruns   int `json:"reruns,omitempty"`
	// ExitCode and Exit are of the last run that ended.
	ExitCode uint8      `json:"exitCode,omitempty"`
	Exit     guest.Exit `json:"exit,omitzero"`
	// Cause is why a finished command could not start, if it could not.
	Cause string `json:"cause,omitempty"`
}

type savedAs struct {
	ID string `json:"id"`
	// Asleep means that the guest was only idle, and its pod is still told that it runs.
	Asleep bool `json:"asleep,omitempty"`
	// Reference, Digest and Bytes are set once the registry has it.
	Reference string `json:"reference,omitempty"`
	Digest    string `json:"digest,omitempty"`
	Bytes     int64  `json:"bytes,omitempty"`
	// Untagged is true if it was pushed, and its tag has since been found deleted.
	Untagged bool `json:"untagged,omitempty"`
}

// unpushed is the same snapshot, once the registry is no longer known to have it.
func (s savedAs) unpushed() savedAs { return savedAs{ID: s.ID} }

// sleep is what a daemon that has not heard from the cluster must know of a machine that may sleep.
type sleep struct {
	Allowed         bool  `json:"allowed,omitempty"`
	MilliCPURequest int64 `json:"milliCpuRequest,omitempty"`
	MilliCPULimit   int64 `json:"milliCpuLimit,omitempty"`
	// Began is when the command's run did, as of the last sleep.
	Began time.Time `json:"began,omitzero"`
	// Connections are the guest's oldest.
	Connections []network.Connection `json:"connections,omitempty"`
	// WakeBy is when the guest must be awake, to renew the lease that ends at LeaseEnds.
	LeaseEnds time.Time `json:"leaseEnds,omitzero"`
	WakeBy    time.Time `json:"wakeBy,omitzero"`
}

func newRecord(in Intent) record {
	mac := make(net.HardwareAddr, 6)
	_, _ = rand.Read(mac) // Never fails.
	mac[0] = 0x02         // Unicast, and locally administered.
	return record{
		Version: recordVersion, ID: strings.ToLower(rand.Text()), Name: in.Spec.Name, Stage: lifecycle.Blank,
		Machine: identity{Version: identityVersion, Namespace: in.Pod.Namespace, Image: in.Spec.Image, Size: in.Spec.Size, MAC: mac.String(), Windows: in.Spec.Windows},
	}
}

// used reports whether there is state to lose.
func (r record) used() bool { return !r.Launched.IsZero() || r.Snapshot.ID != "" }

func (r record) asleep() bool { return r.Stage == lifecycle.Saved && r.Snapshot.Asleep }

// hibernated reports whether the machine is a snapshot that no guest has run past, and does not stand for one that runs.
func (r record) hibernated() bool { return r.Stage == lifecycle.Saved && !r.Snapshot.Asleep }

// openSnapshot fails unless the files in dir are the snapshot that the record names.
func (r record) openSnapshot(dir string) (snapshot.Snapshot, snapshot.Seal, error) {
	s, seal, err := snapshot.Inspect(dir)
	if err == nil && s.ID != r.Snapshot.ID {
		return snapshot.Snapshot{}, snapshot.Unsealed, fmt.Errorf("%w but another", snapshot.ErrAbsent)
	}
	return s, seal, err
}

// ranPast reports whether the machine has newer state than a snapshot that it descends from.
func (r record) ranPast(s snapshot.Snapshot) bool {
	return s.ID != "" && (s.Writer == r.ID || s.ID == r.Parent) && (r.Stage != lifecycle.Saved || s.ID != r.Snapshot.ID)
}

func (r record) lineage() snapshot.Lineage { return snapshot.Lineage{Writer: r.ID, Parent: r.Parent} }

func (r record) card() network.Card {
	return network.Card{Owner: r.ID, Network: r.Network, MAC: r.Machine.mac()}
}

var storedStages = []lifecycle.Stage{lifecycle.Blank, lifecycle.Cold, lifecycle.Live, lifecycle.Saved, lifecycle.Parting, lifecycle.Finished, lifecycle.Discarded}

func readRecord(dir string) (record, error) {
	path := filepath.Join(dir, recordFile)
	r, err := durable.Read[record](path, recordVersion)
	if err != nil {
		return r, err
	}
	if r.ID != filepath.Base(dir) || r.Pod.UID == "" || !slices.Contains(storedStages, r.Stage) {
		return r, fmt.Errorf("%s: its id is not its directory's name, or it has no pod or no known stage", path)
	}
	if err := errors.Join(snapshot.CheckName(r.Name), snapshot.CheckName(r.repository()), r.Machine.check()); err != nil {
		return r, fmt.Errorf("%s: %w", path, err)
	}
	// A later launch or snapshot could be of an orphan, whose namespace has been made anew meanwhile.
	r.Machine.date(r.Launched)
	return r, nil
}

// readRecords returns those that can be used, and for each other directory why its record cannot.
func readRecords(root string) (records []record, unreadable map[string]error, err error) {
	entries, err := os.ReadDir(root)
	unreadable = map[string]error{}
	for _, entry := range entries {
		dir := filepath.Join(root, entry.Name())
		if !entry.IsDir() {
			continue
		}
		r, err := readRecord(dir)
		// A record is the first file written and the last removed, so a directory with no record and no data is litter.
		if data, missing := os.ReadDir(filepath.Join(dir, dataDir)); errors.Is(err, os.ErrNotExist) && len(data) == 0 && (missing == nil || errors.Is(missing, os.ErrNotExist)) {
			_ = os.RemoveAll(dir) // What is left of it takes no space.
		} else if err != nil {
			unreadable[entry.Name()] = err
		} else {
			records = append(records, r)
		}
	}
	return records, unreadable, err
}

// RunDir returns the directory of the hypervisor that the named pod has under root.
func RunDir(root, namespace, name string) (string, error) {
	entries, err := os.ReadDir(root)
	for _, entry := range entries {
		dir := filepath.Join(root, entry.Name())
		if r, err := readRecord(dir); err == nil && r.Stage == lifecycle.Live && r.Pod.Namespace == namespace && r.Pod.Name == name {
			return filepath.Join(dir, runDir), nil
		}
	}
	return "", errors.Join(vm.ErrAbsent, err)
}
