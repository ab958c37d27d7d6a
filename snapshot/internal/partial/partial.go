// Package partial keeps track of a snapshot directory whose files still lack pages.
//
// A bitmap says which pages are present. A page becomes so when its frame has arrived, or when a guest has overwritten it,
// and no download touches it after that. The bitmap that is in use is not synced, so it counts only until the host
// restarts. Sync keeps a second one, which never claims more than the disk has.
package partial

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/snapshot/internal/frame"
	"github.com/torpor/torpor/snapshot/internal/pageindex"
	"github.com/torpor/torpor/snapshot/internal/pagemap"
	"github.com/torpor/torpor/snapshot/internal/scratch"
)

// Dir is the subdirectory of a snapshot's directory that holds this package's files.
const Dir = ".partial"

const (
	version = 1
	// The directory lacks pages exactly as long as this file exists.
	sourceFile = "source.json"
	liveFile   = "present"
	syncedFile = "present.synced"
	// bootFile holds the ID of the host's boot in which liveFile counts.
	bootFile = "boot"

	pageSize = pagemap.PageSize
	// FramePages is how many stored pages a frame has, unless it is the last of its pack.
	FramePages = frame.MaxData / pageSize
)

// ErrWhole means that the directory lacks nothing.
var ErrWhole = errors.New("the copy is whole")

// Source says where the pages come from. Its JSON is a stored format.
type Source struct {
	Version int `json:"version"`
	// Snapshot is the ID of the snapshot. Another artifact of the same snapshot may take this one's place.
	Snapshot string `json:"snapshot"`
	// Name and Tag are where the artifact is kept from the registry's garbage collector.
	Name string `json:"name"`
	Tag  string `json:"tag"`
	// Config is the digest of the artifact's config, and Key the ID of the key that encrypts it.
	Config string           `json:"config"`
	Key    string           `json:"key,omitempty"`
	Files  []File           `json:"files"`
	Pages  int64            `json:"pages"`
	Packs  []pageindex.Pack `json:"packs"`
}

// File is one file of the snapshot, at the size that it has there.
type File struct {
	Name string `json:"name"`
	Size int64  `json:"size"`
}

// Frames returns how many frames a pack has.
func Frames(pack pageindex.Pack) int { return int((pack.Pages + FramePages - 1) / FramePages) }

// Frame is a frame of the pack at a position in Source.Packs.
type Frame struct{ Pack, N int }

func path(dir, name string) string { return filepath.Join(dir, Dir, name) }

// Lacks reports whether the snapshot directory lacks pages.
func Lacks(dir string) (bool, error) {
	_, err := os.Stat(path(dir, sourceFile))
	if errors.Is(err, os.ErrNotExist) {
		return false, nil
	}
	return true, err
}

// ReadSource returns ErrWhole if the directory lacks nothing.
func ReadSource(dir string) (Source, error) {
	source, err := durable.Read[Source](path(dir, sourceFile), version)
	if errors.Is(err, os.ErrNotExist) {
		err = ErrWhole
	}
	return source, err
}

// Copy is an open directory that lacks pages. Only one process may have it open, and any goroutine may use it.
type Copy struct {
	Source
	dir string
	// files are in the order of Source.Files.
	files []*os.File
	plan
	// addresses has a pageindex.StoredPage for each stored page, which is zero until its frame has arrived.
	addresses *os.File
	present   bitmap
	frees     []func()

	// installing is held for reading by each download's write, and for writing by a guest's write to pages that are absent.
	installing sync.RWMutex
	// frameLocks keep a frame that arrives twice from being written after its pages have come into use.
	frameLocks [64]sync.Mutex
}

// Open returns ErrWhole if the directory lacks nothing.
func Open(dir string) (_ *Copy, err error) {
	c := &Copy{dir: dir}
	c.Source, err = ReadSource(dir)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			c.Close()
		}
	}()
	for _, file := range c.Files {
		f, err := c.open(filepath.Join(dir, file.Name))
		if err != nil {
			return nil, err
		}
		c.files = append(c.files, f)
	}
	c.addresses, err = c.open(path(dir, c.addressesFile()))
	if err == nil {
		err = c.loadPlan()
	}
	if err == nil {
		err = c.loadBitmap()
	}
	if err != nil {
		return nil, fmt.Errorf("open the part of a snapshot that has been pulled: %w", err)
	}
	return c, nil
}

func (c *Copy) open(path string) (*os.File, error) {
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err == nil {
		c.frees = append(c.frees, func() { _ = f.Close() }) // Sync reports the errors of writes.
	}
	return f, err
}

// mapped maps all of a file until Close.
func (c *Copy) mapped(f *os.File, protection int) ([]byte, error) {
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	data, free, err := scratch.Map(f, info.Size(), protection)
	if err == nil {
		c.frees = append(c.frees, free)
	}
	return data, err
}

func (c *Copy) loadBitmap() error {
	live, err := c.open(path(c.dir, liveFile))
	if err != nil {
		return err
	}
	data, err := c.mapped(live, unix.PROT_READ|unix.PROT_WRITE)
	if err != nil {
		return err
	}
	if int64(len(data)) != bitmapBytes(c.Pages) {
		return fmt.Errorf("%s has the wrong size", live.Name())
	}
	c.present = scratch.As[uint64](data)
	if thisBoot(c.dir) {
		return nil
	}
	synced, err := os.ReadFile(path(c.dir, syncedFile))
	if err != nil {
		return err
	}
	clear(data)
	copy(data, synced)
	// The addresses are never synced, and may be torn.
	if err := errors.Join(c.addresses.Truncate(0), sparse.Reserve(c.addresses.Name(), c.addressBytes())); err != nil {
		return err
	}
	return noteBoot(c.dir)
}

// Distrust has the next Open go back to what has been synced, as after a restart of the host.
func Distrust(dir string) error { return os.RemoveAll(path(dir, bootFile)) }

const bootID = "/proc/sys/kernel/random/boot_id"

func thisBoot(dir string) bool {
	now, err := os.ReadFile(bootID)
	then, _ := os.ReadFile(path(dir, bootFile))
	return err == nil && string(now) == string(then)
}

func noteBoot(dir string) error {
	now, err := os.ReadFile(bootID)
	if err != nil {
		return err
	}
	return os.WriteFile(path(dir, bootFile), now, 0o600)
}

// Close frees the copy, and syncs nothing.
func (c *Copy) Close() {
	for _, free := range c.frees {
		free()
	}
}
