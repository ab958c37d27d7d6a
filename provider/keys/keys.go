// Package keys names the annotations, labels, conditions and taint that the node reads or writes on pods and on
// its Node. Users and cocoon-operator depend on them, so none may change, and the manual lists each.
package keys

// The node reads these keys on pods. Those under cocoonstack.io are defined by cocoon-operator.
const (
	NameAnnotation       = "vm.cocoonstack.io/name"
	HibernateAnnotation  = "vm.cocoonstack.io/hibernate"
	RestoreAnnotation    = "vm.cocoonstack.io/restore-from-hibernate"
	KeepAnnotation       = "vm.cocoonstack.io/keep-snapshot-on-delete"
	BackendAnnotation    = "vm.cocoonstack.io/backend"
	ForkAnnotation       = "vm.cocoonstack.io/fork-from"
	CloneDirAnnotation   = "vm.cocoonstack.io/clone-from-dir"
	ProbePortAnnotation  = "vm.cocoonstack.io/probe-port"
	ImageAnnotation      = "cocoonset.cocoonstack.io/image"
	ModeAnnotation       = "cocoonset.cocoonstack.io/mode"
	OSAnnotation         = "cocoonset.cocoonstack.io/os"
	StorageAnnotation    = "cocoonset.cocoonstack.io/storage"
	NetworkAnnotation    = "cocoonset.cocoonstack.io/network"
	ForcePullAnnotation  = "cocoonset.cocoonstack.io/force-pull"
	PolicyAnnotation     = "cocoonset.cocoonstack.io/snapshot-policy"
	ManagedAnnotation    = "cocoonset.cocoonstack.io/managed"
	BootAnnotation       = "torpor.vm/boot"
	GenerationAnnotation = "cocoonset.cocoonstack.io/generation"
	RoleLabel            = "cocoonset.cocoonstack.io/role"
)

// The node reads these keys on pods, about sleep.
const (
	SleepAnnotation        = "torpor.vm/sleep-after"
	SleepInJobAnnotation   = "torpor.vm/sleep-in-job"
	WakeScheduleAnnotation = "torpor.vm/wake-schedule"
)

// The node reads these keys on pods, about their VMs' history.
const (
	CheckpointEveryAnnotation = "torpor.vm/checkpoint-every"
	CheckpointKeepAnnotation  = "torpor.vm/checkpoint-keep"
	FromCheckpointAnnotation  = "torpor.vm/from-checkpoint"
	RollbackAnnotation        = "torpor.vm/rollback-to"
	RebootAnnotation          = "torpor.vm/reboot"
	DiscardAnnotation         = "torpor.vm/discard-state"
)

// The node reads these keys on pods whose VMs' state is to live as long as their controllers.
const (
	KeepWithControllerAnnotation  = "torpor.vm/keep-with-controller"
	ControllerEndReasonAnnotation = "torpor.vm/controller-end-reason"
)

// Kubernetes defines these annotations, which limit a pod's bandwidth.
const (
	IngressBandwidthAnnotation = "kubernetes.io/ingress-bandwidth"
	EgressBandwidthAnnotation  = "kubernetes.io/egress-bandwidth"
)

// The node writes these keys on pods. None of them decides what happens to a VM.
const (
	IDAnnotation       = "vm.cocoonstack.io/id"
	IPAnnotation       = "vm.cocoonstack.io/ip"
	StateAnnotation    = "vm.cocoonstack.io/lifecycle-state"
	MessageAnnotation  = "vm.cocoonstack.io/lifecycle-state-message"
	ObservedAnnotation = "vm.cocoonstack.io/lifecycle-observed-generation"
	// Backend names the VM's hypervisor. It is also the Node's label for its default hypervisor.
	Backend                 = "torpor.vm/backend"
	SnapshotAnnotation      = "torpor.vm/snapshot"
	SnapshotBytesAnnotation = "torpor.vm/snapshot-bytes"
	SizeAnnotation          = "torpor.vm/size"
	PushedAnnotation        = "torpor.vm/pushed-at"
	// CopiesAnnotation says where a hibernated VM is: node, registry, or both with a comma between them.
	CopiesAnnotation = "torpor.vm/copies"
	// These two repeat a request once it has been served.
	ObservedRollbackAnnotation = "torpor.vm/observed-rollback"
	ObservedRebootAnnotation   = "torpor.vm/observed-reboot"
	// TolerationAnnotation records, for each taint, the seconds that the node has put in place of the default.
	TolerationAnnotation = "torpor.vm/eviction-toleration"
	RunningCondition     = "torpor.vm/GuestRunning"
	AddressCondition     = "torpor.vm/AddressConfirmed"
	// AsleepCondition is present only on a pod whose VM may sleep.
	AsleepCondition = "torpor.vm/Asleep"
	// StalledCondition is present only while it is true.
	StalledCondition = "torpor.vm/WaitingForRegistry"
	// RolledBackCondition is present only on a pod that asks for a rollback.
	RolledBackCondition = "torpor.vm/RolledBack"
	// SyncedCondition is present only while it is false.
	SyncedCondition = "torpor.vm/ClockAndEntropySet"
)

// These are the reasons of a RolledBackCondition that is false.
const (
	RollbackInProgress = "InProgress"
	RollbackRefused    = "Refused"
)

// StatusAnnotations are those that show a VM's status.
var StatusAnnotations = []string{
	IDAnnotation, IPAnnotation, StateAnnotation, MessageAnnotation, ObservedAnnotation, Backend, SnapshotAnnotation, SnapshotBytesAnnotation,
	SizeAnnotation, PushedAnnotation, CopiesAnnotation, ObservedRollbackAnnotation, ObservedRebootAnnotation,
}

// The node writes these keys on its Node.
const (
	// NodeLabel is on every Torpor node, and is what the RuntimeClass selects.
	NodeLabel               = "torpor.vm/node"
	PoolLabel               = "cocoonstack.io/pool"
	CPUClassLabel           = "cocoonstack.io/snapshot-cpu-class"
	NodeRoleLabel           = "node-role.kubernetes.io/cocoon-vm"
	AcceleratorLabel        = "torpor.vm/accelerator"
	AcceleratorAnnotation   = "torpor.vm/accelerator-reason"
	BackendReasonAnnotation = "torpor.vm/backend-reason"
	SubnetAnnotation        = "torpor.vm/subnet"
	// UnmanagedLabel tells Azure's cloud controller to neither route to the Node nor delete it.
	UnmanagedLabel = "kubernetes.azure.com/managed"
	// AttachAnnotation has the cluster attach the CSI volumes of the Node's pods.
	AttachAnnotation = "volumes.kubernetes.io/controller-managed-attach-detach"
	HostAnnotation   = "torpor.vm/host"
	Taint            = "virtual-kubelet.io/provider"
)
