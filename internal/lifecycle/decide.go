package lifecycle

import "github.com/torpor/torpor/internal/guest"

// Step is one action. Each may be repeated, and cut short at any point. Its text
// completes "the node is".
type Step string

// The steps.
const (
	Idle     Step = ""
	Adopt    Step = "looking for the VM's hypervisor"
	Claim    Step = "looking for saved state under the VM's name"
	Build    Step = "making a disk from the image"
	Clone    Step = "copying the VM that the pod starts from"
	Boot     Step = "booting the VM"
	Resume   Step = "letting the guest run"
	Recover  Step = "restarting the VM"
	Finish   Step = "recording the command's exit"
	Save     Step = "saving memory and disk"
	Stop     Step = "stopping the hypervisor"
	Inspect  Step = "reading the local snapshot"
	Index    Step = "checking the snapshot, which is on the node"
	Push     Step = "pushing the snapshot, which is safe on the node, to the registry"
	Archive  Step = "pushing the VM's last snapshot, as its snapshot policy asks"
	Announce Step = "telling other nodes of the snapshot"
	Confirm  Step = "checking that the registry has the snapshot"
	Verify   Step = "reading the registry's copy of the snapshot"
	Pull     Step = "pulling the snapshot from the registry"
	Restore  Step = "waking the VM"
	Doze     Step = "putting the idle VM to sleep"
	Hold     Step = "holding the sleeping VM's port"
	Rouse    Step = "waking the sleeping VM"
	Unhold   Step = "giving up the sleeping VM's port"
	Remove   Step = "ending the VM, as an administrator asks"
	Discard  Step = "giving up the VM"
	Erase    Step = "removing the VM"
)

// Interruptible reports whether the step may take long, and so gives way to a new want.
func (s Step) Interruptible() bool {
	return s == Claim || s == Build || s == Clone || s == Archive || s == Index || s == Push || s == Announce || s == Confirm || s == Verify || s == Pull
}

// Decide returns the next step.
func Decide(want Want, f Facts) Step {
	switch {
	case f.VM == Unseen:
		return Adopt
	case f.VM != Absent && (f.Stage != Live || f.VM == Broken || f.NoDisk && (want == Keep || want == Release)):
		return Stop
	case f.Stage == Discarded:
		return Erase
	case f.Asleep && f.Owned:
		return decideAsleep(want, f)
	case want == Unknown && f.MaySleep && f.Stage == Live && f.VM == Paused:
		return Resume // It was falling asleep or waking, and its callers cannot wait for the cluster.
	case want == Unknown, want.Leaving() && !f.Owned:
		return Idle
	case !f.Owned:
		return Claim
	case f.Stage == Parting && (f.Archive || want != Delete):
		return Archive
	case want == Delete && f.Archive && f.Stage == Live && f.VM != Absent && !f.exited() && !f.NoDisk:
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
		return Boot // Also to hibernate: only a VM that exists can be saved.
	case Live:
		return decideLive(want, f)
	case Saved:
		return decideSaved(want, f)
	default:
		return Idle
	}
}

func (f Facts) exited() bool { return f.Agent.Command == guest.Exited && !f.Draining }

// terminating reports whether a guest that is given up is left to end by itself.
func terminating(want Want, f Facts) bool {
	return want == Delete && !f.Archive && f.Owned && f.Stage == Live && f.VM == Running && f.Grace && !f.exited()
}

func decideLive(want Want, f Facts) Step {
	switch {
	case f.exited():
		return Finish
	case f.VM == Absent:
		return Recover
	case want != Run:
		return Save
	case f.VM == Paused:
		return Resume
	case f.NoPort && !f.NoDisk && f.VM == Running:
		return Save
	case f.Drowsy && !f.NoDisk && f.VM == Running:
		return Doze
	default:
		return Idle
	}
}

// decideAsleep treats a sleeping VM as one that runs. So it wakes without the cluster's
// word, and a deleted one gets its signal and leaves no snapshot.
func decideAsleep(want Want, f Facts) Step {
	switch {
	case want == Delete && (!f.Archive && !f.Grace || !f.Local && !f.Unsure):
		return Discard
	case want == Delete && f.Archive, want != Delete && want != Run && want != Unknown:
		return Unhold
	case f.Unsure:
		return Inspect
	case !f.Local:
		return Unhold // The ordinary steps say that its state is lost.
	case !f.Held:
		return Hold
	case f.Called || want == Delete:
		return Rouse
	default:
		return Idle
	}
}

func decideSaved(want Want, f Facts) Step {
	switch {
	case f.Unsure && !f.Pushed:
		return Inspect
	case f.Outdated && want.Leaving() && f.VerifyDue:
		return Verify
	case f.Outdated && want != Run:
		return Idle
	case f.Local && f.Touched && want == Run:
		return Index
	case f.Local && want == Run:
		return Restore
	case f.Local && !f.Registry && !f.Sealed && want == Hibernate:
		return Index // As a push would.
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

// hasFiles reports whether a Saved machine has, or may have, any of its state on this node.
func (f Facts) hasFiles() bool { return f.Local || f.Unsure || f.Damaged }

// disposable reports whether a leaving pod's machine can go from this node without a look at
// any other copy. One with the files of a snapshot cannot: only Verify lets that go.
func disposable(want Want, f Facts) bool {
	switch {
	case !f.Used || f.Stage == Finished || f.Stage == Parting:
		return true
	case f.Stage != Saved:
		return want == Delete
	case f.hasFiles():
		return false
	case f.Pushed:
		return f.Confirmed || f.Outdated
	default:
		// Someone may still put the files of a kept machine back.
		return want != Keep || f.Disowned || f.Aside || f.Outdated || f.Surplus
	}
}

// Inheritable reports whether a successor may take over from a pod that has the
// given want. A running guest is never handed over, and a last snapshot is tagged first.
func Inheritable(want Want, f Facts) bool {
	archiving := f.Archive && want != Keep && f.Pushed && !f.Confirmed && !f.Outdated
	return want.Leaving() && f.VM == Absent && !archiving && (f.Stage == Saved && !f.Asleep || f.Stage == Cold) && !disposable(want, f)
}
