// Package pageindex keeps an index beside each local snapshot. It holds the address of each of the
// snapshot's pages, and the addresses in each pack that has been uploaded.
//
// An address is a hash of a page's content under a key that never leaves the node, so a guest cannot
// make two pages collide. An index can always be rebuilt, so its files are not synced. A file that is
// torn or from a newer release counts as absent, which only makes the next push larger.
package pageindex

import (
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"

	"github.com/minio/highwayhash"
	"github.com/minio/minlz"

	"github.com/torpor/torpor/snapshot/internal/pagemap"
)

// Dir is the index's subdirectory in a snapshot's directory. It cannot clash with the snapshot's
// files, whose names may not begin with a dot.
const Dir = ".pieces"

const (
	keyFile    = "key"
	originFile = "origin"
)

// ErrAbsent means that the index, or the requested part of it, is missing or unusable.
var ErrAbsent = errors.New("not in the page index")

// Address identifies a page by its content.
type Address [16]byte

// Index is the page index of one snapshot directory. It allows one writer at a time.
type Index struct {
	dir string
	key []byte
}

// Find returns the index of the snapshot in dir, or ErrAbsent.
func Find(dir string) (*Index, error) {
	x := &Index{dir: filepath.Join(dir, Dir)}
	var err error
	x.key, err = os.ReadFile(x.path(keyFile))
	if errors.Is(err, os.ErrNotExist) || err == nil && len(x.key) != highwayhash.Size {
		err = ErrAbsent
	}
	return x, err
}

// Open is like Find, but creates an empty index if there is none.
func Open(dir string) (*Index, error) {
	x, err := Find(dir)
	if !errors.Is(err, ErrAbsent) {
		return x, err
	}
	x.key = make([]byte, highwayhash.Size)
	// crypto/rand.Read never fails.
	_, _ = rand.Read(x.key)
	if err := errors.Join(os.RemoveAll(x.dir), os.Mkdir(x.dir, 0o700)); err != nil {
		return nil, err
	}
	return x, os.WriteFile(x.path(keyFile), x.key, 0o600)
}

func (x *Index) path(name string) string { return filepath.Join(x.dir, name) }

// Scratch returns a directory for temporary files.
func (x *Index) Scratch() string { return x.dir }

// Address hashes a page.
func (x *Index) Address(page []byte) Address { return highwayhash.Sum128(page, x.key) }

// Origin returns the repository that last held all the packs, or "" if there is none.
func (x *Index) Origin() string {
	origin, _ := os.ReadFile(x.path(originFile))
	return string(origin)
}

// SetOrigin records the repository that holds all the packs.
func (x *Index) SetOrigin(repository string) error {
	if x.Origin() == repository {
		return nil
	}
	return os.WriteFile(x.path(originFile), []byte(repository), 0o600)
}

// StoredPage is one page in a pack.
type StoredPage struct {
	Address Address
	// Cost is the page's estimated share of the pack's compressed size.
	Cost uint16
}

// Describe lists the pages of a frame whose encoded size is stored. The pages are compressed together,
// so that size is divided among them by how well a sample of each compresses.
func (x *Index) Describe(frame []byte, stored int) []StoredPage {
	storedPages, total := make([]StoredPage, len(frame)/pagemap.PageSize), 0
	room := make([]byte, 0, 4*sampleSize)
	for n := range storedPages {
		page := frame[n*pagemap.PageSize:][:pagemap.PageSize]
		storedPages[n] = StoredPage{x.Address(page), weight(page, room)}
		total += int(storedPages[n].Cost)
	}
	shared, seen := 0, 0
	for n := range storedPages {
		seen += int(storedPages[n].Cost)
		share := min(stored*seen/total-shared, 1<<16-1)
		storedPages[n].Cost = uint16(share)
		shared += share
	}
	return storedPages
}

const sampleSize = 512

// weight estimates a page's relative compressed size. It cubes the size of a compressed sample,
// because data that repeats within a small sample repeats far more within a frame.
func weight(page, room []byte) uint16 {
	sample := append(append(room, page[1024:][:sampleSize/2]...), page[2560:][:sampleSize/2]...)
	// Encoding fails only for inputs of several megabytes.
	packed, _ := minlz.Encode(sample[sampleSize:], sample, minlz.LevelFastest)
	return uint16(1 + len(packed)*len(packed)*len(packed)>>15)
}
