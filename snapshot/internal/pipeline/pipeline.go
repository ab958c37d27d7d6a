// Package pipeline runs jobs in parallel and consumes their results in order, with a bounded number of
// results in memory.
package pipeline

import (
	"context"
	"iter"
	"runtime"
)

// Workers returns how many CPUs a transfer may use. The cap leaves the rest to guests.
func Workers() int { return min(runtime.GOMAXPROCS(0), 8) }

// Job makes one result.
type Job[T any] func() (T, error)

// Failed is a job that only reports err.
func Failed[T any](err error) Job[T] {
	return func() (none T, _ error) { return none, err }
}

// Run keeps up to depth jobs running, passes their results to use in order, and stops at the first
// error. No job is still running when it returns.
func Run[T any](ctx context.Context, depth int, jobs iter.Seq[Job[T]], use func(T) error) error {
	type result struct {
		value T
		err   error
	}
	var queue []chan result
	defer func() {
		for _, pending := range queue {
			<-pending
		}
	}()
	shorten := func(to int) error {
		for len(queue) > to {
			first := <-queue[0]
			queue = queue[1:]
			if first.err != nil {
				return first.err
			}
			if err := use(first.value); err != nil {
				return err
			}
		}
		return ctx.Err()
	}
	for job := range jobs {
		done := make(chan result, 1)
		queue = append(queue, done)
		go func() {
			value, err := job()
			done <- result{value, err}
		}()
		if err := shorten(depth - 1); err != nil {
			return err
		}
	}
	return shorten(0)
}
