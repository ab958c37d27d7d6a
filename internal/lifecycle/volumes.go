package lifecycle

// needsVolumes reports whether a VM that has no hypervisor keeps the volumes that it has, because it may start again soon.
func needsVolumes(want Want, f Facts) bool {
	switch f.Stage {
	case Live:
		return true
	case Cold:
		return !want.Leaving() || !f.VolumesMissing
	case Saved:
		// The pod of another VM, or one that has not been heard yet, says nothing of this one.
		return f.Asleep || want == Unknown || want == Run && !f.PastDeadline || !f.Owned
	default:
		return false
	}
}

// awaitsVolumes reports whether the given step of a VM has to wait until its volumes are in the registry.
// A pod is neither hibernated nor gone before that, since its node may be shut down next.
func awaitsVolumes(want Want, step Step, f Facts) bool {
	stopped := f.Owned && f.VM == Absent && !f.Asleep
	switch {
	case !stopped, want == Unknown, want == Run:
		return false
	case step == Erase:
		return want.Leaving()
	default:
		// A snapshot that the registry has without its volumes could not continue after the loss of this node.
		return (step == Idle || step == Push) && f.Stage == Saved
	}
}

// VolumeUse says what the VMs of a node do with one of Torpor's own volumes.
type VolumeUse int

// Any number of VMs may read a volume, or one may write to it.
const (
	Unused VolumeUse = iota
	Read
	Written
)

// VolumeStep returns the next step for a node's copy of one of Torpor's own volumes. That is kept like a VM that waits
// for a replacement pod, except that it stays as it is while it is in use.
func VolumeStep(use VolumeUse, f Facts) Step {
	f.Owned, f.VM = true, Absent
	if use != Unused {
		f.VerifyDue, f.Verified, f.NameLost, f.StateDiscarded = false, false, false, false
	}
	switch step := Decide(Keep, f); {
	case use == Written && f.PullCheckDue:
		return CheckPull
	case use == Written && f.LeaseCheckDue:
		return CheckLease
	case use == Written, use == Read && step == Discard:
		return Idle
	case step == Recover:
		// The daemon ended while it made the volume.
		return Save
	default:
		return step
	}
}

// VolumeChecks is ChecksFor for such a copy.
func VolumeChecks(use VolumeUse, f Facts, mayRun bool) Checks {
	if use == Written {
		return Checks{Lease: !mayRun, Pull: true}
	}
	return Checks{Lease: !f.Aside, Tag: f.Pushed, Pull: true, Unclaimed: use == Unused}
}
