package lifecycle

// Decide returns the next step: the one that the pod requires, or else a background step that is due.
func Decide(want Want, f Facts) Step {
	required := Required(want, f)
	switch {
	case required != Idle && required != f.Postponed:
		return required
	case f.RollbackCheckDue && (want == Run || want == Hibernate):
		return CheckRollback
	case f.CheckpointWaits:
		return Checkpoint
	case f.ForkDue:
		return CaptureForFork
	case f.PullCheckDue:
		return CheckPull
	case f.LeaseCheckDue:
		return CheckLease
	case f.TagCheckDue:
		return CheckTag
	case f.WriteDue:
		return WriteMemory
	default:
		return Idle
	}
}

// Required returns the step that brings the VM closer to what its pod wants, or Idle if there is none.
func Required(want Want, f Facts) Step {
	if f.RollingBack && (want == Run || want == Hibernate) {
		return requiredForRollback(f)
	}
	step := requiredOfVM(want, f)
	switch {
	case f.Partial && awaitsPages(want, step, f):
		return Fetch
	case f.VolumesUnpushed && awaitsVolumes(want, step, f):
		return PushVolumes
	default:
		return step
	}
}

// awaitsPages reports whether the given step has to wait until the VM's files lack no page. A guest that is to be saved runs on meanwhile.
func awaitsPages(want Want, step Step, f Facts) bool {
	switch step {
	case Boot, DropMemory, Archive, Index, Push, Announce, Confirm:
		return true
	case Save:
		return want != Run
	case Idle, Verify:
		return f.Owned && f.Stage == Saved && f.Local && !f.Asleep && !f.Outdated && want != Unknown
	default:
		return false
	}
}

func requiredOfVM(want Want, f Facts) Step {
	switch {
	case f.VM == Unseen:
		return Adopt
	case f.RemovalAsked:
		return Remove
	case f.VM != Absent && (f.Stage != Live || f.VM == Broken || f.NoDisk && (want == Keep || want == Release)):
		return Stop
	case f.VolumesHeld && f.VM == Absent && !needsVolumes(want, f):
		return Detach
	case f.Stage == Discarded:
		return Erase
	case f.ControllerUnchecked && f.Owned && (want == Keep || want == Release):
		return CheckController
	case f.Asleep && f.Owned:
		return requiredAsleep(want, f)
	case want == Unknown && f.MaySleep && f.Stage == Live && f.VM == Paused:
		// The guest was falling asleep or waking, and its clients cannot wait for the API server.
		return Resume
	case want == Unknown, want.Leaving() && !f.Owned:
		return Idle
	case f.PastDeadline && !want.Leaving() && (!f.Owned || f.Stage != Saved && f.Stage != Parting):
		return requiredPastDeadline(f)
	case f.PastDeadline && want == Run:
		// A VM that is saved stays so, and is kept as safe as any other that hibernates.
		return requiredOfVM(Hibernate, f)
	case !f.Owned:
		return Claim
	case f.Obsolete && !f.Used:
		return Discard
	case f.NameLost && f.VM == Absent && (!want.Leaving() || !disposable(want, f)):
		// A VM that is to go anyway is not set aside first, since that needs room on the disk.
		return SetAside
	case f.Stage == Parting && !f.ArchiveDone && (f.Archive || want != Delete):
		return Archive
	case f.Stage == Parting:
		// Its pod has been deleted, so this VM never runs again, even if that pod comes back.
		return Discard
	case want == Delete && f.Archive && !f.ArchiveDone && f.Stage == Live && f.VM != Absent && !f.exited() && !f.NoDisk:
		return Save
	case terminating(want, f):
		return Idle
	case want.Leaving() && disposable(want, f):
		return Discard
	}
	switch f.Stage {
	case Blank:
		if f.Copy {
			return Clone
		}
		return Build
	case Cold:
		if f.VolumesMissing && !want.Leaving() {
			return Attach
		}
		// A pod that wants to hibernate boots too, since only a running VM can be saved.
		return Boot
	case Live:
		return requiredLive(want, f)
	case Saved:
		return requiredSaved(want, f)
	default:
		return Idle
	}
}

// requiredPastDeadline ends the VM of a pod that has been active for too long. A guest gets its grace period first.
func requiredPastDeadline(f Facts) Step {
	switch {
	case !f.Owned, f.Stage == Finished:
		return Idle
	case f.Stage == Live && f.VM == Absent && !f.exited():
		// Its files may still be a whole snapshot.
		return Recover
	case f.Stage == Live && f.VM == Running && f.Grace && !f.exited():
		return Idle
	case f.Stage == Live && f.VM == Paused && f.Grace:
		return Resume
	default:
		return Finish
	}
}

