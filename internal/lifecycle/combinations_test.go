package lifecycle

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"iter"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/netwatch"
	"github.com/torpor/torpor/test/testenv"
)

// toggle is one yes-or-no fact.
type toggle struct {
	name string
	set  func(*Facts, bool)
}

// toggles has every boolean of Facts, so that a new one cannot be forgotten, and whether the command has exited.
var toggles = func() []toggle {
	all := []toggle{{"Agent", func(f *Facts, on bool) {
		f.Agent.Command = ""
		if on {
			f.Agent.Command = guest.Exited
		}
	}}}
	for _, field := range reflect.VisibleFields(reflect.TypeFor[Facts]()) {
		if field.Type.Kind() == reflect.Bool {
			all = append(all, toggle{field.Name, func(f *Facts, on bool) { reflect.ValueOf(f).Elem().FieldByIndex(field.Index).SetBool(on) }})
		}
	}
	return all
}()

// situation fixes the facts on which Decide branches first. Within one, few enough others matter to try them all.
type situation struct {
	want          Want
	stage         Stage
	vm            Presence
	owned, asleep bool
}

func situations() (all []situation) {
	for want := Unknown; want <= Delete; want++ {
		for _, stage := range []Stage{None, Blank, Cold, Live, Saved, Parting, Finished, Discarded} {
			for vm := Unseen; vm <= Broken; vm++ {
				all = append(all, situation{want, stage, vm, false, false})
				if stage != None {
					all = append(all, situation{want, stage, vm, true, false})
				}
				if stage == Saved {
					all = append(all, situation{want, stage, vm, false, true}, situation{want, stage, vm, true, true})
				}
			}
		}
	}
	return all
}

func (s situation) fix(f *Facts) { f.Stage, f.VM, f.Owned, f.Asleep = s.stage, s.vm, s.owned, s.asleep }

// samples are seeded random facts.
var samples = func() (all []Facts) {
	random := rand.New(rand.NewPCG(1, 2))
	for n := range 768 {
		var f Facts
		// Samples with few true facts get past the early cases of Required.
		oneIn := 2 << (n % 3)
		for _, t := range toggles {
			t.set(&f, random.IntN(oneIn) == 0)
		}
		all = append(all, f)
	}
	return all
}()

// deciding returns the toggles that change the step in the situation.
func (s situation) deciding() (found []toggle) {
	for _, t := range toggles {
		if slices.ContainsFunc(samples, func(f Facts) bool {
			var steps [2]Step
			for n := range steps {
				t.set(&f, n == 1)
				s.fix(&f)
				steps[n] = Required(s.want, f)
			}
			return steps[0] != steps[1]
		}) {
			found = append(found, t)
		}
	}
	return found
}

// possible leaves out facts that contradict their own definitions.
func possible(f Facts) bool {
	return (!f.Local || !f.Unsure && !f.Damaged) && (!f.Unsure || !f.Damaged) && (!f.Sealed || !f.Touched) && (!f.Partial || !f.Sealed && !f.Touched) && (!f.Aside || !f.Registry)
}

// combinations yields every one of the given toggles. The facts that only Render reads take turns.
func (s situation) combinations(varied []toggle) iter.Seq[Facts] {
	return func(yield func(Facts) bool) {
		for n := range max(1<<len(varied), 1<<8) * 2 {
			bit := func(of, place int) bool { return of>>place&1 == 1 }
			// An odd factor gives each combination other ones of these at its next turn.
			others := n * 2654435761 >> 7
			f := Facts{Used: bit(others, 0)}
			f.Registry, f.Expired, f.SleepAddress = bit(others, 1), bit(others, 2), address
			f.Address = netwatch.Evidence{Address: address, Confirmed: bit(others, 3)}
			if bit(others, 4) {
				f.Local, f.Pushed = true, f.Registry && bit(others, 5)
			}
			for place, t := range varied {
				t.set(&f, bit(n, place))
			}
			s.fix(&f)
			if f.Agent.Command == "" && bit(others, 6) {
				f.Agent.Command = guest.Running
			}
			if f.Asleep {
				f.Address = netwatch.Evidence{}
			} else if bit(others, 7) {
				f = failing(f, Required(s.want, f), Registry)
			}
			if possible(f) && !yield(f) {
				return
			}
		}
	}
}

// factsThatDecideReads goes by the source.
func factsThatDecideReads(t *testing.T) (names []string) {
	ast.Inspect(testenv.Value(parser.ParseFile(token.NewFileSet(), "decide.go", nil, 0))(t), func(node ast.Node) bool {
		if selector, is := node.(*ast.SelectorExpr); is {
			if _, isFact := reflect.TypeFor[Facts]().FieldByName(selector.Sel.Name); isFact && types.ExprString(selector.X) == "f" {
				names = append(names, selector.Sel.Name)
			}
		}
		return true
	})
	return names
}

