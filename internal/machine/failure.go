package machine

import (
	"errors"

	"github.com/torpor/torpor/internal/lifecycle"
)

// failure is an error with its reason.
type failure struct {
	reason lifecycle.Reason
	error
}

func (f failure) Unwrap() error { return f.error }

// because gives err a reason, unless it is nil or has one.
func because(reason lifecycle.Reason, err error) error {
	if _, has := errors.AsType[failure](err); err == nil || has {
		return err
	}
	return failure{reason, err}
}

// reasonOf blames the node's disk for an error that names no reason.
func reasonOf(err error) lifecycle.Reason {
	f, _ := errors.AsType[failure](because(lifecycle.Storage, err))
	return f.reason
}
