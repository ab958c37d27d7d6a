// Package podlog keeps the output of one container on the node, within fixed bounds.
//
// It holds the current run and the one before. Each line records how far its source
// had been read, so a writer that starts anew neither repeats nor skips output.
package podlog

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"github.com/torpor/torpor/internal/base/durable"
)

const (
	version = 1
	// magic begins each segment. The format version and the source follow it.
	magic = "torpor-log"

	segmentSize    = 4 << 20
	segmentsPerRun = 3
	// MaxText is the most that one call of Append takes.
	MaxText = 16 << 10
	maxLine = MaxText + 100
	// stampLayout has a fixed width, like a kubelet's timestamps.
	stampLayout = "2006-01-02T15:04:05.000000000Z07:00"
)

// errEnough ends a scan early.
var errEnough = errors.New("enough lines")

// segment is one file of the log. Segments are numbered in the order of writing.
type segment struct{ number, run int }

const segmentName = "%d-run-%d.log"

func (s segment) path(dir string) string {
	return filepath.Join(dir, fmt.Sprintf(segmentName, s.number, s.run))
}

func segments(dir string) (all []segment) {
	entries, _ := os.ReadDir(dir) // The directory does not exist until there is output.
	for _, entry := range entries {
		var s segment
		if n, _ := fmt.Sscanf(entry.Name(), segmentName, &s.number, &s.run); n == 2 && !entry.IsDir() {
			all = append(all, s)
		}
	}
	slices.SortFunc(all, func(a, b segment) int { return cmp.Compare(a.number, b.number) })
	return all
}

// line is stored as its time, its end, F for full or P for partial, and its text.
type line struct {
	time time.Time
	// end is the source's offset after the line.
	end uint64
	// partial is true if the next line continues this one.
	partial bool
	text    []byte
}

func (l line) appendTo(b []byte) []byte {
	b = l.time.UTC().AppendFormat(b, stampLayout)
	b = strconv.AppendUint(append(b, ' '), l.end, 10)
	mark := " F "
	if l.partial {
		mark = " P "
	}
	b = append(b, mark...)
	b = append(b, l.text...)
	return append(b, '\n')
}

func parse(stored []byte) (l line, ok bool) {
	fields := bytes.SplitN(bytes.TrimSuffix(stored, []byte("\n")), []byte(" "), 4)
	if len(fields) < 4 {
		return l, false
	}
	var timeErr, endErr error
	l.time, timeErr = time.Parse(time.RFC3339Nano, string(fields[0]))
	l.end, endErr = strconv.ParseUint(string(fields[1]), 10, 64)
	l.partial, l.text = string(fields[2]) == "P", fields[3]
	return l, timeErr == nil && endErr == nil
}

// scanner reads a segment that may still be growing.
type scanner struct {
	segment
	file   *os.File
	source string
	// at is where the first line that has not been read whole begins.
	at int64
}

func scan(dir string, s segment) (*scanner, error) {
	f, err := os.Open(s.path(dir))
	if err != nil {
		return nil, err
	}
	return &scanner{segment: s, file: f}, nil
}

// each calls visit with every whole line that is new.
func (s *scanner) each(visit func(line) error) error {
	lines := bufio.NewReaderSize(io.NewSectionReader(s.file, s.at, 2*segmentSize), maxLine)
	for {
		stored, err := lines.ReadSlice('\n')
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil && !errors.Is(err, bufio.ErrBufferFull) {
			return err
		}
		if s.at == 0 {
			var has int
			_, _ = fmt.Sscanf(string(stored), magic+" %d %s", &has, &s.source)
			if has > version {
				return fmt.Errorf("%s has the format version %d: %w", s.file.Name(), has, durable.ErrNewer)
			}
		}
		s.at += int64(len(stored))
		// A crash of the host can leave anything in a file that was not synced.
		if l, ok := parse(stored); ok {
			if err := visit(l); err != nil {
				return err
			}
		}
	}
}
