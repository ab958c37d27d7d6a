package lifecycle

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"
	"time"
	"unicode"

	"github.com/torpor/torpor/internal/guest"
)

// State is the value of a pod's lifecycle-state annotation.
type State string

// The states. A machine that finished well or is being deleted has none.
const (
	Creating    State = "creating"
	Ready       State = "ready"
	Hibernating State = "hibernating"
	Hibernated  State = "hibernated"
	Failed      State = "failed"
)

// maxMessage bounds a message, in characters.
const maxMessage = 1024

// DiskGone is said of a guest that runs on without one.
const DiskGone = "the VM's disk has been removed from the node, so its state cannot be saved; copy what is needed from the guest, and replace the pod to start blank"

// Report is what is said of a machine.
type Report struct {
	State State
	// Reason is one word for why the machine is not ready.
	Reason  Reason
	Message string

	// Withheld means that nothing is known yet, so what was said last stands.
	Withheld bool
	// Live means that the guest has resumed. Running means that its command runs too.
	Live, Running bool
	// Started means that it has passed its startup probe.
	Started bool
	// Unsynced says why a woken guest's clock and random generator may not be right.
	Unsynced string
	// Address is valid only while it is confirmed, or kept for a guest that sleeps.
	Address netip.Addr
	// Overdue means that the guest is late to confirm it.
	Overdue bool
	Sleep   Sleep

	Finished bool
	ExitCode uint8
	// Gone means that a leaving pod has nothing left to wait for.
	Gone bool
}

// Sleep is what is said of a machine that may sleep.
type Sleep struct {
	Allowed, Asleep bool
	// Reason and Message say what keeps it from waking.
	Reason  Reason
	Message string
}

// Render derives the report.
func Render(want Want, f Facts) Report {
	// Only a pod that is going waits for other nodes to know.
	if !want.Leaving() {
		if f.Announced = true; f.Doing == Announce {
			f.Doing = Idle
		}
	}
	// A guest that fails to fall asleep is as well as before.
	f.Drowsy = false
	// No pod waits while the registry's copy is read.
	if f.VerifyDue = false; f.Doing == Verify {
		f.Doing = Idle
	}
	step := Decide(want, f)
	failing := step != Idle && f.Problem.Step == step
	r := Report{
		Live:  f.Owned && f.Stage == Live && (f.VM == Running || f.VM == Silent) && f.Doing != Save,
		Sleep: Sleep{Allowed: f.MaySleep || f.Asleep && f.Owned},
	}
	// While a pod exists, no successor starts from what the registry holds. So it
	// stays until that is right, unless no retry can make it so.
	pointless := failing && ((step == Discard || step == Confirm) && f.Problem.Reason != Cluster || f.Problem.Reason == SnapshotConflict || f.Problem.Reason.Permanent())
	r.Gone = want.Leaving() && (!f.Owned || f.VM == Absent && (pointless || step == Idle && f.Doing == Idle))
	switch {
	case want == Unknown, f.VM == Unseen && !failing:
		return Report{Withheld: true}
	case failing && f.Problem.Reason.Permanent():
		r.State, r.Reason, r.Message = Failed, f.Problem.Reason, f.Problem.Message
	case f.NoDisk && f.Owned && !want.Leaving():
		r.State, r.Reason, r.Message = Failed, StateLost, DiskGone
	case f.Stage == Finished && f.Owned:
		if r.finished(f.ExitCode, f.Cause); f.Removed && f.ExitCode != 0 {
			r.Reason, r.Message = "Removed", "someone has removed the VM on its node, with torpor vm rm; replace the pod to start blank"
		}
	case terminating(want, f), want == Delete && (step == Hold || step == Rouse || f.Doing == Rouse):
		r.guest(f)
		r.State, r.Reason, r.Message, r.Overdue = "", "Terminating", "", false
	case want.Leaving() && (step == Discard || f.Stage == Discarded || !f.Owned):
		r.Reason = "Deleting"
	case want == Run && f.Owned && (f.Asleep && step != Unhold || f.Overslept || f.Roused && (f.Doing == Rouse || step == Idle && !f.Answered())):
		if r.sleeper(f, failing); r.State == Ready {
			return r
		}
	case want == Run && step == Idle && r.Live:
		r.guest(f)
	case want == Run:
		r.State, r.Reason, r.Message = Creating, "Starting", underway(step, f.Since)
		if f.Stage == Saved {
			r.Reason = "Waking"
		}
	case step == Idle && f.Doing == Idle:
		r.State, r.Reason = Hibernated, "Hibernated"
	default:
		r.State, r.Reason, r.Message = Hibernating, "Hibernating", underway(step, f.Since)
	}
	if failing && r.State != Failed {
		r.Reason, r.Message = f.Problem.Reason, underway(step, f.Since)
	}
	if f.Progress != "" && f.Doing == step && r.State != Failed {
		r.Message += "; " + f.Progress
	}
	if failing && r.State != Failed {
		r.Message += "; retrying after: " + f.Problem.Message
	}
	r.Message = Clean(r.Message)
	return r
}

