package lifecycle

// CheckpointFacts describe a VM that is checkpointed, or goes back to a checkpoint.
type CheckpointFacts struct {
	// CheckpointWaits is true if the job that takes a checkpoint needs the VM's worker.
	CheckpointWaits bool
	// RollbackAsked is true from a pod's request until that is refused or accepted, and RollbackCheckDue if it is time to find out which.
	RollbackAsked, RollbackCheckDue bool
	// RollingBack is true from then until the VM is the checkpoint's state.
	RollingBack bool
	// AtCheckpoint is true if the VM's snapshot is still that of a checkpoint, which someone may delete.
	AtCheckpoint bool
	// VolumesUnchecked is true if a volume may have to go back to the state that belongs with the VM's snapshot.
	VolumesUnchecked bool
}

// Checkpointable reports whether a checkpoint can be taken of a VM now. Want and f are those of the pod that owns it.
func Checkpointable(want Want, f Facts) bool {
	f.GuestIdle, f.GrowDue, f.RebootDue = false, false, false
	switch {
	case want != Run && want != Hibernate, !f.Owned, !f.Registry, f.Partial, f.Outdated, f.RollbackAsked, Required(want, f) != Idle:
		return false
	case f.Stage == Live:
		return f.VM == Running && !f.NoDisk && !f.Rebooting && !f.NeedsIdentity
	default:
		return f.Stage == Saved && (f.Asleep && f.Local || f.Pushed)
	}
}

// requiredForRollback hibernates the VM first, whatever else its pod wants.
func requiredForRollback(f Facts) Step {
	// No other node is to start from what is about to be replaced.
	f.RollingBack, f.Announced = false, true
	if step := Required(Hibernate, f); step != Idle || f.Stage != Saved || !f.Owned || !f.Pushed || f.Outdated {
		return step
	}
	return RollBack
}