func TestPromisesHoldForEveryCombinationOfFacts(t *testing.T) {
	varied := map[string]bool{"Stage": true, "VM": true, "Owned": true, "Asleep": true, "ControllerUnchecked": true}
	// TestBackgroundStepsGiveWayToEveryRequiredOne varies these.
	for _, name := range []string{"Postponed", "ForkDue", "WriteDue", "PullCheckDue", "LeaseCheckDue", "TagCheckDue", "CheckpointWaits", "RollbackCheckDue"} {
		varied[name] = true
	}
	for _, s := range situations() {
		// TestAQuestionAboutTheControllerOnlyPostponesAStep varies this one, which would double the combinations.
		deciding := slices.DeleteFunc(s.deciding(), func(one toggle) bool { return one.name == "ControllerUnchecked" })
		for _, one := range deciding {
			varied[one.name] = true
		}
		for f := range s.combinations(deciding) {
			if broken := brokenPromise(s.want, f); broken != "" {
				t.Fatalf("%s: want %d, facts %+v, step %q, report %+v", broken, s.want, f, Decide(s.want, f), Render(s.want, f))
			}
		}
	}
	for _, name := range factsThatDecideReads(t) {
		if !varied[name] {
			t.Errorf("Decide reads %s, which this test does not vary", name)
		}
	}
}

func TestAQuestionAboutTheControllerOnlyPostponesAStep(t *testing.T) {
	asked := 0
	for _, s := range situations() {
		for _, f := range samples[:64] {
			s.fix(&f)
			f.ControllerUnchecked = false
			otherwise := Required(s.want, f)
			f.ControllerUnchecked = true
			switch step := Required(s.want, f); {
			case step == CheckController && f.Owned && (s.want == Keep || s.want == Release):
				asked++
			case step != otherwise:
				t.Fatalf("%q is taken in place of %q: want %d, facts %+v", step, otherwise, s.want, f)
			}
		}
	}
	if asked == 0 {
		t.Error("the node never asks")
	}
}

func TestBackgroundStepsGiveWayToEveryRequiredOne(t *testing.T) {
	for _, s := range situations() {
		for _, f := range samples[:64] {
			s.fix(&f)
			required, due := Required(s.want, f), f.ForkDue || f.WriteDue || f.PullCheckDue || f.LeaseCheckDue || f.TagCheckDue
			due = due || f.CheckpointWaits || f.RollbackCheckDue && (s.want == Run || s.want == Hibernate)
			if step := Decide(s.want, f); required.Background() || required != Idle && step != required {
				t.Fatalf("%q is taken in place of %q: want %d, facts %+v", step, required, s.want, f)
			}
			f.Postponed = required
			if step := Decide(s.want, f); step.Background() != due || !due && step != Idle {
				t.Fatalf("%q is taken while %q waits out its back-off: want %d, facts %+v", step, required, s.want, f)
			}
		}
	}
}

func TestHealthyIsExactlyWhatIsReportedAsReady(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for range 20_000 {
		f := healthy
		f.VM = []Presence{Running, Running, Silent, Paused}[random.IntN(4)]
		f.Agent.Command = []guest.CommandState{guest.Running, guest.Running, "", guest.Starting, guest.BackingOff, guest.Exited}[random.IntN(6)]
		for _, fact := range []*bool{
			&f.FullOS, &f.AgentDue, &f.NeedsIdentity, &f.StaleConfig, &f.Settling, &f.NoDisk, &f.NoTap, &f.Address.Confirmed,
			&f.Health.Starting, &f.Health.Unready, &f.Health.Pending, &f.PastDeadline,
		} {
			*fact = *fact != (random.IntN(6) == 0)
		}
		if random.IntN(2) == 0 {
			role := []guest.Role{guest.Init, guest.Sidecar, guest.Ordinary, guest.Ephemeral}[random.IntN(4)]
			state := []guest.CommandState{guest.Running, guest.Running, "", guest.Starting, guest.BackingOff, guest.Exited}[random.IntN(6)]
			f.Others = []Container{containerIn("other", role, state, uint8(random.IntN(2)))}
			f.Others[0].Health.Unready = random.IntN(4) == 0
		}
		// The agent of a full-OS guest is only ever silent or running.
		if f.FullOS && f.Agent.Command != "" {
			f.Agent.Command = guest.Running
		}
		if report := Render(Run, f); f.Healthy() != (report.State == Ready) {
			t.Fatalf("healthy: %t, with the facts %+v and the report %+v", f.Healthy(), f, report)
		}
	}
}

