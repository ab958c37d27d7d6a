package agent

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/filetree"
	"github.com/torpor/torpor/internal/guest"
)

// rootsDir has a directory for each container but the main one. No volume can have its name.
const rootsDir = keptDir + "/.containers"

// incoming returns the name under which a container's root is unpacked, and waits for that container's next start.
// No container can have such a name.
func incoming(name string) string { return name + ".next" }

// useIncomingRoot replaces a container's root with the one that has been unpacked for it.
func useIncomingRoot(name string) error {
	if err := removeRoot(name); err != nil {
		return err
	}
	return os.Rename(filepath.Join(rootsDir, incoming(name)), filepath.Join(rootsDir, name))
}

// rootOf returns the directory that is a container's root.
func rootOf(name string) string {
	if name == guest.Main {
		return diskDir
	}
	return filepath.Join(rootsDir, name, "root")
}

// imageFile describes the image of a container's root. It exists only if the root is whole.
func imageFile(name string) string { return filepath.Join(rootsDir, name, "image.json") }

func loadRoot(name string) (image guest.Image, found bool) {
	text, err := os.ReadFile(imageFile(name))
	return image, err == nil && json.Unmarshal(text, &image) == nil
}

// storeRoot leaves nothing behind if it fails.
func storeRoot(name string, image guest.Image, archive io.Reader) error {
	err := cmp.Or(removeRoot(name), os.MkdirAll(rootOf(name), 0o755))
	// The containers that already run need the disk too, so an image never takes the last 1/32 of it.
	var disk unix.Statfs_t
	if err == nil && unix.Statfs(diskDir, &disk) == nil && image.Bytes > (int64(disk.Bavail)-int64(disk.Blocks/32))*disk.Bsize {
		err = unix.ENOSPC
	}
	if err == nil {
		err = filetree.Unpack(archive, rootOf(name))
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
		err = writeSynced(imageFile(name), text)
	}
	if errors.Is(err, unix.ENOSPC) {
		err = errors.New("the VM's disk has no room for it; raise the pod's ephemeral-storage")
	}
	if err != nil {
		return errors.Join(fmt.Errorf("unpack the image: %w", err), removeRoot(name))
	}
	return nil
}

func writeSynced(path string, content []byte) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_SYNC, 0o600)
	if err != nil {
		return err
	}
	_, err = f.Write(content)
	return errors.Join(err, f.Close())
}

func removeRoot(name string) error {
	// The description goes first, so that a half-removed root never counts as whole.
	return cmp.Or(os.RemoveAll(imageFile(name)), os.RemoveAll(filepath.Join(rootsDir, name)))
}

// removeUnneededRoots is for a container that has ended for good. Only an ephemeral one does not keep its root.
func (c *supervisor) removeUnneededRoots() error {
	switch {
	case c.name == guest.Main:
		return nil
	case c.role == guest.Ephemeral:
		return errors.Join(removeRoot(incoming(c.name)), removeRoot(c.name))
	default:
		return removeRoot(incoming(c.name))
	}
}

// receiveRoot unpacks an image from an archive, for the container's next start. A sidecar or an ordinary
// container that runs another image is restarted at once, as on a kubelet.
func (c *supervisor) receiveRoot(image guest.Image, archive io.Reader) error {
	c.receiving.Lock()
	defer c.receiving.Unlock()
	needed := false
	c.pod.change(func() {
		needed = c.name != guest.Main && !closed(c.final) && (c.image == nil || c.image.Reference != image.Reference)
		if needed && c.unused {
			// The root that is about to be overwritten can no longer be started.
			c.image, c.unused = nil, false
		}
	})
	if !needed {
		return nil
	}
	if err := storeRoot(incoming(c.name), image, archive); err != nil {
		return err
	}
	c.pod.change(func() {
		c.image, c.unused = &image, true
		c.status.Root = cmp.Or(c.status.Root, image.Origin)
		c.followConfig()
	})
	signal(c.replaced)
	return nil
}

// followConfig ends a run whose root is outdated, once the image that the config names has arrived. An init
// container runs to its end. The caller must hold the pod's lock.
func (c *supervisor) followConfig() {
	if !c.hasImage() {
		// The pod may have gone back to the image of the root that is still in place.
		if image, found := loadRoot(c.name); found && image.Reference == c.config.Image {
			c.image, c.unused = &image, false
		}
	}
	if c.unused && c.hasImage() && c.current != nil && c.role != guest.Init && !closed(c.final) {
		c.current.outdated.Store(true)
		c.terminate(c.pod.config.Grace, nil)
	}
}

// useNewRoot is called before each start. It fails if another image has arrived since the start was decided.
func (c *supervisor) useNewRoot(config guest.Container) error {
	c.receiving.Lock()
	defer c.receiving.Unlock()
	c.pod.mu.Lock()
	image, unused := c.image, c.unused
	c.pod.mu.Unlock()
	switch {
	case image == nil || image.Reference != config.Image:
		return errors.New("its image has just been changed")
	case !unused:
		return nil
	}
	if err := useIncomingRoot(c.name); err != nil {
		return err
	}
	c.pod.change(func() { c.status.Root, c.unused = image.Origin, false })
	return nil
}
