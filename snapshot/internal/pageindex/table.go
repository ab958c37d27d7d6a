package pageindex

import (
	"bufio"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"errors"
	"hash"
	"hash/crc32"
	"io"
	"math"
	"os"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/snapshot/internal/scratch"
)

// A table is a file that holds little-endian rows, a JSON label, the label's length, and a CRC-32C of
// all those.
const (
	tableVersion = 1
	tailSize     = 8
	maxLabel     = 1 << 16
	draftPrefix  = "draft-"
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

type label[T any] struct {
	Version int `json:"version"`
	// Index identifies the index's key, so that a table made under another key is rejected.
	Index string `json:"ledger"`
	About T      `json:"about"`
}

func (x *Index) id() string {
	address := x.Address(nil)
	return hex.EncodeToString(address[:8])
}

// Draft is a table being written.
type Draft struct {
	*bufio.Writer
	index *Index
	file  *os.File
	sum   hash.Hash32
}

// Draft starts a table. The caller must Close it.
func (x *Index) Draft() (*Draft, error) {
	f, err := os.CreateTemp(x.dir, draftPrefix)
	if err != nil {
		return nil, err
	}
	sum := crc32.New(castagnoli)
	return &Draft{bufio.NewWriterSize(io.MultiWriter(f, sum), 64<<10), x, f, sum}, nil
}

// Close removes a draft that was not kept. It may be called on nil.
func (d *Draft) Close() {
	if d != nil {
		_ = d.file.Close()
		_ = os.Remove(d.file.Name())
	}
}

// Written returns a reader for what has been written to the draft so far.
func (d *Draft) Written() (io.Reader, error) {
	return io.NewSectionReader(d.file, 0, math.MaxInt64), d.Flush()
}

func keep[T any](d *Draft, name string, about T) error {
	text, err := json.Marshal(label[T]{tableVersion, d.index.id(), about})
	if err != nil {
		return err
	}
	_, _ = d.Write(binary.LittleEndian.AppendUint32(text, uint32(len(text)))) // Flush reports any error.
	if err := d.Flush(); err != nil {
		return err
	}
	if _, err := d.file.Write(binary.LittleEndian.AppendUint32(nil, d.sum.Sum32())); err != nil {
		return err
	}
	// Remove the old table first, because renaming over a file makes ext4 flush the new one.
	if err := os.RemoveAll(d.index.path(name)); err != nil {
		return err
	}
	return os.Rename(d.file.Name(), d.index.path(name))
}

// table is an open table, mapped into memory.
type table[T any] struct {
	about T
	rows  []byte
	whole []byte
	free  func()
}

// openTable reads only a table's label and does not verify the checksum, so its cost does not depend
// on the number of rows.
func openTable[T any](x *Index, name string) (*table[T], error) {
	f, err := os.Open(x.path(name))
	if errors.Is(err, os.ErrNotExist) {
		return nil, ErrAbsent
	} else if err != nil {
		return nil, err
	}
	defer f.Close()
	size, err := f.Seek(0, io.SeekEnd)
	if err != nil {
		return nil, err
	} else if size < tailSize {
		return nil, ErrAbsent
	}
	t := &table[T]{}
	t.whole, t.free, err = scratch.Map(f, size, unix.PROT_READ)
	if err != nil {
		return nil, err
	}
	end := size - tailSize
	if length := int64(binary.LittleEndian.Uint32(t.whole[end:])); length <= min(end, maxLabel) {
		if found, err := durable.Decode[label[T]](t.whole[end-length:end], tableVersion); err == nil && found.Index == x.id() {
			t.about, t.rows = found.About, t.whole[:end-length]
			return t, nil
		}
	}
	t.free()
	return nil, ErrAbsent
}

// readTable is like openTable, and also verifies the checksum. Callers that use the rows need it.
func readTable[T any](x *Index, name string) (*table[T], error) {
	t, err := openTable[T](x, name)
	if err != nil {
		return nil, err
	}
	_ = unix.Madvise(t.whole, unix.MADV_POPULATE_READ) // That is only faster than a fault for every few pages.
	if end := len(t.whole) - crc32.Size; crc32.Checksum(t.whole[:end], castagnoli) != binary.LittleEndian.Uint32(t.whole[end:]) {
		t.free()
		return nil, ErrAbsent
	}
	return t, nil
}