// terminating reports whether the guest of a deleted pod is being given time to end by itself.
func terminating(want Want, f Facts) bool {
	return want == Delete && !f.Archive && f.Owned && f.Stage == Live && f.VM == Running && f.Grace && !f.exited()
}

func requiredLive(want Want, f Facts) Step {
	switch {
	case f.Rebooting && (f.exited() || f.VM == Absent || f.RebootOverdue):
		return Reboot
	case f.exited():
		return Finish
	case f.VM == Absent:
		return Recover
	case (want == Keep || want == Release) && f.PrecopyDue && f.Registry && f.VM == Running && !f.Partial && !f.MemoryNeeded:
		return Precopy
	case want != Run:
		return Save
	case f.VM == Paused:
		return Resume
	case (f.NoTap || f.MemoryNeeded) && !f.NoDisk && f.VM == Running:
		// Only a new hypervisor can open a new tap, or do without the memory that its guest has written to. So the VM is
		// saved and then restored.
		return Save
	case f.NoDisk, f.VM != Running, f.Rebooting:
		return Idle
	case f.RebootDue:
		return BeginReboot
	case f.GuestIdle:
		return FallAsleep
	case f.GrowDue:
		return Grow
	default:
		return Idle
	}
}

// requiredAsleep treats a sleeping VM as one that runs. So it wakes without the API server, and
// when its pod is deleted, its command gets the stop signal and it leaves no snapshot.
func requiredAsleep(want Want, f Facts) Step {
	switch {
	case want == Delete && (!f.Archive && !f.Grace || !f.Local && !f.Unsure):
		return Discard
	case want == Delete && f.Archive, want != Delete && want != Run && want != Unknown:
		return ReleaseTap
	case f.Unsure:
		return Inspect
	case !f.Local, f.DiskOnly:
		// As an ordinary Saved VM, it then reports that its state is lost, or boots.
		return ReleaseTap
	case f.VolumesMissing && want == Unknown:
		return Idle
	case f.VolumesMissing:
		// The host has been restarted. As an ordinary Saved VM, it gets its devices again, and they are checked.
		return ReleaseTap
	case !f.TapHeld:
		return HoldTap
	case f.Demanded || want == Delete || f.PastDeadline:
		return WakeUp
	default:
		return Idle
	}
}

func requiredSaved(want Want, f Facts) Step {
	switch {
	case f.Unsure && !f.Pushed:
		return Inspect
	case f.Outdated && want.Leaving() && f.VerifyDue:
		return Verify
	case f.Outdated && want != Run:
		return Idle
	case f.AtCheckpoint && f.Pushed && !f.Outdated:
		return AdoptCheckpoint
	case f.VolumesUnchecked && !f.Outdated:
		return RevertVolumes
	case f.RollbackAsked && want == Run:
		// A guest is not woken only to be saved again.
		return CheckRollbackFirst
	case f.Local && f.Touched && want == Run:
		return Index
	case f.Local && f.DiskOnly && want == Run:
		return DropMemory
	case f.Local && f.VolumesMissing && want == Run:
		return Attach
	case f.Local && want == Run:
		return Restore
	case f.Local && !f.Registry && !f.Sealed && want == Hibernate:
		// With a registry, the push would have indexed it.
		return Index
	case f.Local && f.Registry && !f.Pushed:
		return Push
	case f.Pushed && !f.Announced && want != Run:
		return Announce
	case !f.Local && (want == Run || want == Hibernate && !f.Pushed):
		return Pull
	case want.Leaving() && f.Pushed && !f.Confirmed && (want != Keep || !f.hasFiles()):
		return Confirm
	case want.Leaving() && f.Pushed && f.VerifyDue:
		return Verify
	default:
		return Idle
	}
}

// disposable reports whether the VM of a leaving pod is to be removed from this node now.
func disposable(want Want, f Facts) bool {
	switch {
	case !f.Used || f.Stage == Finished || f.Stage == Parting:
		return true
	case f.StateDiscarded && f.VM == Absent:
		return true
	case f.Stage != Saved:
		return want == Delete
	case f.Verified:
		return true
	case f.hasFiles():
		return false
	case f.Pushed:
		return f.Confirmed || f.Outdated
	default:
		// The files are gone, but someone may still put back those of a kept VM.
		return want != Keep || f.Disowned || f.Aside || f.Outdated || f.Surplus
	}
}

// exited reports whether every container has ended for good, and the node has all of their output.
func (f Facts) exited() bool { return f.Agent.Ended() && !f.Draining }

// hasFiles reports whether a Saved VM has, or may have, any of its state on this node.
func (f Facts) hasFiles() bool { return f.Local || f.Unsure || f.Damaged }
