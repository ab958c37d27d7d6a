package testenv

import (
	"errors"
	"runtime"
	"sync"
	"testing"

	"github.com/torpor/torpor/internal/lab/nested"
)

// ending records how a helper ends a test.
type ending struct {
	testing.TB
	how string
}

func (e *ending) end(how string) {
	e.how = how
	runtime.Goexit()
}

func (e *ending) Skip(...any)           { e.end("skips") }
func (e *ending) Fatal(...any)          { e.end("fails") }
func (e *ending) Fatalf(string, ...any) { e.end("fails") }

func TestAStrictRunSkipsOnlyForThePartsThatItNames(t *testing.T) {
	nothing := func(t testing.TB) { Require(t, nil) }
	tool := func(t testing.TB) { Require(t, errors.New("missing: a tool")) }
	operator := func(t testing.TB) { Without(t, Operator, "missing: the operator") }
	landlock := func(t testing.TB) { Without(t, EmulatedHost, "missing: Landlock") }
	for name, c := range map[string]struct {
		noSkip, without, emulated string
		lacks                     func(testing.TB)
		want                      string
	}{
		"nothing is missing":              {"1", "", "", nothing, "goes on"},
		"a tool, in plain go test":        {"", "", "", tool, "skips"},
		"a part, in plain go test":        {"", "", "", operator, "skips"},
		"a tool, whatever is named":       {"1", "operator root", "", tool, "fails"},
		"a part, with none named":         {"1", "", "", operator, "fails"},
		"a part, with another named":      {"1", "root", "", operator, "fails"},
		"a part that is named":            {"1", "root operator", "", operator, "skips"},
		"a misspelt name":                 {"1", "rot operator", "", operator, "fails"},
		"a kernel feature on a real host": {"1", "emulated-host", "", landlock, "skips"},
		"the same in the emulated host":   {"1", "emulated-host", "1", landlock, "fails"},
	} {
		t.Setenv(noSkipVariable, c.noSkip)
		t.Setenv(withoutVariable, c.without)
		t.Setenv(nested.Variable, c.emulated)
		got := &ending{TB: t, how: "goes on"}
		var running sync.WaitGroup
		running.Go(func() { c.lacks(got) })
		running.Wait()
		if got.how != c.want {
			t.Errorf("%s: the test %s, want that it %s", name, got.how, c.want)
		}
	}
}
