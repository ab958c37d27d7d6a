package lifecycle

import (
	"testing"
	"time"

	"github.com/torpor/torpor/internal/guest"
)

func TestStandingOf(t *testing.T) {
	for name, c := range map[string]struct {
		facts LeaseFacts
		want  Standing
	}{
		"no entry":                                  {LeaseFacts{IsNewest: true}, Unrecorded},
		"the holder":                                {LeaseFacts{Recorded: true, Holds: true, IsNewest: true}, Holder},
		"a former holder at the newest snapshot":    {LeaseFacts{Recorded: true, Listed: true, IsNewest: true, WasContinued: true}, Spare},
		"a snapshot that the VM went on from":       {LeaseFacts{Recorded: true, Listed: true, WasContinued: true}, Ancestor},
		"state that a pod went on without":          {LeaseFacts{Recorded: true, Listed: true, PushedSameVM: true}, Superseded},
		"a copy of a VM that has been discarded":    {LeaseFacts{Recorded: true, Listed: true, ListedDiscarded: true, WasContinued: true}, GivenUp},
		"a discard does not cover an unlisted copy": {LeaseFacts{Recorded: true, Discarded: true, PushedSameVM: true}, Superseded},
		"a guest that ran on after a lost Lease":    {LeaseFacts{Recorded: true, Descends: true}, Unrecorded},
		"a pushed copy that no Lease has listed":    {LeaseFacts{Recorded: true, PushedSameVM: true}, Ancestor},
		"an unpushed copy that no Lease has listed": {LeaseFacts{Recorded: true}, Superseded},
	} {
		if got := StandingOf(c.facts); got != c.want {
			t.Errorf("%s: standing %d, want %d", name, got, c.want)
		}
	}
}

func TestRetain(t *testing.T) {
	for name, c := range map[string]struct {
		facts CopyFacts
		want  Retention
	}{
		"no guest has run":                        {CopyFacts{}, RemoveFreely},
		"a running guest":                         {CopyFacts{Used: true, InRegistry: true, RunsElsewhere: true}, KeepActive},
		"a running guest that is given up":        {CopyFacts{Used: true, GivenUp: true}, RemoveFreely},
		"an only copy":                            {CopyFacts{Used: true, Hibernated: true, HasFiles: true}, KeepOnlyCopy},
		"a pushed copy is read first":             {CopyFacts{Used: true, Hibernated: true, HasFiles: true, InRegistry: true}, RemoveIfVerified},
		"another node has verified and woken it":  {CopyFacts{Used: true, Hibernated: true, HasFiles: true, RunsElsewhere: true}, RemoveFreely},
		"a record without files has none to lose": {CopyFacts{Used: true, Hibernated: true}, RemoveFreely},
	} {
		if got := Retain(c.facts); got != c.want {
			t.Errorf("%s: retention %d, want %d", name, got, c.want)
		}
	}
}

func TestSurplus(t *testing.T) {
	for name, c := range map[string]struct {
		want             Want
		standing         Standing
		unclaimed, limit time.Duration
		surplus          bool
	}{
		"a kept VM within its time": {Keep, Holder, time.Minute, time.Hour, false},
		"a kept VM past its time":   {Keep, Holder, 2 * time.Hour, time.Hour, true},
		"no limit":                  {Keep, Spare, 1000 * time.Hour, 0, false},
		"a VM that has moved on":    {Keep, Ancestor, 0, 0, true},
		"a released VM":             {Release, Holder, 0, 0, true},
	} {
		if got := Surplus(c.want, c.standing, c.unclaimed, c.limit); got != c.surplus {
			t.Errorf("%s: surplus is %t", name, got)
		}
	}
}

func TestChecksFor(t *testing.T) {
	for name, c := range map[string]struct {
		want     Want
		facts    Facts
		standing Standing
		mayRun   bool
		checks   Checks
	}{
		"a running holder":              {Run, healthy, Holder, true, Checks{Pull: true}},
		"a guest with no known entry":   {Run, healthy, Unrecorded, false, Checks{Pull: true, Lease: true}},
		"a sleeping VM has no tag":      {Run, with(asleep, func(f *Facts) { f.Pushed = true }), Holder, true, Checks{Pull: true}},
		"a hibernated holder":           {Hibernate, hibernated, Holder, false, Checks{Pull: true, Tag: true}},
		"a kept VM":                     {Keep, hibernated, Holder, false, Checks{Pull: true, Lease: true, Tag: true, Unclaimed: true}},
		"a VM set aside is in no Lease": {Keep, with(unpushed, func(f *Facts) { f.Aside = true }), Unrecorded, true, Checks{Pull: true, Unclaimed: true}},
		"a pod that has not been heard": {Unknown, hibernated, Unrecorded, false, Checks{}},
	} {
		if got := ChecksFor(c.want, c.facts, c.standing, c.mayRun); got != c.checks {
			t.Errorf("%s: %+v, want %+v", name, got, c.checks)
		}
	}
}

