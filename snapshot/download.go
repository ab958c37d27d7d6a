package snapshot

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/torpor/torpor/snapshot/internal/frame"
	"github.com/torpor/torpor/snapshot/internal/keyring"
	"github.com/torpor/torpor/snapshot/internal/pageindex"
	"github.com/torpor/torpor/snapshot/internal/partial"
	"github.com/torpor/torpor/snapshot/internal/pipeline"
)

// maxGap is how many frames in a row a request reads and drops, where the alternative is another request.
const maxGap = 2

// download fetches single frames into a directory that lacks pages, and verifies each before it is used.
// Any goroutine may use it.
type download struct {
	dir    string
	key    keyring.Key
	copy   *partial.Copy
	index  *pageindex.Index
	meter  *meter
	tables []cachedTable
}

type cachedTable struct {
	sync.Mutex
	frame.Table
}

// hooks follow a fetch. Either may be nil.
type hooks struct {
	// beforeRead may hold the download back before each frame.
	beforeRead func()
	installed  func(partial.Frame)
}

func openDownload(dir string, key keyring.Key, m *meter) (d *download, err error) {
	d = &download{dir: dir, key: key, meter: m}
	d.index, err = pageindex.Open(dir)
	if err != nil {
		return nil, err
	}
	d.copy, err = partial.Open(dir)
	if err != nil {
		return nil, err
	}
	d.tables = make([]cachedTable, len(d.copy.Packs))
	return d, nil
}

func (d *download) needsAny(s span) bool {
	for n := s.first(); n < s.end(); n++ {
		if d.copy.Needs(partial.Frame{Pack: s.pack(), N: n}) {
			return true
		}
	}
	return false
}

func decodeTable(pack pageindex.Pack, key keyring.Key, encoded []byte) (frame.Table, error) {
	if digest, _, err := v1.SHA256(bytes.NewReader(encoded)); err != nil || digest != pack.Table.Digest {
		return frame.Table{}, fmt.Errorf("%w: the table of blob %s does not match its digest", ErrDamaged, pack.Digest)
	}
	frames := partial.Frames(pack)
	table, err := frame.DecodeTable(encoded, key, int64(frames))
	if err == nil && table.Offset(frames) != pack.Size-pack.Table.Size {
		err = fmt.Errorf("%w: its table does not describe it", frame.ErrMalformed)
	}
	return table, blame(pack.Blob, err)
}

// readTable returns the end of a pack, which has yet to be verified.
func readTable(ctx context.Context, blobs blobReader, pack pageindex.Pack) (encoded []byte, err error) {
	err = blobs.ReadRange(ctx, pack.Digest, pack.Size-pack.Table.Size, pack.Table.Size, func(r io.Reader) (err error) {
		encoded, err = io.ReadAll(r)
		return err
	})
	return encoded, err
}

func tablePath(dir string, pack pageindex.Pack) string {
	return filepath.Join(dir, partial.Dir, "table-"+pack.Digest.Hex)
}

// table returns that of pack n. The directory keeps it for the next process.
func (d *download) table(ctx context.Context, blobs blobReader, n int) (frame.Table, error) {
	cached, pack := &d.tables[n], d.copy.Packs[n]
	cached.Lock()
	defer cached.Unlock()
	if cached.Entries != nil {
		return cached.Table, nil
	}
	encoded, _ := os.ReadFile(tablePath(d.dir, pack))
	table, err := decodeTable(pack, d.key, encoded)
	if err != nil {
		encoded, err = readTable(ctx, blobs, pack)
		if err != nil {
			return table, err
		}
		d.meter.add(Progress{Moved: int64(len(encoded))})
		_ = os.WriteFile(tablePath(d.dir, pack), encoded, 0o600) // At worst it is fetched again.
		table, err = decodeTable(pack, d.key, encoded)
	}
	if err == nil {
		cached.Table = table
	}
	return table, err
}

