package lifecycle

import "time"

// CopyFacts describe the files that a node has of one VM.
type CopyFacts struct {
	// GivenUp is true if someone has discarded the VM's state on purpose.
	GivenUp bool
	// Used is true if a guest has run, and Hibernated if the files are a snapshot that no guest has run past.
	Used, Hibernated bool
	// HasFiles is true if any of a hibernated VM's state is, or may be, on the node.
	HasFiles bool
	// RunsElsewhere is true if another node has taken the name, has all of this copy, and has run past it.
	RunsElsewhere bool
	// InRegistry is true if the registry is believed to have this snapshot, or one that descends from it.
	InRegistry bool
}

// Retention says whether a node may remove its files of a VM.
type Retention int

const (
	// KeepActive means that the files stay, because the VM is not hibernated.
	KeepActive Retention = iota
	// KeepOnlyCopy means that the files stay, because they have not been pushed.
	KeepOnlyCopy
	// RemoveIfVerified means that the files may go once the registry's copy has been read in full.
	RemoveIfVerified
	// RemoveFreely means that no state is lost by accident if the files go.
	RemoveFreely
)

// Retain is the one rule for removing a VM's files from a node. No timer or budget is among its facts.
func Retain(f CopyFacts) Retention {
	switch {
	case f.GivenUp, !f.Used, f.Hibernated && !f.HasFiles:
		return RemoveFreely
	case !f.Hibernated:
		return KeepActive
	case f.RunsElsewhere:
		// That node has verified every page.
		return RemoveFreely
	case f.InRegistry:
		return RemoveIfVerified
	default:
		return KeepOnlyCopy
	}
}

// Surplus reports whether the node has no more use for the saved VM of a leaving pod. The VM has been
// without a pod for the time unclaimed, and a spare copy is kept for the time limit, unless that is zero.
func Surplus(want Want, standing Standing, unclaimed, limit time.Duration) bool {
	return want != Keep || standing == Ancestor || limit > 0 && unclaimed > limit
}

// Checks are the periodic checks that a VM needs.
type Checks struct {
	Lease, Tag bool
	// Pull is true if a lazy pull may be looked after now.
	Pull bool
	// Unclaimed is true if the VM is stopped, and kept for a replacement pod.
	Unclaimed bool
}

// ChecksFor chooses the periodic checks of a VM. Want and f are those of the pod that owns it.
// MayRun is true if the Lease is known to say that only this node has the newest state.
func ChecksFor(want Want, f Facts, standing Standing, mayRun bool) Checks {
	stopped := f.VM == Absent && !f.Asleep
	unclaimed := stopped && want.Leaving() && (f.Stage == Saved || f.Stage == Cold)
	hibernated := stopped && want == Hibernate && f.Stage == Saved
	running := want == Run && (f.Stage == Live && f.VM == Running || f.Asleep)
	return Checks{
		Lease:     !f.Aside && (unclaimed || running && !mayRun || hibernated && standing != Holder),
		Tag:       (unclaimed || hibernated) && f.Stage == Saved && f.Pushed,
		Pull:      want != Unknown,
		Unclaimed: unclaimed,
	}
}
