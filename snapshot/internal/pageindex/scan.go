package pageindex

import (
	"bytes"
	"context"
	"errors"
	"io"
	"iter"
	"os"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/snapshot/internal/frame"
	"github.com/torpor/torpor/snapshot/internal/pagemap"
	"github.com/torpor/torpor/snapshot/internal/pipeline"
)

const (
	jobBytes = 4 << 20
	// readBytes is the size of one read. It is small enough to be hashed while it is still in the
	// CPU's cache.
	readBytes = 128 << 10
)

var zeroPage [pagemap.PageSize]byte

// stretch is a range of whole pages in one file.
type stretch struct {
	file       int
	start, end int64
}

type scanned struct {
	pages []Page
	bytes int64
}

// Scan hashes the non-zero pages of the files, and passes them to use in order, with the number of
// bytes read. It skips holes.
func (x *Index) Scan(ctx context.Context, files []*os.File, use func(pages []Page, bytes int64) error) error {
	all := func(yield func(int, sparse.Set) bool) {
		for n := 0; n < len(files) && yield(n, Everything); {
			n++
		}
	}
	return x.scanParts(ctx, files, all, use)
}

// scanParts is Scan for the given parts of the files at the given positions.
func (x *Index) scanParts(ctx context.Context, files []*os.File, parts iter.Seq2[int, sparse.Set], use func(pages []Page, bytes int64) error) error {
	jobs := func(yield func(pipeline.Job[scanned]) bool) {
		var batch []stretch
		var size int64
		flush := func() bool {
			taken := batch
			batch, size = nil, 0
			return yield(func() (scanned, error) { return x.scan(files, taken) })
		}
		for n, wanted := range parts {
			done := int64(0)
			for extent, err := range sparse.DataIn(files[n], wanted) {
				if err != nil {
					yield(pipeline.Failed[scanned](err))
					return
				}
				// A file system's blocks may be smaller than a page.
				start := max(done, extent.Start/pagemap.PageSize*pagemap.PageSize)
				done = (extent.End + pagemap.PageSize - 1) / pagemap.PageSize * pagemap.PageSize
				for start < done {
					end := min(done, start+jobBytes-size)
					batch = append(batch, stretch{n, start, end})
					size += end - start
					start = end
					if size == jobBytes && !flush() {
						return
					}
				}
			}
		}
		flush()
	}
	return pipeline.Run(ctx, 2*pipeline.Workers(), jobs, func(s scanned) error { return use(s.pages, s.bytes) })
}

func (x *Index) scan(files []*os.File, batch []stretch) (scanned, error) {
	buffer := frame.Buffer()
	defer frame.Recycle(buffer)
	found := scanned{pages: make([]Page, 0, jobBytes/pagemap.PageSize)}
	for _, s := range batch {
		found.bytes += s.end - s.start
		for offset := s.start; offset < s.end; {
			data := buffer[:min(s.end-offset, readBytes)]
			if err := ReadPages(files[s.file], data, offset); err != nil {
				return found, err
			}
			for ; len(data) > 0; data, offset = data[pagemap.PageSize:], offset+pagemap.PageSize {
				if page := data[:pagemap.PageSize]; !bytes.Equal(page, zeroPage[:]) {
					found.pages = append(found.pages, Page{pagemap.At(s.file, offset), x.Address(page)})
				}
			}
		}
	}
	return found, nil
}

// ReadPages fills data from the file at offset, with zeros for any part beyond its end.
func ReadPages(f *os.File, data []byte, offset int64) error {
	n, err := f.ReadAt(data, offset)
	if errors.Is(err, io.EOF) {
		clear(data[n:])
		return nil
	}
	return err
}
