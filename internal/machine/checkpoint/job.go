package checkpoint

import (
	"context"

	"github.com/torpor/torpor/internal/base/wait"
)

// Job is a goroutine that takes one checkpoint, while the VM's worker goes on looking after the guest. Whatever
// touches the guest or its record is passed to that worker as a call. A nil Job is one that has ended.
type Job struct {
	cancel context.CancelFunc
	calls  chan func()
	wake   wait.Signal
	done   chan struct{}
	err    error
}

// Start runs work. It notifies wake when there is a call to serve, and when it has ended.
func Start(ctx context.Context, wake wait.Signal, work func(context.Context, *Job) error) *Job {
	ctx, cancel := context.WithCancel(ctx)
	j := &Job{cancel: cancel, calls: make(chan func(), 1), wake: wake, done: make(chan struct{})}
	go func() {
		defer wake.Notify()
		defer close(j.done)
		defer cancel()
		j.err = work(ctx, j)
	}()
	return j
}

// Call has the worker run do, and returns its error.
func (j *Job) Call(ctx context.Context, do func() error) error {
	result := make(chan error, 1)
	j.calls <- func() { result <- do() }
	j.wake.Notify()
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		// A call that the worker has begun is waited for.
		select {
		case <-j.calls:
			return ctx.Err()
		default:
			return <-result
		}
	}
}

// HasCall reports whether the job waits for its worker.
func (j *Job) HasCall() bool { return j != nil && len(j.calls) > 0 }

// Serve runs the call that waits, if there is one. The job is cancelled if ctx ends meanwhile.
func (j *Job) Serve(ctx context.Context) {
	defer context.AfterFunc(ctx, j.cancel)()
	select {
	case call := <-j.calls:
		call()
	default:
	}
}

// Result reports whether the job has ended, and how.
func (j *Job) Result() (ended bool, err error) {
	select {
	case <-j.done:
		return true, j.err
	default:
		return false, nil
	}
}

// Stop returns once the job has ended.
func (j *Job) Stop() {
	if j != nil {
		j.cancel()
		<-j.done
	}
}
