package agent

import (
	"fmt"
	"maps"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/filetree"
)

// limitCheck is how often the volumes that have a size limit are measured.
const limitCheck = 10 * time.Second

// enforceLimits returns once a volume on the disk has exceeded its size limit.
func (f *files) enforceLimits() {
	var measuredAt unix.Statfs_t
	for {
		time.Sleep(limitCheck)
		// An idle guest is spared the walk, so that it can fall asleep.
		var now unix.Statfs_t
		if err := unix.Statfs(diskDir, &now); err == nil && now == measuredAt {
			continue
		}
		measuredAt = now
		f.mu.Lock()
		limits := maps.Clone(f.limits)
		f.mu.Unlock()
		for volume, limit := range limits {
			if filetree.Usage(filepath.Join(keptDir, volume)) > limit {
				f.onExceeded(fmt.Sprintf("the emptyDir volume %s has exceeded its sizeLimit of %d bytes", volume, limit))
				return
			}
		}
	}
}
