package machine

import (
	"context"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
)

func (w *worker) resume(ctx context.Context, _ Intent) error {
	if err := snapshot.Revoke(w.path(dataDir)); err != nil {
		return err
	}
	return because(lifecycle.Hypervisor, w.instance.Resume(ctx))
}
