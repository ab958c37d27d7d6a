package lifecycle

// Inheritable reports whether a replacement pod may take over the VM of a pod that has the given
// want. A running guest is never handed over, and a last snapshot is tagged first.
func Inheritable(want Want, f Facts) bool {
	stopped := f.VM == Absent && (f.Stage == Saved && !f.Asleep || f.Stage == Cold)
	archiving := f.Archive && want != Keep && f.Pushed && !f.Confirmed && !f.Outdated
	return want.Leaving() && stopped && !archiving && !f.NameLost && !disposable(want, f)
}

// Candidate is one of the pods on a node that ask for the same VM name.
type Candidate struct {
	Want Want
	// Invalid is true if the pod asks for something that no VM can do.
	Invalid bool
	// Refused is true if the pod has recently failed to claim the name, for a reason that a quick retry does not cure.
	Refused bool
}

// Nobody is the index of no Candidate.
const Nobody = -1

// Served returns the index of the pod whose want the VM follows. The pods are in their order of
// arrival. Owner is the index of the one that has the VM, and ownerFacts are that pod's facts.
func Served(pods []Candidate, owner int, ownerFacts Facts) int {
	if owner != Nobody && !Inheritable(pods[owner].Want, ownerFacts) {
		return owner
	}
	refused := Nobody
	for n, pod := range pods {
		switch {
		case pod.Want.Leaving(), owner != Nobody && pod.Invalid:
		case !pod.Refused:
			return n
		case refused == Nobody:
			refused = n
		}
	}
	// A refused pod tries again only while the owner's VM has nothing to do.
	if owner != Nobody && (refused == Nobody || Required(pods[owner].Want, ownerFacts) != Idle) {
		return owner
	}
	return refused
}