// fetch installs the frames of a span that are needed. It takes them from the node's own base file where it can.
func (d *download) fetch(ctx context.Context, blobs blobReader, s span, h hooks) error {
	if !d.needsAny(s) {
		return nil
	}
	table, err := d.table(ctx, blobs, s.pack())
	if err != nil {
		return err
	}
	if err := d.copyFromBase(ctx, table, s, h); err != nil {
		return err
	}
	needed := func(n int) bool { return d.copy.Needs(partial.Frame{Pack: s.pack(), N: n}) }
	for first := s.first(); first < s.end(); first++ {
		if !needed(first) {
			continue
		}
		last := first
		for n := first + 1; n < s.end() && n-last <= maxGap+1; n++ {
			if needed(n) {
				last = n
			}
		}
		if err := d.request(ctx, blobs, table, span{s.pack(), first, last + 1}, h); err != nil {
			return err
		}
		first = last
	}
	return nil
}

// request reads a span in one request.
func (d *download) request(ctx context.Context, blobs blobReader, table frame.Table, s span, h hooks) error {
	pack, offset := d.copy.Packs[s.pack()], table.Offset(s.first())
	codec, err := frame.Open(bytes.NewReader(table.Salt[:]), d.key)
	if err != nil {
		return err
	}
	err = blobs.ReadRange(ctx, pack.Digest, offset, table.Offset(s.end())-offset, func(body io.Reader) error {
		body = d.meter.counting(body)
		jobs := func(yield func(pipeline.Job[struct{}]) bool) {
			for n := s.first(); n < s.end(); n++ {
				if h.beforeRead != nil {
					h.beforeRead()
				}
				stored, err := frame.Next(body)
				if !yield(func() (struct{}, error) {
					if errors.Is(err, frame.ErrMalformed) || errors.Is(err, io.EOF) || err == nil && !codec.Describe(stored).Matches(table.Entries[n]) {
						return struct{}{}, damagedFrame(pack, n)
					} else if err != nil {
						return struct{}{}, err
					}
					return struct{}{}, d.decode(partial.Frame{Pack: s.pack(), N: n}, codec, stored, h)
				}) || err != nil {
					return
				}
			}
		}
		return pipeline.Run(ctx, 2, jobs, func(struct{}) error { return nil })
	})
	return err
}

func damagedFrame(pack pageindex.Pack, n int) error {
	return fmt.Errorf("%w: frame %d of blob %s is not as it was pushed", ErrDamaged, n, pack.Digest)
}

func (d *download) decode(f partial.Frame, codec frame.Codec, stored []byte, h hooks) error {
	if !d.copy.Needs(f) {
		frame.Recycle(stored)
		return nil
	}
	pack, size := d.copy.Packs[f.Pack], len(stored)
	data, err := decodeFrame(pack, f.N, codec, stored)
	if err != nil {
		// The table has only the tag of an encrypted frame, so this is where a change to the rest shows.
		return damagedFrame(pack, f.N)
	}
	defer frame.Recycle(data)
	return d.install(f, data, size, h)
}

// install takes the verified pages of a frame whose encoded size is given.
func (d *download) install(f partial.Frame, data []byte, size int, h hooks) error {
	err := d.copy.Install(f, data, d.index.Describe(data, size))
	if err == nil && h.installed != nil {
		h.installed(f)
	}
	return err
}

// finish makes a directory that lacks no page whole, with a page index that spares its next push the pages that came.
func (d *download) finish() error {
	// Without the index, that push is only larger.
	_ = d.writeIndex()
	return d.copy.Finish(d.meter.moved())
}

func (d *download) writeIndex() error {
	pages, err := d.index.Draft()
	if err != nil {
		return err
	}
	defer pages.Close()
	exact, err := d.copy.Describe(d.index, pages)
	if err != nil {
		return err
	}
	if changes, _ := d.index.Changes(); changes.Pulling && exact {
		return pages.KeepAsPages(pageindex.Stamp{Snapshot: d.copy.Snapshot, Modified: modified(d.dir, changes.Files)})
	}
	return pages.KeepAsBaseline(d.copy.Snapshot)
}
