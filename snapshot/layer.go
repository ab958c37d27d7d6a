package snapshot

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/klauspost/compress/zstd"

	"github.com/torpor/torpor/internal/sparse"
)

// A layer is one file without its zero pages: a zstd stream of extents in
// ascending order, each a header and its data. An empty extent at the file's
// size ends it.
const layerType types.MediaType = "application/vnd.torpor.file.v1+zstd"

const (
	maxExtent = sparse.MaxRun
	maxWindow = 16 << 20
)

type extent struct {
	Offset uint64
	Length uint32
}

func writeLayer(ctx context.Context, w io.Writer, f *os.File, size int64) error {
	z, err := zstd.NewWriter(w, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(2))
	if err != nil {
		return err
	}
	write := func(offset int64, data []byte) error {
		if err := binary.Write(z, binary.BigEndian, extent{uint64(offset), uint32(len(data))}); err != nil {
			return err
		}
		_, err := z.Write(data)
		return err
	}
	if err = sparse.Walk(ctx, f, write); err == nil {
		err = write(size, nil)
	}
	return errors.Join(err, z.Close())
}

// readLayer reads r to its end, and writes no more than size bytes.
func readLayer(r io.Reader, into io.WriterAt, size int64) error {
	z, err := zstd.NewReader(r, zstd.WithDecoderMaxWindow(maxWindow), zstd.WithDecoderConcurrency(1))
	if err != nil {
		return err
	}
	defer z.Close()
	buf := make([]byte, maxExtent)
	for end := uint64(0); ; {
		var e extent
		if err := binary.Read(z, binary.BigEndian, &e); err != nil {
			return fmt.Errorf("read the extent after byte %d: %w", end, err)
		}
		if e.Length == 0 && e.Offset == uint64(size) {
			// Only at its end has a registry's blob been checked against its digest.
			if n, err := z.Read(buf[:1]); n > 0 || !errors.Is(err, io.EOF) {
				return errors.Join(errors.New("the layer does not end after its last extent"), err)
			}
			return nil
		}
		if e.Length == 0 || e.Length > maxExtent || e.Offset < end || e.Offset > uint64(size) || uint64(e.Length) > uint64(size)-e.Offset {
			return fmt.Errorf("%w: an extent of %d bytes at %d is out of order or out of bounds", ErrUnreadable, e.Length, e.Offset)
		}
		if _, err := io.ReadFull(z, buf[:e.Length]); err != nil {
			return fmt.Errorf("read the extent at byte %d: %w", e.Offset, err)
		}
		if _, err := into.WriteAt(buf[:e.Length], int64(e.Offset)); err != nil {
			return err
		}
		end = e.Offset + uint64(e.Length)
	}
}

// stagedLayer is a layer in a file without a name, which a crash leaves no trace of.
type stagedLayer struct {
	file   *os.File
	digest v1.Hash
	size   int64
}

func stageLayer(ctx context.Context, path string, size int64) (*stagedLayer, error) {
	in, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer in.Close()
	out, err := os.OpenFile(path+"~staged", os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return nil, err
	}
	l, sum := &stagedLayer{file: out}, sha256.New()
	if err = os.Remove(out.Name()); err == nil {
		err = writeLayer(ctx, io.MultiWriter(out, sum), in, size)
	}
	if err == nil {
		l.size, err = out.Seek(0, io.SeekCurrent)
	}
	if err != nil {
		return nil, errors.Join(err, out.Close())
	}
	l.digest = v1.Hash{Algorithm: "sha256", Hex: hex.EncodeToString(sum.Sum(nil))}
	return l, nil
}

func (l *stagedLayer) Digest() (v1.Hash, error)            { return l.digest, nil }
func (l *stagedLayer) Size() (int64, error)                { return l.size, nil }
func (l *stagedLayer) MediaType() (types.MediaType, error) { return layerType, nil }

func (l *stagedLayer) Compressed() (io.ReadCloser, error) {
	return io.NopCloser(io.NewSectionReader(l.file, 0, l.size)), nil
}
