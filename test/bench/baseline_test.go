package bench

import (
	"bytes"
	"context"
	"io"
	"os"
	"path/filepath"
	"sync"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/klauspost/compress/zstd"
	"golang.org/x/sync/errgroup"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

const (
	chunkSize    = 32 << 20
	baselineJobs = 8
)

// baseline is what Torpor's transfers are compared with. It moves a snapshot as a well-tuned general tool would: whole files
// in large chunks, with the fastest zstd and SHA-256, eight at a time, skipping blobs that exist. It reads no holes and
// writes no zeros, and its time includes no pause and no manifest.
type baseline struct {
	*rig.Rig
	repository name.Repository
	files      []snapshot.File
	chunks     []*chunk
}

type chunk struct {
	file    int
	offset  int64
	extents []sparse.Extent
	digest  v1.Hash
}

var (
	chunkBuffers = sync.Pool{New: func() any { return new([chunkSize + chunkSize/64]byte) }}
	fastest, _   = zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest))
	unzstd, _    = zstd.NewReader(nil, zstd.WithDecoderConcurrency(0))
)

func chunkBuffer() (buffer []byte, done func()) {
	whole := chunkBuffers.Get().(*[chunkSize + chunkSize/64]byte)
	return whole[:0], func() { chunkBuffers.Put(whole) }
}

func newBaseline(r *rig.Rig, repository string) *baseline {
	return &baseline{Rig: r, repository: testenv.Value(name.NewRepository(repository))(r)}
}

func (b *baseline) each(do func(context.Context, *chunk) error) {
	jobs, ctx := errgroup.WithContext(b.Ctx)
	jobs.SetLimit(baselineJobs)
	for _, c := range b.chunks {
		jobs.Go(func() error { return do(ctx, c) })
	}
	testenv.Must(b, jobs.Wait())
}

func (b *baseline) push(dir string) {
	b.files, b.chunks = testenv.Value(snapshot.Open(dir))(b).Files, nil
	var files []*os.File
	for n, file := range b.files {
		f := testenv.Value(os.Open(filepath.Join(dir, file.Name)))(b)
		defer f.Close()
		files = append(files, f)
		var last *chunk
		for extent, err := range sparse.Extents(f) {
			testenv.Must(b, err)
			for start := extent.Start; start < extent.End; start = last.offset + chunkSize {
				if last == nil || start >= last.offset+chunkSize {
					last = &chunk{file: n, offset: start / chunkSize * chunkSize}
					b.chunks = append(b.chunks, last)
				}
				last.extents = append(last.extents, sparse.Extent{Start: start, End: min(extent.End, last.offset+chunkSize)})
			}
		}
	}
	pusher := testenv.Value(remote.NewPusher())(b)
	b.each(func(ctx context.Context, c *chunk) (err error) {
		data, done := chunkBuffer()
		defer done()
		for _, e := range c.extents {
			clear(data[len(data) : e.Start-c.offset])
			data = data[:e.End-c.offset]
			if _, err := files[c.file].ReadAt(data[e.Start-c.offset:], e.Start); err != nil {
				return err
			}
		}
		packed, done := chunkBuffer()
		defer done()
		layer := static.NewLayer(fastest.EncodeAll(data, packed), types.OCILayerZStd)
		c.digest, err = layer.Digest()
		if err != nil {
			return err
		}
		return pusher.Upload(ctx, b.repository, layer)
	})
}

// pull writes what was last pushed, durably, as the node does.
func (b *baseline) pull(dir string) {
	var files []*os.File
	for _, file := range b.files {
		f := testenv.Value(os.Create(filepath.Join(dir, file.Name)))(b)
		defer f.Close()
		testenv.Must(b, f.Truncate(file.Size))
		files = append(files, f)
	}
	puller := testenv.Value(remote.NewPuller(remote.WithJobs(baselineJobs)))(b)
	b.each(func(ctx context.Context, c *chunk) error {
		layer, err := puller.Layer(ctx, b.repository.Digest(c.digest.String()))
		if err != nil {
			return err
		}
		blob, err := layer.Compressed()
		if err != nil {
			return err
		}
		defer blob.Close()
		room, done := chunkBuffer()
		defer done()
		packed := bytes.NewBuffer(room)
		if _, err := io.Copy(packed, blob); err != nil {
			return err
		}
		data, done := chunkBuffer()
		defer done()
		data, err = unzstd.DecodeAll(packed.Bytes(), data)
		if err != nil {
			return err
		}
		return sparse.Runs(c.offset, data, func(offset int64, run []byte) error {
			_, err := files[c.file].WriteAt(run, offset)
			return err
		})
	})
	for _, f := range files {
		testenv.Must(b, f.Sync())
	}
}
