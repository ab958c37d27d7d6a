package qemu

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/torpor/torpor/internal/base/sparse"
)

// Parts of a migration stream, which QEMU keeps the same between releases.
const (
	sectionPart, sectionEnd, streamCommand, sectionFooter = 0x02, 0x03, 0x08, 0x7e

	// A record of the RAM section begins with an offset, whose low bits are these.
	zeroPage, blockList, wholePage, endOfPart, sameBlock, flushed = 0x02, 0x04, 0x08, 0x10, 0x20, 0x200

	pageSize = 4096
	// ramSection is how that section, which is the first, names itself.
	ramSection = "\x03ram"
)

// splitter takes the guest's RAM out of a stream. QEMU leaves out only RAM that is
// mapped shared, and what remains here is the stream that it then sends.
type splitter struct {
	in     *bufio.Reader
	state  *bufio.Writer
	memory *os.File
	// err is the first, after which every read gives zeros.
	err error
	// record is what has been read and not yet passed on.
	record []byte

	inRAM bool
	// missing counts the pages that have not come, and seen has a bit for each of the others.
	missing int64
	seen    []byte
	// run holds consecutive pages that belong at runAt.
	run   []byte
	runAt int64
}

// split fails unless the stream has every page of the RAM.
func split(stream io.Reader, state io.Writer, memory *os.File) error {
	s := &splitter{in: bufio.NewReaderSize(stream, sparse.MaxRun), state: bufio.NewWriter(state), memory: memory, missing: -1}
	for s.err == nil && !bytes.HasSuffix(s.record, []byte(ramSection)) {
		if s.read(1); len(s.record) > pageSize {
			s.fail("no RAM section at its start")
		}
	}
	s.read(8) // Its instance and version.
	for kind := uint64(sectionPart); s.err == nil; {
		if s.part(); kind == sectionEnd {
			break
		}
		if s.number(1) != sectionFooter {
			s.fail("no footer")
		}
		s.read(4)
		for kind = s.number(1); kind == streamCommand; kind = s.number(1) {
			s.read(2)
			s.read(s.number(2))
		}
		if s.read(4); kind != sectionPart && kind != sectionEnd {
			s.fail("a section of type %d", kind)
		}
	}
	if s.writeRun(); s.missing != 0 {
		s.fail("not all of the RAM")
	}
	if s.err == nil {
		_, s.err = s.in.WriteTo(s.state)
	}
	return errors.Join(s.err, s.state.Flush())
}

func (s *splitter) fail(format string, args ...any) {
	if s.err == nil {
		s.err = fmt.Errorf("QEMU's stream has "+format, args...)
	}
}

func (s *splitter) read(n uint64) []byte {
	s.record = append(s.record, make([]byte, n)...)
	field := s.record[len(s.record)-int(n):]
	if s.err == nil {
		_, s.err = io.ReadFull(s.in, field)
	}
	return field
}

func (s *splitter) number(size uint64) uint64 {
	var padded [8]byte
	copy(padded[8-size:], s.read(size))
	return binary.BigEndian.Uint64(padded[:])
}

// block reads the name of one, and reports whether that is the guest's RAM and not a ROM.
func (s *splitter) block() bool {
	return strings.TrimPrefix(string(s.read(s.number(1))), "/objects/") == ramID
}

func (s *splitter) pass() {
	_, _ = s.state.Write(s.record) // Flush reports any error.
	s.record = s.record[:0]
}

// part reads records up to the end of one part of the RAM section.
func (s *splitter) part() {
	for s.err == nil {
		s.pass()
		head := s.number(8)
		offset, flags := int64(head&^(pageSize-1)), head&(pageSize-1)
		switch flags &^ sameBlock {
		case endOfPart:
			s.pass()
			return
		case flushed:
		case blockList:
			s.blocks(offset)
		case zeroPage, wholePage:
			if flags&sameBlock == 0 {
				s.inRAM = s.block()
			}
			size := uint64(pageSize)
			if flags&zeroPage != 0 {
				size = 1
			}
			if content := s.read(size); s.inRAM {
				s.page(offset, content)
				s.record = s.record[:0]
			}
		default:
			s.fail("a record of type %#x", flags)
		}
	}
}

func (s *splitter) blocks(total int64) {
	for total > 0 && s.err == nil {
		isRAM, size := s.block(), int64(s.number(8))
		s.read(8) // Its address.
		if total -= size; isRAM {
			s.missing, s.seen = size/pageSize, make([]byte, size/pageSize/8+1)
			s.err = errors.Join(s.err, s.memory.Truncate(size))
		}
	}
}

// page takes a page, or the one byte that stands for a page of zeros.
func (s *splitter) page(offset int64, content []byte) {
	n, bit := offset/pageSize/8, byte(1)<<(offset/pageSize&7)
	if n < 0 || n >= int64(len(s.seen)) {
		s.fail("a page beyond the RAM")
		return
	}
	if s.seen[n]&bit == 0 {
		s.seen[n] |= bit
		if s.missing--; len(content) < pageSize {
			return
		}
	} else if len(content) < pageSize {
		content = make([]byte, pageSize)
	}
	if offset != s.runAt+int64(len(s.run)) || len(s.run) == sparse.MaxRun {
		s.writeRun()
		s.runAt = offset
	}
	s.run = append(s.run, content...)
}

func (s *splitter) writeRun() {
	if s.err == nil {
		_, s.err = s.memory.WriteAt(s.run, s.runAt)
	}
	s.run = s.run[:0]
}
