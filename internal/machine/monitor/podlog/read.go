package podlog

import (
	"bufio"
	"context"
	"errors"
	"io"
	"math"
	"os"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
)

var poll = backoff.Policy{First: 20 * time.Millisecond, Max: 250 * time.Millisecond}

// Query picks lines of one run. The zero Query picks them all.
type Query struct {
	// Tail, unless nil, starts the output that many lines before the end.
	Tail       *int64
	Since      time.Time
	Timestamps bool
	// MaxBytes is no limit if it is zero.
	MaxBytes int64
	// Follow, unless nil, reports whether more may be written.
	Follow func() bool
}

// Read writes a run's output as the command wrote it.
func Read(ctx context.Context, dir string, run int, q Query, to io.Writer) error {
	r := &reader{dir: dir, run: run}
	defer r.close()
	if err := r.openNew(); err != nil {
		return err
	}
	out := printer{Query: q, to: bufio.NewWriter(to), room: math.MaxInt64}
	if q.MaxBytes > 0 {
		out.room = q.MaxBytes
	}
	if q.Tail != nil {
		lines, err := r.count()
		if err != nil {
			return err
		}
		out.skip = lines - *q.Tail
	}

	for idle := 0; ; idle++ {
		// Follow is asked before the read, so that the last lines of a run are not missed.
		more := q.Follow != nil && q.Follow()
		before := out.room
		err := errors.Join(r.openNew(), r.each(out.print), out.to.Flush())
		if errors.Is(err, errEnough) {
			return nil
		} else if err != nil || !more {
			return err
		}
		if out.room != before {
			idle = 0
		}
		if err := poll.Sleep(ctx, idle); err != nil {
			return err
		}
	}
}

// reader holds its segments open, since the writer may remove them.
type reader struct {
	dir    string
	run    int
	open   []*scanner
	newest int
}

func (r *reader) openNew() error {
	for _, s := range segments(r.dir) {
		if s.run != r.run || s.number <= r.newest {
			continue
		}
		if opened, err := scan(r.dir, s); err == nil {
			r.open, r.newest = append(r.open, opened), s.number
		} else if !errors.Is(err, os.ErrNotExist) {
			return err
		}
	}
	return nil
}

func (r *reader) each(visit func(line) error) error {
	for len(r.open) > 0 {
		if err := r.open[0].each(visit); err != nil || len(r.open) == 1 {
			return err
		}
		_ = r.open[0].file.Close()
		r.open = r.open[1:]
	}
	return nil
}

// count returns the number of lines, including a last one that has no newline.
func (r *reader) count() (lines int64, err error) {
	continued := false
	for _, s := range r.open {
		again := *s
		err = errors.Join(err, again.each(func(l line) error {
			if !continued {
				lines++
			}
			continued = l.partial
			return nil
		}))
	}
	return lines, err
}

func (r *reader) close() {
	for _, s := range r.open {
		_ = s.file.Close()
	}
}

type printer struct {
	Query
	to         *bufio.Writer
	skip, room int64
	// The rest of a partial line is shown only if its first part was.
	continued, shown bool
	buffer           []byte
}

func (p *printer) print(l line) error {
	text := p.buffer[:0]
	if !p.continued {
		p.shown = p.skip <= 0 && !l.time.Before(p.Since)
		p.skip--
		if p.Timestamps {
			text = append(l.time.AppendFormat(text, stampLayout), ' ')
		}
	}
	p.continued = l.partial
	if !p.shown {
		return nil
	}
	text = append(text, l.text...)
	if !l.partial {
		text = append(text, '\n')
	}
	n, err := p.to.Write(text[:min(int64(len(text)), p.room)])
	p.buffer, p.room = text, p.room-int64(n)
	if p.room == 0 {
		return errEnough
	}
	return err
}
