package agent

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/filetree"
	"github.com/torpor/torpor/internal/guest"
)

const (
	// imagesDir has a directory for each container, and that has one for each of its images. No volume can have its name.
	imagesDir = keptDir + "/.containers"
	// An image's directory has its files, and a description that exists only if those are whole.
	// The description's modification time is when a run last began with the image.
	imageFiles, imageDescription = "root", "image.json"
)

// neverUsed is the time of use of an image that no run has had.
var neverUsed = time.Unix(0, 0)

// storedImage is an image that has been unpacked for one container.
type storedImage struct {
	guest.Image
	used time.Time
}

// containerDir holds a container's images. No container can be named like that of the main one.
func containerDir(container string) string {
	return filepath.Join(imagesDir, cmp.Or(container, ".main"))
}

func imageDir(container string, use guest.ImageUse) string {
	return filepath.Join(containerDir(container), fmt.Sprintf("%.8x", sha256.Sum256(fmt.Append(nil, use.Volume, use.Reference))))
}

// filesOf returns the directory that is a container's root, or the source of one of its image volumes.
func filesOf(container string, use guest.ImageUse) string {
	if use == (guest.ImageUse{}) {
		return diskDir
	}
	return filepath.Join(imageDir(container, use), imageFiles)
}

// loadImages returns a container's whole images, and removes what is left of any others.
func loadImages(container string) map[guest.ImageUse]storedImage {
	images := map[guest.ImageUse]storedImage{}
	if container == guest.Main {
		// This one is the disk. The node has applied its defaults to the workload.
		images[guest.ImageUse{}] = storedImage{}
	}
	entries, _ := os.ReadDir(containerDir(container)) // A new container has no directory.
	for _, entry := range entries {
		dir := filepath.Join(containerDir(container), entry.Name())
		var image guest.Image
		info, missing := os.Stat(filepath.Join(dir, imageDescription))
		text, unread := os.ReadFile(filepath.Join(dir, imageDescription))
		if missing == nil && unread == nil && json.Unmarshal(text, &image) == nil {
			images[image.Use()] = storedImage{image, info.ModTime()}
		} else if errors.Is(missing, os.ErrNotExist) {
			_ = os.RemoveAll(dir) // This only frees space.
		}
	}
	return images
}

// storeImage leaves nothing behind if it fails.
func storeImage(container string, image guest.Image, archive io.Reader) error {
	use := image.Use()
	err := cmp.Or(removeImage(container, use), os.MkdirAll(filesOf(container, use), 0o755))
	// The containers that already run need the disk too, so an image never takes the last 1/32 of it.
	var disk unix.Statfs_t
	if err == nil && unix.Statfs(diskDir, &disk) == nil && image.Bytes > (int64(disk.Bavail)-int64(disk.Blocks/32))*disk.Bsize {
		err = unix.ENOSPC
	}
	if err == nil {
		err = filetree.Unpack(archive, filesOf(container, use))
	}
	if err == nil {
		// Reading on to the end shows that the node has sent everything.
		_, err = io.Copy(io.Discard, archive)
	}
	if err == nil {
		// The files reach the disk before the description that vouches for them. That in turn is in the
		// file system's journal before anything that the container writes.
		unix.Sync()
		text, _ := json.Marshal(image) // Plain values always encode.
		err = cmp.Or(writeSynced(filepath.Join(imageDir(container, use), imageDescription), text), markUsed(container, use, neverUsed))
	}
	if errors.Is(err, unix.ENOSPC) {
		err = errors.New("the VM's disk has no room for it; raise the pod's ephemeral-storage")
	}
	if err != nil {
		return errors.Join(fmt.Errorf("unpack the image: %w", err), removeImage(container, use))
	}
	return nil
}

func markUsed(container string, use guest.ImageUse, at time.Time) error {
	if use == (guest.ImageUse{}) {
		return nil
	}
	return os.Chtimes(filepath.Join(imageDir(container, use), imageDescription), time.Time{}, at)
}

func writeSynced(path string, content []byte) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_SYNC, 0o600)
	if err != nil {
		return err
	}
	_, err = f.Write(content)
	return errors.Join(err, f.Close())
}

func removeImage(container string, use guest.ImageUse) error {
	// The description goes first, so that a half-removed image never counts as whole.
	dir := imageDir(container, use)
	return cmp.Or(os.RemoveAll(filepath.Join(dir, imageDescription)), os.RemoveAll(dir))
}
