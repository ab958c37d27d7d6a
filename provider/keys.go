package provider

// What pods say to the node. Those under cocoonstack.io are cocoon-operator's.
const (
	nameAnnotation       = "vm.cocoonstack.io/name"
	hibernateAnnotation  = "vm.cocoonstack.io/hibernate"
	restoreAnnotation    = "vm.cocoonstack.io/restore-from-hibernate"
	keepAnnotation       = "vm.cocoonstack.io/keep-snapshot-on-delete"
	backendAnnotation    = "vm.cocoonstack.io/backend"
	forkAnnotation       = "vm.cocoonstack.io/fork-from"
	cloneDirAnnotation   = "vm.cocoonstack.io/clone-from-dir"
	probePortAnnotation  = "vm.cocoonstack.io/probe-port"
	imageAnnotation      = "cocoonset.cocoonstack.io/image"
	modeAnnotation       = "cocoonset.cocoonstack.io/mode"
	osAnnotation         = "cocoonset.cocoonstack.io/os"
	storageAnnotation    = "cocoonset.cocoonstack.io/storage"
	networkAnnotation    = "cocoonset.cocoonstack.io/network"
	forcePullAnnotation  = "cocoonset.cocoonstack.io/force-pull"
	policyAnnotation     = "cocoonset.cocoonstack.io/snapshot-policy"
	managedAnnotation    = "cocoonset.cocoonstack.io/managed"
	bootAnnotation       = "torpor.vm/boot"
	sleepAnnotation      = "torpor.vm/sleep-after"
	generationAnnotation = "cocoonset.cocoonstack.io/generation"
	roleLabel            = "cocoonset.cocoonstack.io/role"
)

// What the node says on pods. None of these decides what becomes of a VM.
const (
	idAnnotation       = "vm.cocoonstack.io/id"
	ipAnnotation       = "vm.cocoonstack.io/ip"
	stateAnnotation    = "vm.cocoonstack.io/lifecycle-state"
	messageAnnotation  = "vm.cocoonstack.io/lifecycle-state-message"
	observedAnnotation = "vm.cocoonstack.io/lifecycle-observed-generation"
	// backendKey is also the Node's label for its default.
	backendKey              = "torpor.vm/backend"
	snapshotAnnotation      = "torpor.vm/snapshot"
	snapshotBytesAnnotation = "torpor.vm/snapshot-bytes"
	// tolerationAnnotation has, for each taint, the seconds that the node has put in place of the default.
	tolerationAnnotation = "torpor.vm/eviction-toleration"
	runningCondition     = "torpor.vm/GuestRunning"
	addressCondition     = "torpor.vm/AddressConfirmed"
	// asleepCondition is there only on a pod whose VM may sleep.
	asleepCondition = "torpor.vm/Asleep"
	// syncedCondition is there only while it is false.
	syncedCondition = "torpor.vm/ClockAndEntropySet"
)

// What the node says of itself.
const (
	poolLabel               = "cocoonstack.io/pool"
	cpuClassLabel           = "cocoonstack.io/snapshot-cpu-class"
	nodeRoleLabel           = "node-role.kubernetes.io/cocoon-vm"
	acceleratorLabel        = "torpor.vm/accelerator"
	acceleratorAnnotation   = "torpor.vm/accelerator-reason"
	backendReasonAnnotation = "torpor.vm/backend-reason"
	hostAnnotation          = "torpor.vm/host"
	taintKey                = "virtual-kubelet.io/provider"
)
