package snapshot

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/klauspost/compress/zstd"

	"github.com/torpor/torpor/snapshot/internal/ledger"
)

// An artifact of version 1 is only read. It has a layer for each file: a zstd
// stream of extents in ascending order, each a header and its data. An empty
// extent at the file's size ends it.
const (
	artifactTypeV1 = "application/vnd.torpor.snapshot.v1+json"
	layerTypeV1    = "application/vnd.torpor.file.v1+zstd"
)

const (
	maxExtent = 1 << 20
	maxWindow = 16 << 20
)

type extent struct {
	Offset uint64
	Length uint32
}

func (s *Stored) takeLayersV1(layers []v1.Descriptor) error {
	if len(layers) != len(s.Files) {
		return fmt.Errorf("it has %d layers for %d files", len(layers), len(s.Files))
	}
	for n, layer := range layers {
		// No data grows this much by being compressed.
		if layer.MediaType != layerTypeV1 || layer.Size < 0 || layer.Size > 2*s.Files[n].Size+1024 {
			return fmt.Errorf("the layer of %s has the wrong type or size", s.Files[n].Name)
		}
		s.layers = append(s.layers, ledger.Blob{Digest: layer.Digest, Size: layer.Size})
	}
	return nil
}

type writerAt func([]byte, int64) (int, error)

func (w writerAt) WriteAt(data []byte, offset int64) (int, error) { return w(data, offset) }

func (p *pull) fetchV1(ctx context.Context) error {
	// This format does not say how much it holds.
	written := int64(0)
	for n, file := range p.stored.Files {
		into := writerAt(func(data []byte, offset int64) (int, error) {
			if written += int64(len(data)); p.files == nil {
				return len(data), nil
			} else if written > p.room {
				return 0, p.noRoom(p.files[n].Name())
			}
			return p.files[n].WriteAt(data, offset)
		})
		if err := p.read(ctx, p.stored.layers[n], func(blob io.Reader) error { return readLayer(blob, into, file.Size) }); err != nil {
			return fmt.Errorf("%s: %w", file.Name, err)
		}
	}
	return nil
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
