package lifecycle

import (
	"net/netip"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/guest/probe"
	"github.com/torpor/torpor/netwatch"
)

var (
	address = netip.MustParseAddr("10.0.0.7")
	noon    = time.Date(2030, 1, 2, 12, 0, 0, 0, time.UTC)

	healthy = Facts{
		Stage: Live, VM: Running, Owned: true, Used: true, Since: noon, SnapshotFacts: SnapshotFacts{Registry: true},
		GuestFacts: GuestFacts{Address: netwatch.Evidence{Address: address, Confirmed: true}, Agent: guest.Status{ContainerStatus: guest.ContainerStatus{Command: guest.Running}}},
	}
	late = with(healthy, func(f *Facts) {
		f.Address.Confirmed, f.Agent.Command, f.Wait = false, guest.Starting, Wait{Since: noon, Warned: true}
	})
	expired    = with(late, func(f *Facts) { f.Expired = true })
	unpushed   = Facts{Stage: Saved, VM: Absent, Owned: true, Used: true, SnapshotFacts: SnapshotFacts{Registry: true, Local: true}}
	hibernated = with(unpushed, func(f *Facts) { f.Pushed, f.Announced = true, true })
	remote     = with(hibernated, func(f *Facts) { f.Local = false })
	asleep     = with(unpushed, func(f *Facts) { f.MaySleep, f.Asleep, f.TapHeld, f.SleepAddress = true, true, true, address })
	called     = with(asleep, func(f *Facts) { f.Demanded = true })
	localAll   = with(unpushed, func(f *Facts) { f.Registry, f.Sealed = false, true })
)

func with(f Facts, change func(*Facts)) Facts {
	change(&f)
	return f
}

func failing(f Facts, step Step, reason Reason) Facts {
	f.Problem = Problem{Step: step, Reason: reason, Message: "it broke"}
	return f
}

