package frame

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"io"

	"github.com/torpor/torpor/snapshot/internal/keyring"
)

// Sum is a SHA-256 cut to 128 bits, or an authentication tag.
type Sum [16]byte

// SumOf hashes data.
func SumOf(data []byte) Sum {
	whole := sha256.Sum256(data)
	return Sum(whole[:len(Sum{})])
}

// Table lists the frames of a blob, so that any of them can be fetched and verified without the others.
type Table struct {
	Salt    [SaltSize]byte
	Entries []Entry
}

// Entry describes one frame.
type Entry struct {
	// Size includes the frame's length prefix.
	Size uint32
	Sum  Sum
	// Block and Content are for a frame that is a copy of a part of a base file. That part begins at Block times MaxData,
	// and Content is its SumOf.
	Block   uint32
	Content Sum
}

// Describe returns the entry of an encoded frame, which is given without its length prefix. An encrypted frame ends
// with a tag that only this frame of this blob decrypts with, so it need not be hashed.
func (c Codec) Describe(stored []byte) Entry {
	e := Entry{Size: uint32(lengthSize + len(stored))}
	if c.aead != nil && len(stored) >= len(e.Sum) {
		e.Sum = Sum(stored[len(stored)-len(e.Sum):])
	} else {
		e.Sum = SumOf(stored)
	}
	return e
}

// Body returns what Encode has returned, without the length prefix.
func Body(encoded []byte) []byte { return encoded[lengthSize:] }

// Matches reports whether both entries are of the same encoded frame.
func (e Entry) Matches(other Entry) bool { return e.Size == other.Size && e.Sum == other.Sum }

// Offset returns where frame n begins in the blob.
func (t Table) Offset(n int) int64 {
	offset := int64(SaltSize)
	for _, e := range t.Entries[:n] {
		offset += int64(e.Size)
	}
	return offset
}

// Encode returns the table as a blob of its own.
func (t Table) Encode(key keyring.Key) ([]byte, error) {
	plain, err := binary.Append(t.Salt[:], binary.BigEndian, t.Entries)
	if err != nil {
		return nil, err
	}
	var blob bytes.Buffer
	err = Write(&blob, key, bytes.NewReader(plain))
	return blob.Bytes(), err
}

// MaxTableBytes returns the most that Encode returns for the given number of frames.
func MaxTableBytes(frames int64) int64 { return 2*frames*int64(binary.Size(Entry{})) + 4096 }

// DecodeTable reverses Encode for a table of the given number of frames.
func DecodeTable(blob []byte, key keyring.Key, frames int64) (t Table, err error) {
	plain, err := NewReader(bytes.NewReader(blob), key)
	if err != nil {
		return t, err
	}
	t.Entries = make([]Entry, frames)
	if _, err := io.ReadFull(plain, t.Salt[:]); err != nil {
		return t, cutShort(err)
	}
	if err := binary.Read(plain, binary.BigEndian, t.Entries); err != nil {
		return t, cutShort(err)
	}
	for n, e := range t.Entries {
		if e.Size <= lengthSize || e.Size > MaxStored {
			return t, fmt.Errorf("%w: its table gives frame %d a size of %d bytes", ErrMalformed, n, e.Size)
		}
	}
	return t, nil
}
