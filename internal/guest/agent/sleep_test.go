package agent

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/test/testenv"
)

func TestAGuestIsHeldAwakeExactlyWhileAProcessHasTheFileOpen(t *testing.T) {
	dir := t.TempDir()
	r := testenv.Value(openSleepRequests(dir))(t)
	hold := func() *os.File { return testenv.Value(os.Create(filepath.Join(dir, awakeName)))(t) }
	want := func(r sleepRequests, held bool) {
		t.Helper()
		if got := r.terms(); got != (guest.SleepTerms{Held: held}) {
			t.Errorf("%+v, want held %t", got, held)
		}
	}
	want(r, false)
	first, second := hold(), hold()
	testenv.Value(second.WriteString("a reason\n"))(t)
	testenv.Must(t, first.Close())
	want(r, true)
	// That is what a restarted agent finds.
	want(testenv.Value(openSleepRequests(dir))(t), true)
	testenv.Value(second.WriteString("done\n"))(t)
	testenv.Must(t, second.Close())
	want(r, false)
}

func TestTheEarliestWakeTimeCountsHoweverItIsWritten(t *testing.T) {
	at := time.Now().Add(time.Hour).Truncate(time.Second).UTC()
	stamp := at.Format(time.RFC3339)
	for text, problem := range map[string]string{
		fmt.Sprintln(at.Unix()): "", fmt.Sprint(at.Unix(), ".0"): "", stamp: "", "\ufeff " + stamp + "\r\n": "",
		at.In(time.FixedZone("", -7200)).Format("2006-01-02 15:04:05-07:00"): "",
		"tomorrow": "not a time", "3600": "not a time", fmt.Sprint(at.UnixMilli()): "not a time", "NaN": "not a time", "-1e300": "not a time",
		strings.TrimSuffix(stamp, "Z"): "not a time", strings.Repeat("1", 200): "job",
	} {
		dir := t.TempDir()
		r := testenv.Value(openSleepRequests(dir))(t)
		for name, content := range map[string]string{"job": text, "a-later": at.Add(time.Minute).Format(time.RFC3339), "empty": "", "a-past": "2020-01-01T00:00:00Z"} {
			testenv.Must(t, os.WriteFile(filepath.Join(dir, wakeAtName, name), []byte(content), 0o600))
		}
		got := r.terms()
		if !strings.Contains(got.Problem, problem) || problem == "" && got != (guest.SleepTerms{WakeAt: at, Passed: time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC)}) {
			t.Errorf("%q gives %+v", text, got)
		}
		if _, err := os.Stat(filepath.Join(dir, wakeAtName, "a-past")); err == nil {
			t.Error("a time that has passed stays")
		}
	}
}

func TestOnlyWakeTimesThatAreStillToComeCountAgainstTheLimit(t *testing.T) {
	for from, problem := range map[time.Duration]bool{-time.Hour: false, time.Hour: true} {
		dir := t.TempDir()
		r := testenv.Value(openSleepRequests(dir))(t)
		for n := range maxWakeFiles + 1 {
			testenv.Must(t, os.WriteFile(filepath.Join(dir, wakeAtName, fmt.Sprint(n)), fmt.Append(nil, time.Now().Add(from).Unix()), 0o600))
		}
		if got := r.terms(); strings.Contains(got.Problem, "more than 1024 files") != problem || !problem && got.Problem != "" {
			t.Errorf("with times %s from now: %+v", from, got)
		}
	}
}
