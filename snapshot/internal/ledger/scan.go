package ledger

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/snapshot/internal/frame"
	"github.com/torpor/torpor/snapshot/internal/pagemap"
	"github.com/torpor/torpor/snapshot/internal/pipeline"
)

const (
	jobBytes = 4 << 20
	// readBytes is hashed while it is still in the processor's cache.
	readBytes = 128 << 10
)

var zeroPage [pagemap.PageSize]byte

// stretch is whole pages of one file.
type stretch struct {
	file       int
	start, end int64
}

type scanned struct {
	pages []Page
	bytes int64
}

// Scan passes on, in order, the pages that are not zero, and how many bytes it
// read to find them. It does not read holes.
func (l *Ledger) Scan(ctx context.Context, files []*os.File, use func(pages []Page, bytes int64) error) error {
	jobs := func(yield func(pipeline.Job[scanned]) bool) {
		var batch []stretch
		var size int64
		flush := func() bool {
			taken := batch
			batch, size = nil, 0
			return yield(func() (scanned, error) { return l.scan(files, taken) })
		}
		for n, f := range files {
			done := int64(0)
			for extent, err := range sparse.Extents(f) {
				if err != nil {
					yield(pipeline.Failed[scanned](err))
					return
				}
				// A file system's blocks may be smaller than a page.
				start := max(done, extent.Start/pagemap.PageSize*pagemap.PageSize)
				for done = (extent.End + pagemap.PageSize - 1) / pagemap.PageSize * pagemap.PageSize; start < done; {
					end := min(done, start+jobBytes-size)
					batch, size, start = append(batch, stretch{n, start, end}), size+end-start, end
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

func (l *Ledger) scan(files []*os.File, batch []stretch) (scanned, error) {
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
					found.pages = append(found.pages, Page{pagemap.At(s.file, offset), l.Address(page)})
				}
			}
		}
	}
	return found, nil
}

// ReadPages fills data, with zeros beyond the end of the file.
func ReadPages(f *os.File, data []byte, offset int64) error {
	n, err := f.ReadAt(data, offset)
	if errors.Is(err, io.EOF) {
		clear(data[n:])
		return nil
	}
	return err
}
