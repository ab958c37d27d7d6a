package machine

import (
	"context"
	"errors"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/vm"
)

func (w *worker) resume(ctx context.Context, _ Intent) error {
	if err := snapshot.Revoke(w.path(dataDir)); err != nil {
		return err
	}
	err := w.resumeOnTime(ctx)
	if errors.Is(err, vm.ErrDiskFull) {
		w.stopProbes()
		return because(lifecycle.Storage, err)
	}
	return because(lifecycle.Hypervisor, err)
}
