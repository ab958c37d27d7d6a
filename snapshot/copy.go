package snapshot

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/base/sparse"
)

// Describe reads the description of the snapshot in an untrusted directory.
func Describe(from *os.Root) (Snapshot, error) {
	if _, err := from.Lstat("memory-ranges"); err == nil {
		return Snapshot{}, errCocoon
	}
	if IsPartial(from.Name()) {
		return Snapshot{}, ErrPartial
	}
	f, _, err := openPlain(from, descriptionFile)
	if errors.Is(err, os.ErrNotExist) {
		return Snapshot{}, fmt.Errorf("%w in %s", ErrAbsent, from.Name())
	} else if err != nil {
		return Snapshot{}, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxDescription))
	if err != nil {
		return Snapshot{}, err
	}
	return decode(data)
}

// Copy copies the snapshot that Describe returned into dir. It follows no link out of from.
func Copy(ctx context.Context, dir string, from *os.Root, s Snapshot) error {
	for _, file := range s.Files {
		if err := copyFile(ctx, dir, from, file); err != nil {
			return err
		}
	}
	if now, err := Describe(from); err != nil || now.ID != s.ID {
		return errors.Join(fmt.Errorf("%s changed while it was being copied", from.Name()), err)
	}
	return durable.Write(filepath.Join(dir, descriptionFile), s)
}

func copyFile(ctx context.Context, dir string, from *os.Root, file File) error {
	f, size, err := openPlain(from, file.Name)
	if err != nil {
		return err
	}
	defer f.Close()
	if size != file.Size {
		return fmt.Errorf("%w: %s has %d bytes instead of %d", ErrUnreadable, file.Name, size, file.Size)
	}
	path := filepath.Join(dir, file.Name)
	if err := sparse.Duplicate(ctx, path, f); err != nil {
		return err
	}
	return durable.Sync(path)
}

// openPlain opens a regular file. It uses O_NONBLOCK so that a named pipe cannot make it hang.
func openPlain(root *os.Root, name string) (f *os.File, size int64, err error) {
	f, err = root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, 0, err
	}
	info, err := f.Stat()
	if err == nil && !info.Mode().IsRegular() {
		err = fmt.Errorf("%w: %s is not a plain file", ErrUnreadable, name)
	}
	if err != nil {
		return nil, 0, errors.Join(err, f.Close())
	}
	return f, info.Size(), nil
}
