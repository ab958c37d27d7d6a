package lifecycle

// Standing is how one node's copy of a VM relates to the newest state under the VM's name.
type Standing int

const (
	// Unrecorded means that the Lease says nothing against this copy, so it may take the name.
	Unrecorded Standing = iota
	// Holder means that this copy has the name, and alone may run.
	Holder
	// Spare means that this copy has the newest snapshot, and does not have the name.
	Spare
	// Ancestor means that the VM has since run past this copy's snapshot, on another node.
	Ancestor
	// Superseded means that the name went on without this copy's state, which exists nowhere else.
	Superseded
	// GivenUp means that someone has discarded the VM's state on purpose.
	GivenUp
)

// HasNewest reports whether the copy's state is known to be the newest under its name.
func (s Standing) HasNewest() bool { return s == Holder || s == Spare }

// Outdated reports whether the copy's state is known not to be the newest.
func (s Standing) Outdated() bool { return s != Unrecorded && !s.HasNewest() }

// LeaseFacts compare a name's entry in its Lease with one copy that has state.
type LeaseFacts struct {
	// Recorded is true if there is an entry, and Discarded if that says that the state was given up.
	Recorded, Discarded bool
	// Holds is true if the entry names this copy as the holder.
	Holds bool
	// Listed is true if the entry lists this copy as a former holder. ListedDiscarded is true
	// if the VM that went on from it has been discarded.
	Listed, ListedDiscarded bool
	// IsNewest is true if the copy is hibernated at the entry's snapshot.
	IsNewest bool
	// WasContinued is true if the copy is hibernated at the snapshot from which the name went on.
	WasContinued bool
	// Descends is true if the copy was started from the entry's snapshot.
	Descends bool
	// PushedSameVM is true if the copy is a pushed snapshot, and the entry is not that of another VM.
	PushedSameVM bool
}

// StandingOf judges a copy by its name's entry.
func StandingOf(f LeaseFacts) Standing {
	switch {
	case !f.Recorded:
		return Unrecorded
	case f.Holds:
		return Holder
	case f.ListedDiscarded:
		return GivenUp
	case f.IsNewest:
		return Spare
	case f.WasContinued:
		return Ancestor
	case f.Listed, f.Discarded:
		return Superseded
	// The remaining cases follow a loss of the Lease, or an upgrade from a Lease that listed no copies.
	case f.Descends:
		return Unrecorded
	case f.PushedSameVM:
		return Ancestor
	default:
		return Superseded
	}
}
