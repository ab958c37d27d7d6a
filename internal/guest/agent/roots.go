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
