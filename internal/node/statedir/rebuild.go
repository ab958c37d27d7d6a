package statedir

import (
	"errors"
	"io/fs"
	"log/slog"
	"os"

	"github.com/torpor/torpor/internal/base/durable"
)

// IsDamage reports whether an error means that a file could be read, but is neither valid nor from a newer
// release.
func IsDamage(err error) bool {
	_, unread := errors.AsType[*fs.PathError](err)
	return err != nil && !unread && !errors.Is(err, durable.ErrNewer)
}

// OpenOrRebuild opens a file whose content the node can find out again. If the file is damaged, it is renamed to
// PATH.damaged and open is called once more.
func OpenOrRebuild[T any](path string, log *slog.Logger, open func() (T, error)) (T, error) {
	opened, err := open()
	if !IsDamage(err) {
		return opened, err
	}
	if renameErr := os.Rename(path, path+".damaged"); renameErr != nil {
		return opened, err
	}
	log.Warn("a damaged file is set aside, and is rebuilt", "path", path, "error", err)
	return open()
}
