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

// A VM that has finished well, or is being deleted, has none of these states.
const (
	Creating    State = "creating"
	Ready       State = "ready"
	Hibernating State = "hibernating"
	Hibernated  State = "hibernated"
	Failed      State = "failed"
)

// maxMessage bounds a message, in characters.
const maxMessage = 1024

// DiskGone is the message for a guest that still runs although its disk has been removed.
const DiskGone = "the VM's disk has been removed from the node, so its state cannot be saved; copy what is needed from the guest, and replace the pod to start blank"

// PullStalled is the reason of the event and of the condition that say that a guest waits for the registry.
const PullStalled = "PullStalled"

// Report is what a pod is told of its VM.
type Report struct {
	State State
	// Reason is one word for why the VM is not ready.
	Reason  Reason
	Message string

	// Withheld is true if nothing is known yet, so that the pod's last status stands.
	Withheld bool
	// Live is true if the guest has resumed, and Running if its main container runs too.
	Live, Running bool
	// Serving is true if nothing but the state of its containers keeps the pod from being ready.
	Serving bool
	// Started is true if the main container has passed its startup probe.
	Started bool
	// Unsynced says why a woken guest's clock and random generator may not be right.
	Unsynced string
	// Stall says what the guest is waiting for, if the registry is slow to send a page.
	Stall string
	// Address is valid only while it is confirmed, or kept for a guest that sleeps.
	Address netip.Addr
	// Overdue is true if the guest is late to confirm its address.
	Overdue bool
	Sleep   Sleep

	Finished bool
	ExitCode uint8
	// Gone is true if a leaving pod has nothing left to wait for.
	Gone bool
}

// Sleep is the part of a Report about a VM that may sleep.
type Sleep struct {
	Allowed, Asleep bool
	// Reason and Message say what keeps the VM from waking.
	Reason  Reason
	Message string
}

// withoutHiddenWork removes from the facts the work that the pod does not wait for, and is not told of.
func withoutHiddenWork(want Want, f Facts) Facts {
	// A guest that fails to fall asleep is as healthy as before.
	f.GuestIdle = false
	f.GrowDue, f.RebootDue = false, false
	f.VerifyDue = false
	f.RemovalAsked = false
	f.Obsolete = false
	hidden := SetAside
	if want.Leaving() {
		f.NameLost = false
	} else {
		// Only a leaving pod waits for other nodes to know of its snapshot.
		f.Announced = true
		hidden = Announce
	}
	if f.Doing == hidden || f.Doing == Verify || f.Doing.Background() {
		f.Doing = Idle
	}
	return f
}

// Render derives the report.
func Render(want Want, f Facts) Report {
	f = withoutHiddenWork(want, f)
	step := Required(want, f)
	failing := step != Idle && f.Problem.Step == step
	r := Report{
		Live:  f.guestRuns(),
		Stall: Clean(f.Stall),
		Sleep: Sleep{Allowed: f.MaySleep || f.Asleep && f.Owned},
		Gone:  want.Leaving() && mayLeave(step, f),
	}
	switch {
	case want == Unknown, f.VM == Unseen && !failing:
		return Report{Withheld: true}
	case failing && f.Problem.Reason == StateDiscarded:
		r.finished(Facts{})
		return r
	case failing && f.Problem.Reason.Permanent():
		r.set(Failed, f.Problem.Reason, f.Problem.Message)
	case f.NoDisk && f.Owned && !want.Leaving():
		r.set(Failed, StateLost, DiskGone)
	case f.Stage == Finished && f.Owned:
		r.finished(f)
	case f.PastDeadline && !want.Leaving() && (!f.Owned || f.Stage == Saved && !f.Asleep):
		f.ExitCode, f.Interrupted = Killed, DeadlineExceeded
		r.finished(f)
	case terminating(want, f), f.PastDeadline && r.Live, want == Delete && (step == HoldTap || step == WakeUp || f.Doing == WakeUp):
		r.guest(f)
		r.set("", "Terminating", "")
		r.Overdue = false
	case want.Leaving() && (step == Discard || f.Stage == Discarded || !f.Owned):
		r.Reason = "Deleting"
	case want == Run && f.Owned && asleepOrWaking(step, f):
		r.sleeping(f, failing)
		if r.State == Ready {
			return r
		}
	case want == Run && step == Idle && r.Live && !f.RollingBack:
		r.guest(f)
	case want == Run && f.RollingBack:
		r.set(Creating, RollingBack, underway(step, f.Since))
	case want == Run && f.Stage == Saved:
		r.set(Creating, "Waking", underway(step, f.Since))
	case want == Run:
		r.set(Creating, Starting, underway(step, f.Since))
	case step == Idle && f.Doing == Idle:
		r.set(Hibernated, "Hibernated", "")
	default:
		r.set(Hibernating, "Hibernating", underway(step, f.Since))
	}
	if r.State != Failed {
		r.addAttempt(step, f, failing)
	}
	r.Message = Clean(r.Message)
	return r
}

func (r *Report) set(state State, reason Reason, message string) {
	r.State, r.Reason, r.Message = state, reason, message
}

// addAttempt says how far the step has come, and why it last failed.
func (r *Report) addAttempt(step Step, f Facts, failing bool) {
	if failing {
		r.Reason, r.Message = f.Problem.Reason, underway(step, f.Since)
	}
	if f.Progress != "" && f.Doing == step {
		r.Message += "; " + f.Progress
	}
	if failing {
		r.Message += "; retrying after: " + f.Problem.Message
	}
}