func underway(step Step, since time.Time) string {
	if step == Idle {
		step = "finishing an earlier request"
	}
	return fmt.Sprintf("%s, since %s", step, stamp(since))
}

func stamp(t time.Time) string { return t.UTC().Format(time.RFC3339) }

func (r *Report) finished(code uint8, cause string) {
	r.Finished, r.ExitCode, r.Reason = true, code, "Completed"
	if code != 0 {
		r.State, r.Reason = Failed, "Error"
		r.Message = fmt.Sprintf("the command ended with exit code %d, and restartPolicy does not restart it; only a new pod runs it again", code)
		if cause != "" {
			r.Message += "; the guest said: " + cause
		}
	}
}

// Answered reports whether a guest has said all that its readiness rests on.
func (f Facts) Answered() bool {
	return f.Address.Confirmed && (f.System || f.Agent.Command != "") && !f.AgentDue && !f.Unnamed && !f.Unsupplied &&
		(!f.Health.Pending || !f.System && f.Agent.Command != guest.Running)
}

// guest describes a guest that runs and is wanted.
func (r *Report) guest(f Facts) {
	r.State, r.Reason, r.Running = Creating, "Starting", f.System || f.Agent.Command == guest.Running
	r.Started = r.Running && !f.Health.Starting
	if f.Address.Confirmed {
		r.Address = f.Address.Address
	}
	r.Unsynced = unsynced(f)
	switch {
	case f.Settling && !f.Answered(), f.Agent.Command == guest.Exited:
		r.Withheld = true
	case f.Unnamed:
		r.Message = underway("waiting for the copy to take on its own identity", f.Since)
	case !f.Address.Confirmed:
		r.awaitAddress(f)
	case f.Agent.Command == guest.BackingOff:
		r.Reason = "CrashLoopBackOff"
		r.Message = fmt.Sprintf("waiting to restart the command, which ended with exit code %d", f.Agent.ExitCode)
	case f.AgentDue, f.Agent.Command == "" && !f.System:
		r.Message = underway("waiting for the guest's agent", f.Since)
	case f.Missing != "" && (!r.Running || f.Unsupplied):
		r.Reason, r.Message = MissingConfig, f.Missing
	case !r.Running:
		r.Message = underway("waiting for the command to start", f.Since)
	case f.Unsupplied:
		r.Message = underway("refreshing the guest's volumes", f.Since)
	case f.Health.Starting || f.Health.Unready:
		r.Reason, r.Message = "ContainersNotReady", cmp.Or(f.Health.Problem, "waiting for the pod's probes to pass")
	default:
		r.State, r.Reason = Ready, ""
	}
	if f.Agent.Problem != "" && r.State != Ready {
		r.Message += "; the guest says: " + f.Agent.Problem
	}
}

func unsynced(f Facts) string {
	if f.System && f.Restored && f.Agent.Command == "" && !f.AgentDue {
		return "the guest has been woken, and runs no agent that would set its clock and reseed its random generator"
	}
	return Clean(f.Agent.Unset)
}

// sleeper describes a guest that was ready when it fell asleep, and has not answered since.
func (r *Report) sleeper(f Facts, failing bool) {
	r.State, r.Live, r.Running, r.Started, r.Address, r.Unsynced = Ready, true, true, true, f.Kept, unsynced(f)
	if r.Sleep.Asleep = f.Asleep && f.VM == Absent; failing {
		r.Sleep.Reason, r.Sleep.Message = f.Problem.Reason, Clean(fmt.Sprintf("%s; retrying after: %s", f.Problem.Step, f.Problem.Message))
	}
	if f.Overslept || !f.Kept.IsValid() {
		r.State, r.Reason, r.Message = Creating, "Waking", underway(cmp.Or(f.Doing, Rouse), f.Since)
	}
}

func (r *Report) awaitAddress(f Facts) {
	r.Reason, r.Overdue = "AwaitingAddress", f.Wait.Warned
	r.Message = "waiting for the guest to take a DHCP lease and confirm its address"
	if f.Address.Address.IsValid() {
		r.Message += " " + f.Address.Address.String()
	}
	if !f.Wait.Since.IsZero() {
		r.Message += ", since " + stamp(f.Wait.Since)
	}
	if f.Expired {
		r.State, r.Reason = Failed, AddressDeadline
		r.Message = "the address deadline has passed; this clears by itself on confirmation; still " + r.Message
	}
	if f.Address.Problem != "" {
		r.Message += "; last error: " + f.Address.Problem
	}
}

// Clean makes text from a guest, a registry or a pod one printable line of at
// most maxMessage characters.
func Clean(text string) string {
	text = strings.ReplaceAll(strings.TrimSpace(text), "\n", "; ")
	text = strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, text)
	return fmt.Sprintf("%.*s", maxMessage, text)
}
