package lifecycle

// Step is one action on a VM. Each may be repeated, and may be cut short at any point.
// Its text completes the sentence "the node is".
type Step string

// The steps that bring a VM to the state that its pod wants.
const (
	Idle               Step = ""
	Adopt              Step = "looking for the VM's hypervisor"
	Claim              Step = "looking for saved state under the VM's name"
	CheckController    Step = "finding out whether the pod's controller has ended"
	Build              Step = "making a disk from the image"
	Clone              Step = "copying the VM that the pod starts from"
	Boot               Step = "booting the VM"
	Resume             Step = "letting the guest run"
	Recover            Step = "restarting the VM"
	Finish             Step = "recording the command's exit"
	Save               Step = "saving memory and disk"
	Stop               Step = "stopping the hypervisor"
	Inspect            Step = "reading the local snapshot"
	Index              Step = "checking the snapshot, which is on the node"
	Push               Step = "pushing the snapshot, which is safe on the node, to the registry"
	Archive            Step = "pushing the VM's last snapshot, as its snapshot policy asks"
	Announce           Step = "telling other nodes of the snapshot"
	Confirm            Step = "checking that the registry has the snapshot"
	Verify             Step = "reading the registry's copy of the snapshot"
	Pull               Step = "pulling the snapshot from the registry"
	Fetch              Step = "pulling the rest of the snapshot from the registry"
	Restore            Step = "waking the VM"
	FallAsleep         Step = "putting the idle VM to sleep"
	HoldTap            Step = "holding the sleeping VM's tap"
	WakeUp             Step = "waking the sleeping VM"
	ReleaseTap         Step = "giving up the sleeping VM's tap"
	Attach             Step = "attaching the pod's volumes"
	Detach             Step = "detaching the pod's volumes"
	PushVolumes        Step = "pushing the pod's volumes, which are safe on the node, to the registry"
	Grow               Step = "growing the VM's disks"
	BeginReboot        Step = "ending the containers, to boot the VM again"
	Reboot             Step = "ending the guest, to boot the VM again"
	DropMemory         Step = "giving up the saved memory, to boot from the disks"
	Precopy            Step = "pushing most of the VM while its guest runs"
	CheckRollbackFirst Step = "checking the request for a rollback, before the VM wakes"
	RollBack           Step = "returning the VM to a checkpoint"
	AdoptCheckpoint    Step = "continuing the VM from a checkpoint"
	RevertVolumes      Step = "returning the pod's volumes to a checkpoint"
	SetAside           Step = "setting aside a VM whose name another has taken"
	Remove             Step = "ending the VM, as an administrator asks"
	Discard            Step = "giving up the VM"
	Erase              Step = "removing the VM"
)

// The background steps, which a VM takes only when its pod needs nothing. Their failures are not shown on the pod.
const (
	CaptureForFork Step = "copying the VM for a fork or a template"
	WriteMemory    Step = "writing the guest's memory to the node's disk"
	Checkpoint     Step = "taking a checkpoint"
	CheckRollback  Step = "checking the request for a rollback"
	CheckLease     Step = "checking the VM's Lease"
	CheckTag       Step = "checking the VM's tag"
	CheckPull      Step = "checking the pull of the VM's snapshot"
)

// Background reports whether the step is one of the background steps.
func (s Step) Background() bool {
	return s == CaptureForFork || s == WriteMemory || s.LeavesFiles() && s != Idle && s != Resume
}

// LeavesFiles reports whether the step can be taken while a checkpoint reads the VM's files.
func (s Step) LeavesFiles() bool {
	return s == Idle || s == Resume || s == Checkpoint || s == CheckRollback || s == CheckLease || s == CheckTag || s == CheckPull
}

// Interruptible reports whether the step may take long, and so is cancelled when another becomes due.
func (s Step) Interruptible() bool {
	switch s {
	case Claim, Build, Clone, Archive, Index, Push, Announce, Confirm, Verify, Pull, Fetch, Attach, Detach, PushVolumes,
		Precopy, CheckRollbackFirst, RollBack, AdoptCheckpoint, RevertVolumes:
		return true
	default:
		return false
	}
}