func brokenPromise(want Want, f Facts) string {
	step, report := Required(want, f), Render(want, f)
	// A copy may go if there is no state, if someone has discarded that, or if it has just been verified elsewhere.
	permitted := !f.Used || f.StateDiscarded || f.Verified
	// No pod waits for these.
	unseen := step == Remove || step == SetAside
	bare := with(f, func(f *Facts) { f.Expired, f.Problem, f.Address = false, Problem{}, netwatch.Evidence{} })
	hibernated := f.Stage == Saved && !f.Asleep
	// The pod of this VM has been deleted, whatever it wants now, and has had its last snapshot.
	parted := f.Stage == Parting && f.ArchiveDone
	for _, promise := range []struct {
		name   string
		broken bool
	}{
		{"nothing that is reported decides", step != Required(want, bare)},
		{"unknown is not absent", f.VM == Unseen && step != Adopt},
		{"one hypervisor at a time", f.VM != Absent && (step == Boot || step == Clone || step == Archive || step == Restore || step == Erase || step == Pull || step == Push)},
		{"only a pod's own VM is discarded", (step == Discard || step == Verify) && !f.Owned},
		{"only a leaving pod's state is discarded", (step == Discard && f.Used || step == Verify) && !want.Leaving() && !parted},
		{"a last snapshot is pushed once", step == Archive && f.ArchiveDone},
		{"an eviction discards no VM that has files", step == Discard && want == Keep && !permitted && f.Stage != Finished && (f.Stage != Parting || !f.ArchiveDone) && (f.Stage != Saved || f.hasFiles())},
		{"a snapshot's files go only through Verify", step == Discard && hibernated && !permitted && f.hasFiles()},
		{"only what is elsewhere too is verified", step == Verify && (!hibernated || !f.Pushed && !f.Outdated)},
		{"outdated state is never pushed or announced", f.Outdated && (step == Push || step == Announce) && want != Run},
		{"nothing boots blank over a snapshot", f.Stage == Saved && (step == Boot || step == Build || step == Clone)},
		{"old memory never meets a newer disk", f.Stage != Saved && (step == Restore || step == Pull)},
		{"files that were written to are not woken unchecked", step == Restore && f.Touched},
		{"a guest runs only once that is recorded", step == Resume && f.Stage != Live},
		{"a guest with no disk is not put to sleep", step == FallAsleep && f.NoDisk},
		{"ready needs evidence", report.State == Ready && (want != Run || !f.Address.Confirmed && !f.Asleep || !report.Live || report.Message != "")},
		{"an address is shown only when confirmed", report.Address.IsValid() && !f.Address.Confirmed && !f.Asleep},
		{"hibernated is saved everywhere", report.State == Hibernated && f.Stage != Saved && f.Stage != None && f.Owned},
		{"hibernated is not live", report.State == Hibernated && (report.Live || f.VM != Absent || f.Registry && !f.Pushed && f.Local && !f.Outdated)},
		{"only a deadline or a lost disk fails a VM that can retry", report.State == Failed && !f.Expired && !f.PastDeadline && !f.NoDisk},
		{"nothing starts for a pod that is past its deadline", f.PastDeadline && !want.Leaving() && slices.Contains([]Step{Claim, Build, Clone, Boot, Restore}, step)},
		{"a pod waits for its hypervisor to end", report.Gone && f.Owned && f.VM != Absent},
		{"a pod waits for the registry to be right", report.Gone && f.Owned && step != Idle && step != Discard && step != Confirm && step != Verify && !unseen},
		{"an unread snapshot is not an absent one", f.Stage == Saved && f.Unsure && f.Used && !f.Pushed && (step == Discard && !f.Asleep && !permitted || step == Pull)},
		{"a sleep is never published or inherited", f.Asleep && f.Owned && (step == Push || step == Announce || Inheritable(want, f))},
		{"only a delete discards a sleeper", f.Asleep && step == Discard && want != Delete},
		{"a wake from sleep has the tap", step == WakeUp && (!f.TapHeld || f.VM != Absent || !f.Local)},
		{"a policy is followed before a VM goes", step == Discard && f.Archive && !f.ArchiveDone && f.Used && (f.Stage == Parting || want == Delete && f.Stage == Live && f.VM != Absent && !f.exited() && !f.NoDisk)},
		{"volumes change hands only without a hypervisor", (step == Attach || step == Detach) && f.VM != Absent},
		{"no guest wakes without its volumes", f.VolumesMissing && (step == Restore || step == WakeUp || step == Boot && !want.Leaving())},
		{"a sleeper keeps its volumes", step == Detach && f.Asleep},
		{"a VM is erased only once it has no volume", step == Erase && f.VolumesHeld},
		{"hibernated has its volumes in the registry", report.State == Hibernated && f.Owned && f.Stage == Saved && want == Hibernate && (f.VolumesHeld || f.VolumesUnpushed)},
		{"only what the registry has is rolled back", step == RollBack && (f.VM != Absent || !hibernated || f.Outdated || f.Registry && !f.Pushed || f.VolumesUnpushed)},
		{"no guest wakes while it is to go back", (f.RollingBack || f.RollbackAsked) && want == Run && step == Restore},
		{"memory is given up only on request", step == DropMemory && (!f.DiskOnly || want != Run || f.Partial)},
		{"a checkpoint is of a whole VM that has its name", Checkpointable(want, f) && (f.Partial || f.Outdated || !f.Owned)},
		{"no running guest is handed over", Inheritable(want, f) && f.VM != Absent},
	} {
		if promise.broken {
			return promise.name
		}
	}
	return ""
}
