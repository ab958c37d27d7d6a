// Package ledger is what a node remembers beside a snapshot: the address of each
// of its pages, and the addresses in each pack that a registry has taken.
//
// An address is a hash of a page's content under a key that never leaves the
// node, so nothing in a guest can make two pages collide. All of a ledger can be
// made again, so none of it is synced: what is torn or from a newer release
// counts as absent, and costs only a larger push.
package ledger

import (
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"

	"github.com/minio/highwayhash"
	"github.com/minio/minlz"

	"github.com/torpor/torpor/snapshot/internal/pagemap"
)

// Dir is the ledger's name in a snapshot's directory. No file of a snapshot may begin with a dot.
const Dir = ".pieces"

const (
	keyFile    = "key"
	originFile = "origin"
)

// ErrAbsent means that the ledger does not know.
var ErrAbsent = errors.New("not in the ledger")

// Address names a piece by its content.
type Address [16]byte

// Ledger has one writer at a time.
type Ledger struct {
	dir string
	key []byte
}

// Find returns the ledger of the snapshot in dir, or ErrAbsent.
func Find(dir string) (*Ledger, error) {
	l := &Ledger{dir: filepath.Join(dir, Dir)}
	var err error
	if l.key, err = os.ReadFile(l.path(keyFile)); errors.Is(err, os.ErrNotExist) || err == nil && len(l.key) != highwayhash.Size {
		err = ErrAbsent
	}
	return l, err
}

// Open is Find, and starts an empty ledger if there is none.
func Open(dir string) (*Ledger, error) {
	l, err := Find(dir)
	if !errors.Is(err, ErrAbsent) {
		return l, err
	}
	l.key = make([]byte, highwayhash.Size)
	_, _ = rand.Read(l.key) // Never fails.
	if err := errors.Join(os.RemoveAll(l.dir), os.Mkdir(l.dir, 0o700)); err != nil {
		return nil, err
	}
	return l, os.WriteFile(l.path(keyFile), l.key, 0o600)
}

func (l *Ledger) path(name string) string { return filepath.Join(l.dir, name) }

// Scratch is a directory for temporary files.
func (l *Ledger) Scratch() string { return l.dir }

// Address hashes a page.
func (l *Ledger) Address(page []byte) Address { return highwayhash.Sum128(page, l.key) }

// Origin is the repository that last held all the packs, if any.
func (l *Ledger) Origin() string {
	origin, _ := os.ReadFile(l.path(originFile))
	return string(origin)
}

// SetOrigin records it.
func (l *Ledger) SetOrigin(repository string) error {
	if l.Origin() == repository {
		return nil
	}
	return os.WriteFile(l.path(originFile), []byte(repository), 0o600)
}

// Piece is one entry of a pack.
type Piece struct {
	Address Address
	// Cost is its estimated share of the pack's bytes.
	Cost uint16
}

// Describe lists the pieces in a frame that takes stored bytes. Pieces are
// compressed together, so those bytes are shared out by how a sample of each compresses.
func (l *Ledger) Describe(frame []byte, stored int) []Piece {
	pieces, total := make([]Piece, len(frame)/pagemap.PageSize), 0
	room := make([]byte, 0, 4*sampleSize)
	for n := range pieces {
		page := frame[n*pagemap.PageSize:][:pagemap.PageSize]
		pieces[n] = Piece{l.Address(page), weight(page, room)}
		total += int(pieces[n].Cost)
	}
	shared, seen := 0, 0
	for n := range pieces {
		seen += int(pieces[n].Cost)
		share := min(stored*seen/total-shared, 1<<16-1)
		pieces[n].Cost, shared = uint16(share), shared+share
	}
	return pieces
}

const sampleSize = 512

// weight is the cube of the sample's ratio, because what repeats within a small
// sample repeats far more within a frame.
func weight(page, room []byte) uint16 {
	sample := append(append(room, page[1024:][:sampleSize/2]...), page[2560:][:sampleSize/2]...)
	packed, _ := minlz.Encode(sample[sampleSize:], sample, minlz.LevelFastest) // Fails only for megabytes.
	return uint16(1 + len(packed)*len(packed)*len(packed)>>15)
}