func TestDecideAndRender(t *testing.T) {
	for name, c := range map[string]struct {
		want  Want
		facts Facts
		step  Step
		state State
		says  string
	}{
		"a boot waits for its volumes":                        {Run, Facts{Stage: Cold, VM: Absent, Owned: true, VolumeFacts: VolumeFacts{VolumesMissing: true}}, Attach, Creating, "volumes"},
		"so does a wake":                                      {Run, with(hibernated, func(f *Facts) { f.VolumesMissing = true }), Attach, Creating, "volumes"},
		"a saved VM lets go of its volumes":                   {Hibernate, with(unpushed, func(f *Facts) { f.VolumesHeld = true }), Detach, Hibernating, "volumes"},
		"and waits for their push":                            {Hibernate, with(hibernated, func(f *Facts) { f.VolumesUnpushed = true }), PushVolumes, Hibernating, "volumes"},
		"but a wake does not":                                 {Run, with(hibernated, func(f *Facts) { f.VolumesUnpushed = true }), Restore, Creating, "waking"},
		"a disk grows unseen":                                 {Run, with(healthy, func(f *Facts) { f.GrowDue = true }), Grow, Ready, ""},
		"a resize may ask for a boot":                         {Run, with(healthy, func(f *Facts) { f.RebootDue = true }), BeginReboot, Ready, ""},
		"and then the end of the containers is not the pod's": {Run, with(healthy, func(f *Facts) { f.Rebooting, f.Agent.Command = true, guest.Exited }), Reboot, Creating, "to boot the VM again"},
		"a new pod first looks for state":                     {Run, Facts{VM: Absent}, Claim, Creating, "saved state"},
		"a healthy guest":                                     {Run, healthy, Idle, Ready, ""},
		"a late lease is a wait":                              {Run, late, Idle, Creating, "address 10.0.0.7, since 2030-01-02T12:00:00Z"},
		"a deadline changes only the report":                  {Run, expired, Idle, Failed, "clears by itself"},
		"confirmation lifts a deadline":                       {Run, with(healthy, func(f *Facts) { f.Expired = true }), Idle, Ready, ""},
		"a late lease never blocks hibernation":               {Hibernate, late, Save, Hibernating, "saving"},
		"nor does failed":                                     {Hibernate, expired, Save, Hibernating, "saving"},
		"failed never blocks deletion":                        {Delete, expired, Discard, "", ""},
		"silence is not death":                                {Run, with(healthy, func(f *Facts) { f.VM = Silent }), Idle, Ready, ""},
		"a dead hypervisor is not ready":                      {Run, with(healthy, func(f *Facts) { f.VM = Absent }), Recover, Creating, "restarting"},
		"a guest left paused runs again":                      {Run, with(healthy, func(f *Facts) { f.VM = Paused }), Resume, Creating, "letting"},
		"a saved guest is stopped, even to wake":              {Run, with(unpushed, func(f *Facts) { f.VM = Paused }), Stop, Creating, "stopping"},
		"saved is not hibernated until pushed":                {Hibernate, unpushed, Push, Hibernating, "safe on the node"},
		"a registry error is a retry":                         {Hibernate, failing(unpushed, Push, Registry), Push, Hibernating, "retrying after: it broke"},
		"a wake does not wait for the push":                   {Run, failing(unpushed, Push, Registry), Restore, Creating, "waking"},
		"pushed":                                              {Hibernate, hibernated, Idle, Hibernated, ""},
		"no registry":                                         {Hibernate, localAll, Idle, Hibernated, ""},
		"a local snapshot is indexed":                         {Hibernate, with(localAll, func(f *Facts) { f.Sealed = false }), Index, Hibernating, "checking"},
		"but no wake waits for that":                          {Run, with(localAll, func(f *Facts) { f.Sealed = false }), Restore, Creating, "waking"},
		"files that were written to are checked":              {Run, with(hibernated, func(f *Facts) { f.Touched = true }), Index, Creating, "checking"},
		"progress comes before the last error":                {Hibernate, with(failing(unpushed, Push, Registry), func(f *Facts) { f.Doing, f.Progress = Push, "half" }), Push, Hibernating, "; half; retrying"},
		"a removed snapshot with no pod is let go":            {Keep, with(remote, func(f *Facts) { f.Pushed, f.Disowned = false, true }), Discard, "", ""},
		"a damaged only copy outlasts its pod":                {Release, with(unpushed, func(f *Facts) { f.Local, f.Damaged = false, true }), Idle, Hibernated, ""},
		"a wake under way is not hibernated":                  {Hibernate, with(hibernated, func(f *Facts) { f.Doing = Restore }), Idle, Hibernating, "earlier request"},
		"a save under way is not ready":                       {Run, with(healthy, func(f *Facts) { f.Doing = Save }), Idle, Creating, "earlier request"},
		"born hibernated with a snapshot":                     {Hibernate, remote, Idle, Hibernated, ""},
		"born hibernated without one":                         {Hibernate, Facts{Stage: Cold, VM: Absent, Owned: true}, Boot, Hibernating, "booting"},
		"no local copy":                                       {Run, remote, Pull, Creating, "pulling"},
		"lost state is failed, and looked for":                {Run, failing(remote, Pull, StateLost), Pull, Failed, "it broke"},
		"an eviction hibernates":                              {Keep, healthy, Save, Hibernating, "saving"},
		"a pod deleted mid-hibernate finishes it":             {Release, healthy, Save, Hibernating, "saving"},
		"and pushes":                                          {Delete, unpushed, Push, Hibernating, "pushing"},
		"and waits until the tag is seen":                     {Release, hibernated, Confirm, Hibernating, "checking"},
		"but not while its spare copy is verified":            {Release, with(hibernated, func(f *Facts) { f.Confirmed, f.VerifyDue = true, true }), Verify, Hibernated, ""},
		"one with no files here just leaves":                  {Release, with(remote, func(f *Facts) { f.Confirmed = true }), Discard, "", ""},
		"without a registry it stays":                         {Release, with(localAll, func(f *Facts) { f.Surplus, f.VerifyDue = true, true }), Idle, Hibernated, ""},
		"an outdated copy is not pushed":                      {Keep, with(unpushed, func(f *Facts) { f.Outdated = true }), Idle, Hibernated, ""},
		"a policy saves a deleted guest unasked":              {Delete, with(healthy, func(f *Facts) { f.Archive, f.Grace = true, true }), Save, Hibernating, "saving"},
		"and pushes that, also without its pod":               {Keep, with(unpushed, func(f *Facts) { f.Stage = Parting }), Archive, Hibernating, "last snapshot"},
		"unless it is withdrawn":                              {Delete, with(unpushed, func(f *Facts) { f.Stage = Parting }), Discard, "", ""},
		"a copy is not ready as its original":                 {Run, with(healthy, func(f *Facts) { f.NeedsIdentity = true }), Idle, Creating, "identity"},
		"an idle guest falls asleep unseen":                   {Run, with(healthy, func(f *Facts) { f.GuestIdle = true }), FallAsleep, Ready, ""},
		"or fails to":                                         {Run, failing(with(healthy, func(f *Facts) { f.GuestIdle = true }), FallAsleep, Storage), FallAsleep, Ready, ""},
		"a sleeper is not pushed":                             {Run, asleep, Idle, Ready, ""},
		"its port is held before it wakes":                    {Run, with(called, func(f *Facts) { f.TapHeld = false }), HoldTap, Ready, ""},
		"it wakes without the cluster":                        {Unknown, called, WakeUp, "", ""},
		"and is not left paused":                              {Unknown, with(healthy, func(f *Facts) { f.MaySleep, f.VM = true, Paused }), Resume, "", ""},
		"a wake may fail for a moment":                        {Run, failing(called, WakeUp, HostMemory), WakeUp, Ready, ""},
		"but not for long":                                    {Run, with(failing(called, WakeUp, HostMemory), func(f *Facts) { f.WakeOverdue = true }), WakeUp, Creating, "it broke"},
		"a sleeper hibernates as it is":                       {Hibernate, called, ReleaseTap, Hibernating, "tap"},
		"a deleted one leaves no snapshot":                    {Delete, asleep, Discard, "", ""},
		"and is woken for its signal":                         {Delete, with(asleep, func(f *Facts) { f.Grace = true }), WakeUp, "", ""},
		"a verified spare copy goes":                          {Release, with(hibernated, func(f *Facts) { f.Confirmed, f.Verified = true, true }), Discard, "", ""},
		"a VM discarded elsewhere goes":                       {Keep, with(hibernated, func(f *Facts) { f.StateDiscarded = true }), Discard, "", ""},
		"a last snapshot goes once it is pushed":              {Keep, with(unpushed, func(f *Facts) { f.Stage, f.ArchiveDone = Parting, true }), Discard, "", ""},
		"also if its pod has come back":                       {Run, with(unpushed, func(f *Facts) { f.Stage, f.ArchiveDone = Parting, true }), Discard, Creating, "giving up"},
		"a guest goes once its last snapshot is given up":     {Delete, with(healthy, func(f *Facts) { f.Archive, f.ArchiveDone = true, true }), Discard, "", ""},
		"an unused VM that no longer fits starts over":        {Run, Facts{Stage: Cold, VM: Absent, Owned: true, Obsolete: true}, Discard, Creating, "booting"},
		"a VM that has state never does":                      {Run, with(healthy, func(f *Facts) { f.Obsolete = true }), Idle, Ready, ""},
		"an administrator's removal comes first":              {Run, with(healthy, func(f *Facts) { f.RemovalAsked = true }), Remove, Ready, ""},
		"a VM that has lost its name is set aside":            {Run, with(unpushed, func(f *Facts) { f.NameLost = true }), SetAside, Creating, "setting aside"},
		"a leaving pod does not wait for that":                {Keep, with(unpushed, func(f *Facts) { f.NameLost, f.Outdated = true, true }), SetAside, Hibernated, ""},
		"a VM that is deleted is not set aside first":         {Delete, Facts{Stage: Cold, VM: Absent, Owned: true, Used: true, OwnershipFacts: OwnershipFacts{NameLost: true}}, Discard, "", ""},
		"a parent stays ready while it is captured":           {Run, with(healthy, func(f *Facts) { f.ForkDue, f.Doing = true, CaptureForFork }), CaptureForFork, Ready, ""},
		"a guest whose memory the host needs is saved":        {Run, with(healthy, func(f *Facts) { f.MemoryNeeded = true }), Save, Creating, "saving"},
		"grown memory is written while the guest runs":        {Run, with(healthy, func(f *Facts) { f.WriteDue = true }), WriteMemory, Ready, ""},
		"a fork waits for its parent's own steps":             {Hibernate, with(healthy, func(f *Facts) { f.ForkDue = true }), Save, Hibernating, "saving"},
		"a fork does not wait out a back-off":                 {Hibernate, with(failing(unpushed, Push, Registry), func(f *Facts) { f.ForkDue, f.Postponed = true, Push }), CaptureForFork, Hibernating, "it broke"},
		"a hibernated VM's tag is checked unseen":             {Hibernate, with(hibernated, func(f *Facts) { f.TagCheckDue, f.Doing = true, CheckTag }), CheckTag, Hibernated, ""},
		"the Lease is checked before the tag":                 {Keep, with(hibernated, func(f *Facts) { f.TagCheckDue, f.LeaseCheckDue = true, true }), CheckLease, Hibernated, ""},
		"a failing probe":                                     {Run, with(healthy, func(f *Facts) { f.Health = probe.Verdict{Unready: true, Problem: "503"} }), Idle, Creating, "503"},
		"a system needs no agent":                             {Run, with(healthy, func(f *Facts) { f.FullOS, f.Agent = true, guest.Status{} }), Idle, Ready, ""},
		"but waits for one it had":                            {Run, with(healthy, func(f *Facts) { f.FullOS, f.Agent, f.AgentDue = true, guest.Status{}, true }), Idle, Creating, "agent"},
		"stale files are not ready":                           {Run, with(healthy, func(f *Facts) { f.StaleConfig = true }), Idle, Creating, "volumes"},
		"a lost Secret harms no one":                          {Run, with(healthy, func(f *Facts) { f.ConfigProblem = "a Secret" }), Idle, Ready, ""},
		"a deleted guest gets time":                           {Delete, with(healthy, func(f *Facts) { f.Grace = true }), Idle, "", ""},
		"until it has ended":                                  {Delete, with(healthy, func(f *Facts) { f.Grace, f.Agent.Command = true, guest.Exited }), Discard, "", ""},
		"the last output comes first":                         {Run, with(healthy, func(f *Facts) { f.Draining, f.Agent.Command = true, guest.Exited }), Idle, Creating, ""},
		"a crashing command":                                  {Run, with(healthy, func(f *Facts) { f.Agent.Command, f.Agent.ExitCode = guest.BackingOff, 9 }), Idle, Creating, "exit code 9"},
		"a command that ended well is not failed":             {Run, Facts{Stage: Finished, VM: Absent, Owned: true}, Idle, "", ""},
		"a command that ended badly stays that way":           {Hibernate, Facts{Stage: Finished, VM: Absent, Owned: true, ExitCode: 2, Cause: "no such file"}, Idle, Failed, "no such file"},
	} {
		step, report := Decide(c.want, c.facts), Render(c.want, c.facts)
		if step != c.step || report.State != c.state || !strings.Contains(report.Message, c.says) || (c.says == "") != (report.Message == "") {
			t.Errorf("%s: step %q, state %q, message %q", name, step, report.State, report.Message)
		}
	}
}