// mayLeave reports whether a leaving pod can be removed from the API server. While the pod exists, no
// replacement starts from the registry. So it stays until the registry is right, unless no retry can make it so.
func mayLeave(step Step, f Facts) bool {
	reason := f.Problem.Reason
	failing := step != Idle && f.Problem.Step == step
	hopeless := failing && ((step == Discard || step == Confirm) && reason != Cluster || reason == SnapshotConflict || reason.Permanent())
	return !f.Owned || f.VM == Absent && (hopeless || step == Idle && f.Doing == Idle)
}

func asleepOrWaking(step Step, f Facts) bool {
	waking := f.JustWoken && (f.Doing == WakeUp || step == Idle && !f.Answered())
	return f.Asleep && step != ReleaseTap || f.WakeOverdue || waking
}

func underway(step Step, since time.Time) string {
	if step == Idle {
		step = "finishing an earlier request"
	}
	return fmt.Sprintf("%s, since %s", step, stamp(since))
}

func stamp(t time.Time) string { return t.UTC().Format(time.RFC3339) }

func (r *Report) finished(f Facts) {
	r.Finished, r.ExitCode = true, f.ExitCode
	switch {
	case f.Interrupted == DeadlineExceeded:
		r.set(Failed, DeadlineExceeded, "the pod was active on the node for longer than its activeDeadlineSeconds")
	case f.Interrupted != "":
		r.set(Failed, f.Interrupted, f.Cause)
	case f.ExitCode == 0:
		r.Reason = "Completed"
	case f.Removed:
		r.set(Failed, Removed, "someone has removed the VM on its node, with torpor vm rm; replace the pod to start blank")
	default:
		r.set(Failed, "Error", fmt.Sprintf("the command ended with exit code %d, and restartPolicy does not restart it; only a new pod runs it again", f.ExitCode))
		if f.Cause != "" {
			r.Message += "; the guest said: " + f.Cause
		}
	}
}

// guest describes a guest that runs and is wanted.
func (r *Report) guest(f Facts) {
	r.State, r.Reason = Creating, Starting
	r.Running = f.FullOS || f.Agent.Command == guest.Running
	r.Started = r.Running && !f.Health.Starting
	if f.Address.Confirmed {
		r.Address = f.Address.Address
	}
	r.Unsynced = unsynced(f)
	r.Serving = f.Address.Confirmed && !f.NeedsIdentity && !f.StaleConfig
	initializer, initializing := f.firstUnready(Container.initializing)
	other, otherUnready := f.firstUnready(anyContainer)
	switch {
	case f.Rebooting:
		r.Reason, r.Message = Rebooting, underway(BeginReboot, f.Since)
		if f.Resizing {
			r.Reason = Resizing
		}
	case f.Settling && !f.Answered(), f.Agent.Ended():
		r.Withheld = true
	case f.NeedsIdentity:
		r.Message = underway("waiting for the copy to take on its own identity", f.Since)
	case !f.Address.Confirmed:
		r.awaitAddress(f)
	case f.Agent.Command == guest.BackingOff:
		r.Reason, r.Message = Container{ContainerStatus: f.Agent.ContainerStatus, Problem: f.PullProblem}.obstacle()
	case f.Agent.Command == guest.Exited:
		r.Reason, r.Message = NotReady, fmt.Sprintf("the first container has ended with exit code %d, and others still run", f.Agent.ExitCode)
	case f.AgentDue, f.Agent.Command == "" && !f.FullOS:
		r.Message = underway("waiting for the guest's agent", f.Since)
	case initializing && !r.Running:
		r.blameContainer(initializer)
	case f.ConfigProblem != "" && (!r.Running || f.StaleConfig):
		r.Reason, r.Message = MissingConfig, f.ConfigProblem
	case !r.Running && f.PullProblem.Reason != "":
		r.Reason, r.Message = f.PullProblem.Reason, f.PullProblem.Message
	case !r.Running && cannotSetUp(f.Agent.ContainerStatus):
		r.Reason, r.Message = MissingConfig, underway("waiting for the command to start", f.Since)
	case !r.Running:
		r.Message = underway("waiting for the command to start", f.Since)
	case f.StaleConfig:
		r.Message = underway("refreshing the guest's volumes", f.Since)
	case f.Health.Starting || f.Health.Unready:
		r.Reason, r.Message = NotReady, cmp.Or(f.Health.Problem, "waiting for the pod's probes to pass")
	case otherUnready:
		r.blameContainer(other)
	default:
		r.State, r.Reason = Ready, ""
	}
	if f.Agent.Problem != "" && r.State != Ready {
		r.Message += "; the guest says: " + f.Agent.Problem
	}
}

func unsynced(f Facts) string {
	if f.FullOS && f.Restored && f.Agent.Command == "" && !f.AgentDue {
		return "the guest has been woken, and runs no agent that would set its clock and reseed its random generator"
	}
	return Clean(f.Agent.Unset)
}

// sleeping describes a guest that was ready when it fell asleep, and has not answered since.
func (r *Report) sleeping(f Facts, failing bool) {
	r.State = Ready
	r.Live, r.Running, r.Started, r.Serving = true, true, true, true
	r.Address = f.SleepAddress
	r.Unsynced = unsynced(f)
	r.Sleep.Asleep = f.Asleep && f.VM == Absent
	if failing {
		r.Sleep.Reason = f.Problem.Reason
		r.Sleep.Message = Clean(fmt.Sprintf("%s; retrying after: %s", f.Problem.Step, f.Problem.Message))
	}
	if f.WakeOverdue || !f.SleepAddress.IsValid() {
		r.set(Creating, "Waking", underway(cmp.Or(f.Doing, WakeUp), f.Since))
	}
}

func (r *Report) awaitAddress(f Facts) {
	r.Reason, r.Overdue = AwaitingAddress, f.Wait.Warned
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
