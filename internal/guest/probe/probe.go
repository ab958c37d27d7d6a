// Package probe runs a pod's startup, readiness and liveness probes against its guest, on the same
// schedule as a kubelet.
//
// A probe that the node could not run is not a failure, so trouble on the node never gets a command
// killed.
package probe

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
)

// Probe is a check and its schedule.
type Probe struct {
	Check
	InitialDelay, Period, Timeout time.Duration
	// Successes and Failures are how many results in a row it takes to change the verdict.
	Successes, Failures int
	// Grace is the termination grace period of a command that has failed this probe.
	Grace time.Duration
}

// Set holds the probes of one command. Any of them may be nil.
type Set struct{ Startup, Readiness, Liveness *Probe }

// Verdict is the combined result of the probes. It is zero for a command that is ready.
type Verdict struct {
	// Pending is true while the startup or readiness probe has no result yet.
	Pending bool
	// Starting and Unready mean that the startup or the readiness probe has not passed.
	Starting, Unready bool
	Problem           string
}

// Initial returns the verdict before any probe has run.
func (s Set) Initial(started bool) Verdict {
	v := Verdict{Starting: s.Startup != nil && !started, Unready: s.Readiness != nil}
	v.Pending = v.Starting || v.Unready
	return v
}

// Run describes one run of the command to probe.
type Run struct {
	Target
	Began time.Time
	// Started is true if this run has already passed its startup probe.
	Started bool
	// Ready is true if this run was ready when an earlier Watch of it ended.
	Ready bool
	// Report is called with each new verdict, and Failed with each failed check.
	Report func(Verdict)
	Failed func(of *Probe, message string)
	// Checking is optional. It is called when a check starts, and its result is called when the check
	// ends.
	Checking func() (ended func())
	// Passing is optional. It is told whether the latest check of every probe has passed.
	Passing func(bool)
}

// Watch runs the probes until the startup or liveness probe reaches its failure threshold, and returns
// that probe and its last problem. It returns nil when ctx ends.
func (s Set) Watch(ctx context.Context, r Run) (failed *Probe, problem string) {
	if v := s.Initial(r.Started); v.Starting {
		v.Pending = false
		last := r.repeat(ctx, "startup", s.Startup, r.Began, func(result streak) bool {
			v.Problem = result.problem
			if result.successes == 0 {
				r.Report(v)
			}
			return result.successes == 0 && result.failures < s.Startup.Failures
		})
		if ctx.Err() != nil {
			return nil, ""
		} else if last.successes == 0 {
			return s.Startup, last.problem
		}
		r.Report(s.Initial(true))
	}

	passed := s.tally(r.Passing)
	var readiness sync.WaitGroup
	defer readiness.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if p := s.Readiness; p != nil {
		v := Verdict{Unready: !r.Ready}
		readiness.Go(func() {
			r.repeat(ctx, "readiness", p, r.Began, func(result streak) bool {
				stillUnready := v.Unready && result.successes < p.Successes
				v.Unready = stillUnready || result.failures >= p.Failures
				v.Problem = ""
				if v.Unready {
					v.Problem = result.problem
				}
				r.Report(v)
				passed(ofReadiness, result)
				return true
			})
		})
	}
	if s.Liveness == nil {
		<-ctx.Done()
		return nil, ""
	}
	// A guest that has just woken is slow to answer, so the initial delay starts again with each
	// Watch.
	last := r.repeat(ctx, "liveness", s.Liveness, time.Now(), func(result streak) bool {
		passed(ofLiveness, result)
		return result.failures < s.Liveness.Failures
	})
	if ctx.Err() != nil {
		return nil, ""
	}
	return s.Liveness, last.problem
}

const ofReadiness, ofLiveness = 0, 1

// tally returns a function that records the results of the readiness and liveness probes, and tells
// whether both pass.
func (s Set) tally(tell func(all bool)) func(of int, result streak) {
	if tell == nil {
		return func(int, streak) {}
	}
	var mu sync.Mutex
	passing := [...]bool{ofReadiness: s.Readiness == nil, ofLiveness: s.Liveness == nil}
	tell(passing[ofReadiness] && passing[ofLiveness])
	return func(of int, result streak) {
		mu.Lock()
		defer mu.Unlock()
		passing[of] = result.problem == ""
		tell(passing[ofReadiness] && passing[ofLiveness])
	}
}

// streak counts consecutive successes or consecutive failures.
type streak struct {
	successes, failures int
	problem             string
}

// repeat runs a probe on its schedule until judge returns false or ctx ends, and returns the last
// result.
func (r Run) repeat(ctx context.Context, kind string, p *Probe, from time.Time, judge func(streak) bool) (result streak) {
	for next := from.Add(p.InitialDelay); ; {
		select {
		case <-time.After(time.Until(next)):
		case <-ctx.Done():
			return result
		}
		next = time.Now().Add(p.Period)
		ended := func() {}
		if r.Checking != nil {
			ended = r.Checking()
		}
		err := r.check(ctx, p.Check, p.Timeout)
		ended()
		switch {
		case ctx.Err() != nil:
			return result
		case err == nil:
			result = streak{successes: result.successes + 1}
		case errors.Is(err, ErrNotMade):
			result.problem = fmt.Sprintf("the %s probe %v", kind, err)
		default:
			result = streak{failures: result.failures + 1, problem: fmt.Sprintf("the %s probe failed: %v", kind, err)}
			r.Failed(p, result.problem)
		}
		if !judge(result) {
			return result
		}
	}
}
