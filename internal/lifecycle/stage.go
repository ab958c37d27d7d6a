package lifecycle

import (
	"fmt"
	"slices"
)

// Stage says what a VM's files hold. It is stored before the action that it allows.
type Stage string

const (
	// None means that there is no VM yet.
	None Stage = ""
	// Blank means that the VM has an identity and no disk.
	Blank Stage = "blank"
	// Cold means that the VM has a disk and no memory.
	Cold Stage = "cold"
	// Live is the only stage in which a guest may run.
	Live Stage = "live"
	// Saved means that the VM is a snapshot, here or in the registry, that no guest has run past.
	Saved Stage = "saved"
	// Parting means that the VM is the last snapshot of a deleted pod, which is still to be pushed.
	Parting Stage = "parting"
	// Finished means that the VM has ended, and its restart policy does not start it again.
	Finished Stage = "finished"
	// Discarded means that the VM is being removed from the node.
	Discarded Stage = "discarded"
)

// nextStages lists the stages that may follow each stage.
var nextStages = map[Stage][]Stage{
	None:      {Blank, Saved},
	Blank:     {Cold, Live, Saved, Finished, Discarded},
	Cold:      {Live, Finished, Discarded},
	Live:      {Cold, Saved, Parting, Finished, Discarded},
	Saved:     {Cold, Live, Parting, Finished, Discarded},
	Parting:   {Finished, Discarded},
	Finished:  {Discarded},
	Discarded: {},
}

// Storable reports whether a record may have this stage.
func (s Stage) Storable() bool { return s != None && nextStages[s] != nil }

// CheckTransition returns an error unless a VM may go from one stage to the other.
func CheckTransition(from, to Stage) error {
	if !slices.Contains(nextStages[from], to) {
		return fmt.Errorf("a VM cannot go from the stage %q to %q; this is a bug in Torpor, and the VM is left as it is", from, to)
	}
	return nil
}
