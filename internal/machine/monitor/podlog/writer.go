package podlog

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/time/rate"
)

const (
	// bytesPerSecond is what one container may have the node write. Each call and each new file count as extra bytes.
	bytesPerSecond = 8 << 20
	callCost       = 512
	fileCost       = 256 << 10
	// tailSize holds a whole line.
	tailSize = 2 * maxLine
)

// Writer stores the output of one source. A directory has one writer at a time.
type Writer struct {
	dir, source string
	limiter     *rate.Limiter

	current segment
	// size is that of the current segment, or negative if the next line needs a new one.
	size int64
	last line
	// lost counts bytes that could not be stored.
	lost uint64
}

// Resume continues where a writer of the same source stopped.
func Resume(dir, source string) *Writer {
	w := &Writer{
		dir:     dir,
		source:  fmt.Sprintf("%.8x", sha256.Sum256([]byte(source))),
		limiter: rate.NewLimiter(bytesPerSecond, bytesPerSecond),
		size:    -1,
	}
	all := segments(dir)
	if len(all) == 0 {
		return w
	}
	w.current = all[len(all)-1]
	s, err := scan(dir, w.current)
	if err != nil {
		return w
	}
	defer s.file.Close()
	info, err := s.file.Stat()
	if err != nil {
		return w
	}
	// Reading up to the first line also reads the header, which names the source.
	err = s.each(func(line) error { return errEnough })
	if !errors.Is(err, errEnough) || s.source != w.source {
		return w
	}
	s.at = max(1, info.Size()-tailSize)
	// If the tail cannot be read, some output is stored twice.
	_ = s.each(func(l line) error {
		w.last = line{time: l.time, end: l.end}
		return nil
	})
	if s.at == info.Size() {
		w.size = s.at
	}
	return w
}

// Offset is how far the source has been read.
func (w *Writer) Offset() uint64 { return w.last.end }

// Append stores text that begins at offset. It waits while the guest is over its
// rate. What cannot be stored is dropped, and its length noted once that works again.
func (w *Writer) Append(ctx context.Context, run int, offset uint64, when time.Time, text []byte) error {
	if known := w.last.end - min(offset, w.last.end); known >= uint64(len(text)) {
		return w.limiter.WaitN(ctx, len(text)+callCost)
	} else if offset < w.last.end {
		offset, text = w.last.end, text[known:]
	}
	// The guest's clock is its own, and times must not run backwards.
	if now := time.Now(); when.After(now) {
		when = now
	}
	if when.Before(w.last.time) {
		when = w.last.time
	}
	l := line{time: when, end: offset}

	var stored []byte
	missing := w.lost + offset - w.last.end
	if missing > 0 {
		l.text = fmt.Appendf(nil, "torpor: %d bytes of output are missing here", missing)
		stored = l.appendTo(stored)
	}
	for part := range bytes.Lines(text) {
		l.end += uint64(len(part))
		l.text, l.partial = bytes.TrimSuffix(part, []byte("\n")), part[len(part)-1] != '\n'
		stored = l.appendTo(stored)
	}
	cost := len(stored) + callCost
	if w.size < 0 || run != w.current.run || w.size+int64(len(stored)) > segmentSize {
		w.size, cost = -1, cost+fileCost
	}
	if err := w.limiter.WaitN(ctx, cost); err != nil {
		return err
	}
	w.last, w.lost = line{time: l.time, end: l.end}, 0
	if w.write(run, stored) != nil {
		w.lost = missing + uint64(len(text))
	}
	return nil
}

func (w *Writer) write(run int, stored []byte) error {
	to, size := w.current, w.size
	if size < 0 {
		to, size = segment{to.number + 1, run}, 0
		header := fmt.Appendf(nil, "%s %d %s\n", magic, version, w.source)
		stored = append(header, stored...)
		// The directory may be below another log's. Nothing above that is created, since the VM may be gone.
		_ = errors.Join(os.Mkdir(filepath.Dir(w.dir), 0o700), os.Mkdir(w.dir, 0o700)) // Opening the file says what is wrong.
	}
	f, err := os.OpenFile(to.path(w.dir), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		w.size = -1
		return err
	}
	defer f.Close()
	if _, err := f.WriteAt(stored, size); err != nil && size == 0 {
		return errors.Join(err, os.Remove(f.Name()))
	} else if err != nil {
		return errors.Join(err, f.Truncate(size))
	}
	w.current, w.size = to, size+int64(len(stored))
	if size == 0 {
		w.prune()
	}
	return nil
}

func (w *Writer) prune() {
	kept := map[int]int{}
	for _, s := range slices.Backward(segments(w.dir)) {
		if kept[s.run] == segmentsPerRun || kept[s.run] == 0 && len(kept) == 2 {
			_ = os.Remove(s.path(w.dir)) // The next new segment tries again.
		} else {
			kept[s.run]++
		}
	}
}
