package agent

import (
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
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
			if diskUsage(filepath.Join(keptDir, volume)) > limit {
				f.onExceeded(fmt.Sprintf("the emptyDir volume %s has exceeded its sizeLimit of %d bytes", volume, limit))
				return
			}
		}
	}
}

// diskUsage returns the space that the files below dir take on its file system. It counts a file with several names once.
func diskUsage(dir string) (bytes int64) {
	var root unix.Stat_t
	if err := unix.Stat(dir, &root); err != nil {
		return 0
	}
	counted := map[uint64]bool{}
	// A file that disappears meanwhile takes no space.
	_ = filepath.Walk(dir, func(_ string, info fs.FileInfo, _ error) error {
		if info == nil {
			return nil
		}
		switch stat := info.Sys().(*syscall.Stat_t); {
		case stat.Dev != root.Dev && info.IsDir():
			return filepath.SkipDir
		case stat.Dev == root.Dev && !counted[stat.Ino]:
			bytes += stat.Blocks * 512
			if stat.Nlink > 1 && !info.IsDir() {
				counted[stat.Ino] = true
			}
		}
		return nil
	})
	return bytes
}
