package filetree

import (
	"io/fs"
	"path/filepath"
	"syscall"
)

// blockSize is that of a guest's disk.
const blockSize = 4096

// Usage returns the space that the files below dir take now.
func Usage(dir string) int64 {
	return sum(dir, func(stat *syscall.Stat_t) int64 { return stat.Blocks * 512 })
}

// Size returns about how much space the files below dir take once they are unpacked, which fills their holes.
func Size(dir string) int64 {
	return sum(dir, func(stat *syscall.Stat_t) int64 {
		if stat.Mode&syscall.S_IFMT == syscall.S_IFLNK {
			return 0 // A link usually fits in its inode.
		}
		return (stat.Size + blockSize - 1) / blockSize * blockSize
	})
}

// sum stays on the file system of dir, and counts a file with several names once.
func sum(dir string, size func(*syscall.Stat_t) int64) (bytes int64) {
	var root syscall.Stat_t
	if err := syscall.Stat(dir, &root); err != nil {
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
			bytes += size(stat)
			if stat.Nlink > 1 && !info.IsDir() {
				counted[stat.Ino] = true
			}
		}
		return nil
	})
	return bytes
}
