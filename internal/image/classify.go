package image

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	securejoin "github.com/cyphar/filepath-securejoin"
)

// classify finds out how an unpacked image can boot.
func (e *entry) classify(ctx context.Context, size int64) error {
	root := e.path(rootDir)
	// Some disk images name a command that does not exist, only to satisfy tools that require one.
	runsNothing := len(e.Config.Entrypoint)+len(e.Config.Cmd) == 0 || len(list(root, ".")) == 1
	if disks := list(root, diskDir); len(disks) == 1 && runsNothing {
		if file, info := plainFile(root, diskDir, disks[0].Name()); info != nil {
			e.Disk = true
			return errors.Join(convertDisk(ctx, e.path(rootDir, file), e.path(rawDisk), size), os.RemoveAll(root))
		}
	}
	if _, init := plainFile(root, "sbin/init"); init == nil {
		return nil
	}
	var newest time.Time
	for _, dir := range []string{"boot", "."} {
		for _, file := range list(root, dir) {
			release, isKernel := strings.CutPrefix(file.Name(), "vmlinuz")
			kernel, info := plainFile(root, dir, file.Name())
			if !isKernel || info == nil || info.Size() > MaxBootFile || info.ModTime().Before(newest) {
				continue
			}
			for _, name := range []string{"initrd.img" + release, "initramfs" + release + ".img", "initramfs" + release} {
				if initramfs, found := plainFile(root, dir, name); found != nil && found.Size() <= MaxBootFile {
					e.Kernel, e.Initramfs, newest = kernel, initramfs, info.ModTime()
				}
			}
		}
	}
	return nil
}

// list reads a directory of the image, resolving links as the guest would.
func list(root, dir string) []fs.DirEntry {
	path, err := securejoin.SecureJoin(root, dir)
	if info, statErr := os.Lstat(path); err != nil || statErr != nil || !info.IsDir() {
		return nil
	}
	entries, _ := os.ReadDir(path)
	return entries
}

// plainFile resolves a path as the guest would, and returns it relative to root. The FileInfo is nil
// unless it is a regular file.
func plainFile(root string, parts ...string) (within string, info fs.FileInfo) {
	path, err := securejoin.SecureJoin(root, filepath.Join(parts...))
	if err == nil {
		info, err = os.Lstat(path)
	}
	if err != nil || !info.Mode().IsRegular() {
		return "", nil
	}
	return strings.TrimPrefix(path, root), info
}
