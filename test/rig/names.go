package rig

// Annotations and labels. They are spelled out here, so that a test notices if the node renames one.
const (
	IDAnnotation           = "vm.cocoonstack.io/id"
	IPAnnotation           = "vm.cocoonstack.io/ip"
	ForkAnnotation         = "vm.cocoonstack.io/fork-from"
	ModeAnnotation         = "cocoonset.cocoonstack.io/mode"
	ImageAnnotation        = "cocoonset.cocoonstack.io/image"
	PolicyAnnotation       = "cocoonset.cocoonstack.io/snapshot-policy"
	SetLabel               = "cocoonset.cocoonstack.io/name"
	RoleLabel              = "cocoonset.cocoonstack.io/role"
	GenerationAnnotation   = "cocoonset.cocoonstack.io/generation"
	ObservedAnnotation     = "vm.cocoonstack.io/lifecycle-observed-generation"
	RestoreAnnotation      = "vm.cocoonstack.io/restore-from-hibernate"
	KeepAnnotation         = "vm.cocoonstack.io/keep-snapshot-on-delete"
	DeadLetterAnnotation   = "cocoonset.cocoonstack.io/dead-letter"
	AskedBackendAnnotation = "vm.cocoonstack.io/backend"
	UsedBackendAnnotation  = "torpor.vm/backend"
	RestoreOlderAnnotation = "torpor.vm/restore-older-snapshot"
	DeclareLostAnnotation  = "torpor.vm/declare-state-lost"
)
