package frame

import (
	"bytes"
	"errors"
	"io"

	"github.com/torpor/torpor/snapshot/internal/keyring"
)

// Write encodes everything from data as one blob.
func Write(w io.Writer, key keyring.Key, data io.Reader) error {
	codec, err := Begin(w, key)
	if err != nil {
		return err
	}
	part := Buffer()[:MaxData]
	defer Recycle(part)
	for n := uint64(0); ; n++ {
		size, err := io.ReadFull(data, part)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil && !errors.Is(err, io.ErrUnexpectedEOF) {
			return err
		}
		stored := codec.Encode(n, part[:size])
		if _, err := w.Write(stored); err != nil {
			return err
		}
		Recycle(stored)
	}
}

type reader struct {
	from  io.Reader
	codec Codec
	n     uint64
	data  []byte
	left  bytes.Reader
}

// NewReader returns the data of a blob's frames, one after another.
func NewReader(blob io.Reader, key keyring.Key) (io.Reader, error) {
	codec, err := Open(blob, key)
	return &reader{from: blob, codec: codec}, err
}

func (r *reader) Read(p []byte) (int, error) {
	if r.left.Len() == 0 {
		Recycle(r.data)
		r.data = nil
		stored, err := Next(r.from)
		if err != nil {
			return 0, err
		}
		r.data, err = r.codec.Decode(r.n, stored)
		if err != nil {
			return 0, err
		}
		r.n++
		r.left.Reset(r.data)
	}
	return r.left.Read(p)
}
