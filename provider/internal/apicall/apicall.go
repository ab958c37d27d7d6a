// Package apicall holds the rules that all of the node's requests to the API server share: how long to wait,
// when to retry, and which answer proves that an object does not exist.
package apicall

import (
	"errors"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/torpor/torpor/internal/base/backoff"
)

// Timeout bounds one request.
const Timeout = 15 * time.Second

// Reconnect is the back-off for requests that are repeated until the API server answers.
var Reconnect = backoff.Policy{First: 100 * time.Millisecond, Max: 5 * time.Second}

// IsAbsent reports whether the API server itself has said that an object does not exist. A 404 that names no
// object may come from a misconfigured proxy, and proves nothing.
func IsAbsent(err error) bool {
	status, is := errors.AsType[*apierrors.StatusError](err)
	return is && apierrors.IsNotFound(err) && !apierrors.IsUnexpectedServerError(err) && status.ErrStatus.Details != nil && status.ErrStatus.Details.Name != ""
}
