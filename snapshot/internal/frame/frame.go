// Package frame compresses and encrypts the blobs of a snapshot.
//
// A blob is a random salt followed by frames, each of which is a 32-bit length and that many bytes.
// Frames are independent, so they are coded in parallel, and none can expand beyond MaxData.
//
// A frame is a MinLZ block inside a zstd frame. MinLZ finds the repeats, and leaves zstd little more
// than entropy coding. That takes half the time of the fastest zstd level alone, and the output is 10%
// larger for programs and 30% larger for text.
package frame

import (
	"crypto/cipher"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/klauspost/compress/zstd"
	"github.com/minio/minlz"

	"github.com/torpor/torpor/snapshot/internal/keyring"
	"github.com/torpor/torpor/snapshot/internal/pipeline"
)

const (
	// MaxData is the largest amount of data in a frame.
	MaxData = 512 << 10
	// MaxStored is the largest size of an encoded frame.
	MaxStored = MaxData + 1024
	// SaltSize is the size of the salt at the start of a blob.
	SaltSize = 32

	lengthSize = 4
)

// ErrMalformed marks a blob that breaks the format.
var ErrMalformed = errors.New("malformed blob")

// The constructors' errors are ignored because the options are constant and valid. zstd's checksum is
// off because the blob's digest already covers the data.
var (
	encoder = sync.OnceValue(func() *zstd.Encoder {
		e, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderCRC(false), zstd.WithAllLitEntropyCompression(true),
			zstd.WithWindowSize(MaxData), zstd.WithLowerEncoderMem(true), zstd.WithEncoderConcurrency(pipeline.Workers()))
		return e
	})
	decoder = sync.OnceValue(func() *zstd.Decoder {
		d, _ := zstd.NewReader(nil, zstd.WithDecoderMaxMemory(MaxStored), zstd.WithDecoderConcurrency(pipeline.Workers()))
		return d
	})
	buffers = sync.Pool{New: func() any { return new([MaxStored]byte) }}
)

// Buffer returns an empty buffer that can hold an encoded or a decoded frame.
func Buffer() []byte { return buffers.Get().(*[MaxStored]byte)[:0] }

// Recycle releases a buffer that Buffer, Encode, Next or Decode returned.
func Recycle(buffer []byte) {
	if cap(buffer) == MaxStored {
		buffers.Put((*[MaxStored]byte)(buffer[:MaxStored]))
	}
}

// Codec encodes and decodes the frames of one blob, which are numbered from zero.
type Codec struct {
	Salt [SaltSize]byte
	aead cipher.AEAD
}

// Begin starts a blob by writing its salt. The salt also gives every upload a new digest, so a
// registry cannot substitute a damaged copy that it already has.
func Begin(w io.Writer, key keyring.Key) (c Codec, err error) {
	salt := c.Salt[:]
	// crypto/rand.Read never fails.
	_, _ = rand.Read(salt)
	c.aead, err = key.Cipher(salt)
	if err == nil {
		_, err = w.Write(salt)
	}
	return c, err
}

// Open reads a blob's salt, and returns the codec for its frames.
func Open(r io.Reader, key keyring.Key) (c Codec, err error) {
	salt := c.Salt[:]
	if _, err := io.ReadFull(r, salt); err != nil {
		return c, cutShort(err)
	}
	c.aead, err = key.Cipher(salt)
	return c, err
}

func cutShort(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("%w: it is cut short", ErrMalformed)
	}
	return err
}

func nonce(n uint64) []byte { return binary.BigEndian.AppendUint64(make([]byte, 4, 12), n) }

// Encode returns frame n, prefixed with its length. n is the encryption nonce, so it must not be used
// twice in a blob.
func (c Codec) Encode(n uint64, data []byte) []byte {
	// Encoding fails only for inputs far larger than MaxData.
	block, _ := minlz.Encode(Buffer(), data, minlz.LevelFastest)
	defer Recycle(block)
	out := encoder().EncodeAll(block, Buffer()[:lengthSize])
	if c.aead != nil {
		out = c.aead.Seal(out[:lengthSize], nonce(n), out[lengthSize:], nil)
	}
	binary.BigEndian.PutUint32(out, uint32(len(out)-lengthSize))
	return out
}

// Next reads a frame without decoding it, or returns io.EOF after the last.
func Next(r io.Reader) ([]byte, error) {
	var length [lengthSize]byte
	if n, err := io.ReadFull(r, length[:]); n == 0 && errors.Is(err, io.EOF) {
		return nil, io.EOF
	} else if err != nil {
		return nil, cutShort(err)
	}
	size := binary.BigEndian.Uint32(length[:])
	if size > MaxStored-lengthSize {
		return nil, fmt.Errorf("%w: a frame of %d bytes is larger than any may be", ErrMalformed, size)
	}
	stored := Buffer()[:size]
	_, err := io.ReadFull(r, stored)
	return stored, cutShort(err)
}

// Decode returns the data of frame n, which is never empty, and recycles stored.
func (c Codec) Decode(n uint64, stored []byte) (data []byte, err error) {
	defer Recycle(stored)
	if c.aead != nil {
		stored, err = c.aead.Open(stored[:0], nonce(n), stored, nil)
		if err != nil {
			return nil, fmt.Errorf("%w: frame %d was changed, or is not encrypted with the key that it names", ErrMalformed, n)
		}
	}
	block, err := decoder().DecodeAll(stored, Buffer())
	defer Recycle(block)
	if err == nil {
		// Check the header first, because minlz.Decode also accepts other formats and allocates
		// whatever size a block claims.
		if ours, size, _ := minlz.IsMinLZ(block); !ours || size == 0 || size > MaxData {
			err = errors.New("it is not a MinLZ block of such a size")
		} else {
			data, err = minlz.Decode(Buffer(), block)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("%w: frame %d must hold at most %d KiB: %s", ErrMalformed, n, MaxData>>10, err.Error())
	}
	return data, nil
}
