// Package probe asks a guest whether its command has started, is ready and is
// alive, on a kubelet's schedule.
//
// A probe that could not be made is no failure, so trouble on the node never
// has a command killed.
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
	// Successes and Failures in a row change the verdict.
	Successes, Failures int
	// Grace is how long a command that has failed the probe gets to end.
	Grace time.Duration
}

// Set has those of one command. Any may be nil.
type Set struct{ Startup, Readiness, Liveness *Probe }

// Verdict is zero for a command that is ready.
type Verdict struct {
	// Pending means that a probe that counts has no result yet.
	Pending bool
	// Starting and Unready mean that the startup or the readiness probe has not passed.
	Starting, Unready bool
	Problem           string
}

// Initial is the verdict before any probe.
func (s Set) Initial(started bool) Verdict {
	v := Verdict{Starting: s.Startup != nil && !started, Unready: s.Readiness != nil}
	v.Pending = v.Starting || v.Unready
	return v
}

// Run is the run of a command that is probed.
type Run struct {
	Target
	Began time.Time
	// Started means that it has passed the startup probe before.
	Started bool
	// Ready means that it was, when an earlier watch of this run ended.
	Ready bool
	// Report hears each new verdict, and Failed each failure.
	Report func(Verdict)
	Failed func(of *Probe, message string)
	// Checking, unless nil, hears of the start and the end of each check.
	Checking func() (ended func())
	// Passing, unless nil, hears whether the last check of every probe has passed.
	Passing func(bool)
}

// Watch returns the probe that the command has failed for good and how, or nil when ctx ends.
func (s Set) Watch(ctx context.Context, r Run) (failed *Probe, problem string) {
	if v := s.Initial(r.Started); v.Starting {
		v.Pending = false
		last := r.repeat(ctx, "startup", s.Startup, r.Began, func(result streak) bool {
			if v.Problem = result.problem; result.successes == 0 {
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
	if p, v := s.Readiness, (Verdict{Unready: !r.Ready}); p != nil {
		readiness.Go(func() {
			r.repeat(ctx, "readiness", p, r.Began, func(result streak) bool {
				v.Unready, v.Problem = result.successes < p.Successes && v.Unready || result.failures >= p.Failures, ""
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
	// A guest that has just woken is slow to answer, so it gets the delay again.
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

// tally takes the results of the two probes that go on.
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

// streak counts the latest results that were alike.
type streak struct {
	successes, failures int
	problem             string
}

// repeat probes for as long as judge says so, and returns the last result.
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
