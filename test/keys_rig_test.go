package test

// Annotations and labels, spelled as users would and not taken from the node.
const (
	idAnnotation         = "vm.cocoonstack.io/id"
	ipAnnotation         = "vm.cocoonstack.io/ip"
	forkAnnotation       = "vm.cocoonstack.io/fork-from"
	modeAnnotation       = "cocoonset.cocoonstack.io/mode"
	imageAnnotation      = "cocoonset.cocoonstack.io/image"
	policyAnnotation     = "cocoonset.cocoonstack.io/snapshot-policy"
	setLabel             = "cocoonset.cocoonstack.io/name"
	roleLabel            = "cocoonset.cocoonstack.io/role"
	generationAnnotation = "cocoonset.cocoonstack.io/generation"
	observedAnnotation   = "vm.cocoonstack.io/lifecycle-observed-generation"
	restoreAnnotation    = "vm.cocoonstack.io/restore-from-hibernate"
	keepAnnotation       = "vm.cocoonstack.io/keep-snapshot-on-delete"
	deadLetterAnnotation = "cocoonset.cocoonstack.io/dead-letter"
	askedBackend         = "vm.cocoonstack.io/backend"
	usedBackend          = "torpor.vm/backend"
	restoreOlder         = "torpor.vm/restore-older-snapshot"
	declareLost          = "torpor.vm/declare-state-lost"
)
