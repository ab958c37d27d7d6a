package image

import (
	"archive/tar"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/torpor/torpor/internal/base/filetree"
	"github.com/torpor/torpor/internal/base/sparse"
)

const (
	whiteoutPrefix = ".wh."
	opaqueWhiteout = ".wh..wh..opq"

	maxEntries = 4_000_000
	dirSize    = 4096
	// layersPerDisk limits the layers' total size, as a multiple of the disk's. It is above one
	// because later layers may delete what earlier ones wrote.
	layersPerDisk = 4
	// maxPadding limits the data that may follow the end of a layer's archive.
	maxPadding = 16 << 20
)

// tree is a directory that layers are applied to. Nothing else writes to it, so a path that was
// resolved to be inside it stays inside it.
type tree struct {
	root           string
	bytes, entries int64
	// added holds the paths that the current layer wrote. Its own whiteouts do not remove them.
	added map[string]bool
	buf   []byte
}

func unpack(ctx context.Context, img v1.Image, root string, diskSize int64) error {
	layers, err := img.Layers()
	if err != nil {
		return err
	}
	t := &tree{root: root, bytes: layersPerDisk * diskSize, entries: maxEntries, buf: make([]byte, sparse.MaxRun)}
	if err := t.makeDirs(root); err != nil {
		return err
	}
	for n, layer := range layers {
		archive, err := layer.Uncompressed()
		if err == nil {
			err = errors.Join(t.apply(ctx, archive), archive.Close())
		}
		if err != nil {
			return fmt.Errorf("layer %d: %w", n+1, err)
		}
	}
	return nil
}

func (t *tree) apply(ctx context.Context, archive io.Reader) error {
	t.added = map[string]bool{}
	for entries := tar.NewReader(archive); ctx.Err() == nil; {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			// Read to the end, because only then is the layer checked against its digest.
			_, err = io.CopyN(io.Discard, archive, maxPadding)
			if errors.Is(err, io.EOF) {
				return nil
			}
			return errors.Join(errors.New("the layer has extra data or is damaged after the end of its archive"), err)
		} else if err != nil {
			return err
		}
		if err := t.charge(header.Size); err != nil {
			return err
		}
		if err := t.applyEntry(header, entries); err != nil {
			return fmt.Errorf("%.200q: %w", header.Name, err)
		}
	}
	return ctx.Err()
}

// charge counts one entry of the given size against the tree's limits.
func (t *tree) charge(size int64) error {
	t.entries--
	if t.entries < 0 || size > t.bytes {
		return fmt.Errorf("%w: it holds over %d files, or is too large for the disk; raise ephemeral-storage", ErrUnusable, maxEntries)
	}
	t.bytes -= max(size, 0)
	return checkRoom(t.root)
}

// resolve follows links as the guest would, except in the last element.
func (t *tree) resolve(name string) (string, error) {
	dir, base := path.Split(path.Clean("/" + name))
	parent, err := securejoin.SecureJoin(t.root, dir)
	return filepath.Join(parent, base), err
}

func (t *tree) applyEntry(header *tar.Header, content io.Reader) error {
	if header.Typeflag == tar.TypeXGlobalHeader {
		return nil
	}
	target, err := t.resolve(header.Name)
	if err != nil {
		return err
	}
	if target == t.root {
		return nil
	}
	parent, base := filepath.Dir(target), filepath.Base(target)
	if base == opaqueWhiteout {
		return t.hideBelow(parent)
	}
	if hidden, ok := strings.CutPrefix(base, whiteoutPrefix); ok {
		if hidden == "" || hidden == "." || hidden == ".." {
			return fmt.Errorf("%w: a whiteout that names no file", ErrUnusable)
		}
		return t.hide(filepath.Join(parent, hidden))
	}

	if err := t.makeDirs(parent); err != nil {
		return err
	}
	for p := target; p != t.root && !t.added[p]; p = filepath.Dir(p) {
		t.added[p] = true
	}
	if old, err := os.Lstat(target); err == nil && (!old.IsDir() || header.Typeflag != tar.TypeDir) {
		if err := os.RemoveAll(target); err != nil {
			return err
		}
	}
	if header.Typeflag == tar.TypeLink {
		source, err := t.resolve(header.Linkname)
		if err != nil {
			return err
		}
		if err := os.Link(source, target); !errors.Is(err, os.ErrNotExist) {
			return err
		}
		return fmt.Errorf("%w: it links to %.200q, which is not in the image", ErrUnusable, header.Linkname)
	}
	if header.Typeflag == tar.TypeDir {
		if err := t.makeDirs(target); err != nil {
			return err
		}
	}
	err = filetree.Create(target, header, func(f *os.File) error { return fill(f, content, t.buf, header.Size) })
	if errors.Is(err, filetree.ErrUnknownType) {
		return fmt.Errorf("%w: %w", ErrUnusable, err)
	}
	return err
}

// makeDirs creates dir and its missing parents with mode 0755, whatever the umask.
func (t *tree) makeDirs(dir string) error {
	if _, err := os.Lstat(dir); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	if err := cmp.Or(t.charge(dirSize), t.makeDirs(filepath.Dir(dir))); err != nil {
		return err
	}
	return errors.Join(os.Mkdir(dir, 0o755), os.Chmod(dir, 0o755))
}

// hide removes what lower layers put at target.
func (t *tree) hide(target string) error {
	if t.added[target] {
		return t.hideBelow(target)
	}
	return os.RemoveAll(target)
}

func (t *tree) hideBelow(dir string) error {
	if info, err := os.Lstat(dir); err != nil || !info.IsDir() {
		return nil //nolint:nilerr // Nothing is there to hide.
	}
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		err = errors.Join(err, t.hide(filepath.Join(dir, entry.Name())))
	}
	return err
}