func TestServed(t *testing.T) {
	kept, replacement, refused := Candidate{Want: Keep}, Candidate{Want: Run}, Candidate{Want: Run, Refused: true}
	for name, c := range map[string]struct {
		pods   []Candidate
		owner  int
		facts  Facts
		served int
	}{
		"the first pod gets a free name":           {[]Candidate{replacement, replacement}, Nobody, Facts{}, 0},
		"a leaving pod gets none":                  {[]Candidate{kept}, Nobody, Facts{}, Nobody},
		"a refused pod lets the next one try":      {[]Candidate{refused, replacement}, Nobody, Facts{}, 1},
		"an owner that stays keeps its VM":         {[]Candidate{replacement, {Want: Hibernate}}, 1, hibernated, 1},
		"a running guest is saved first":           {[]Candidate{kept, replacement}, 0, healthy, 0},
		"a replacement need not wait for the push": {[]Candidate{kept, replacement}, 0, unpushed, 1},
		"a refused replacement does":               {[]Candidate{kept, refused}, 0, unpushed, 0},
		"and then tries again":                     {[]Candidate{kept, refused}, 0, hibernated, 1},
		"an invalid pod inherits nothing":          {[]Candidate{kept, {Want: Run, Invalid: true}}, 0, hibernated, 0},
		"a VM without its name is set aside first": {[]Candidate{kept, replacement}, 0, with(unpushed, func(f *Facts) { f.NameLost = true }), 0},
		"a discarded VM is erased first":           {[]Candidate{kept, replacement}, 0, with(hibernated, func(f *Facts) { f.StateDiscarded = true }), 0},
	} {
		if got := Served(c.pods, c.owner, c.facts); got != c.served {
			t.Errorf("%s: pod %d is served, want %d", name, got, c.served)
		}
	}
}

func TestForkable(t *testing.T) {
	for name, c := range map[string]struct {
		want     Want
		facts    Facts
		forkable bool
	}{
		"a healthy guest":             {Run, healthy, true},
		"one that is not ready":       {Run, late, false},
		"one that is to hibernate":    {Hibernate, healthy, false},
		"one that has just woken":     {Run, with(late, func(f *Facts) { f.JustWoken = true }), true},
		"one that cannot be resumed":  {Run, with(late, func(f *Facts) { f.JustWoken, f.VM = true, Paused }), false},
		"a sleeping VM":               {Run, asleep, true},
		"a snapshot in the registry":  {Hibernate, remote, true},
		"a snapshot that is lost":     {Hibernate, with(remote, func(f *Facts) { f.Pushed = false }), false},
		"a VM whose pod is not known": {Unknown, hibernated, false},
	} {
		if got := Forkable(c.want, c.facts); got != c.forkable {
			t.Errorf("%s: forkable is %t", name, got)
		}
	}
}

func TestAfterExit(t *testing.T) {
	const poweredOff, rebooted = "[1.0] reboot: Power down\n", "[1.0] reboot: Restarting system\n"
	for name, c := range map[string]struct {
		want  Want
		facts ExitFacts
		stage Stage
		code  uint8
		retry Step
	}{
		"a crash is restarted":                {Run, ExitFacts{}, Cold, Killed, Boot},
		"unless the policy forbids it":        {Run, ExitFacts{Policy: guest.Never}, Finished, Killed, Boot},
		"a guest that never ran keeps memory": {Run, ExitFacts{SnapshotWhole: true, Policy: guest.Never}, Saved, 0, Restore},
		"powering off is a success":           {Run, ExitFacts{Console: poweredOff, Policy: guest.OnFailure}, Finished, 0, Idle},
		"except after a failed probe":         {Run, ExitFacts{Console: poweredOff, FailedProbe: true, Policy: guest.OnFailure}, Cold, Killed, Boot},
		"a reboot is always followed":         {Run, ExitFacts{Console: rebooted, Policy: guest.Never}, Cold, 0, Boot},
		"a replacement pod gets the disk":     {Keep, ExitFacts{Policy: guest.Never}, Cold, Killed, Boot},
	} {
		if got := AfterExit(c.want, c.facts); got.Stage != c.stage || got.ExitCode != c.code || got.Problem.Step != c.retry {
			t.Errorf("%s: %+v", name, got)
		}
	}
}

func TestNoTransitionLosesOrRevivesState(t *testing.T) {
	for _, forbidden := range [][2]Stage{{Saved, Blank}, {Live, Blank}, {Cold, Saved}, {Parting, Live}, {Finished, Live}, {Discarded, Saved}, {None, Live}} {
		if CheckTransition(forbidden[0], forbidden[1]) == nil {
			t.Errorf("a VM may go from %q to %q", forbidden[0], forbidden[1])
		}
	}
	for stage := range nextStages {
		if err := CheckTransition(stage, Discarded); err != nil && stage != None && stage != Discarded {
			t.Error(err)
		}
	}
}