func TestAContainerThatTheGuestCannotSetUpHasAKubeletsReason(t *testing.T) {
	blocked := with(healthy, func(f *Facts) { f.Agent.Command, f.Agent.Problem = guest.Starting, "its subPath: read-only" })
	alone := []Container{{ContainerStatus: blocked.Agent.ContainerStatus}}
	if got := RenderContainers(Render(Run, blocked), alone)[0]; got.Reason != MissingConfig || !strings.Contains(got.Message, "subPath") {
		t.Errorf("it waits with %+v", got)
	}
}

func TestAGuestTakenBackIsNotDoubtedAtOnce(t *testing.T) {
	unheard := with(healthy, func(f *Facts) { f.Settling, f.Address, f.Agent = true, netwatch.Evidence{}, guest.Status{} })
	if !Render(Run, unheard).Withheld || Render(Hibernate, unheard).Withheld {
		t.Error("only a guest that should run gets time to answer")
	}
}

func TestAGuestsTextStaysOneShortLine(t *testing.T) {
	f := with(late, func(f *Facts) { f.Agent.Problem = "a\nlevel=ERROR \x1b[2J\xff" + strings.Repeat("é", 9000) })
	message := Render(Run, f).Message
	if strings.ContainsAny(message, "\n\x1b") || !utf8.ValidString(message) || utf8.RuneCountInString(message) != maxMessage {
		t.Errorf("%.300q", message)
	}
}
