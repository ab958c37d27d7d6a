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

// These constants describe the migration stream, whose format is stable across QEMU releases.
const (
	sectionPart   = 0x02
	sectionEnd    = 0x03
	streamCommand = 0x08
	sectionFooter = 0x7e

	// Each record of the RAM section begins with an offset that has these flags in its low bits.
	zeroPage  = 0x02
	blockList = 0x04
	wholePage = 0x08
	endOfPart = 0x10
	sameBlock = 0x20
	flushed   = 0x200

	pageSize = 4096
	// ramSection is the length-prefixed name of the RAM section, which comes first in the stream.
	ramSection = "\x03ram"
)

// splitter separates the guest's RAM from the device state in a migration stream. QEMU itself omits
// only RAM that is mapped shared. The device state that splitter writes is the stream that QEMU would
// have sent for such a mapping.
type splitter struct {
	in     *bufio.Reader
	state  *bufio.Writer
	memory *os.File
	// err is the first error. Once it is set, every read returns zeros.
	err error
	// record holds the bytes that have been read but not yet written to state.
	record []byte

	inRAM bool
	// missing counts the pages that have not arrived. seen has one bit set for each page that has.
	missing int64
	seen    []byte
	// run holds consecutive pages that are yet to be written at the offset runAt.
	run   []byte
	runAt int64
}

// split writes the stream's RAM to memory and everything else to state. It fails unless the stream has
// every page of the RAM.
func split(stream io.Reader, state io.Writer, memory *os.File) error {
	s := &splitter{in: bufio.NewReaderSize(stream, sparse.MaxRun), state: bufio.NewWriter(state), memory: memory, missing: -1}
	for s.err == nil && !bytes.HasSuffix(s.record, []byte(ramSection)) {
		s.read(1)
		if len(s.record) > pageSize {
			s.fail("no RAM section at its start")
		}
	}
	// Skip the section's instance id and version.
	s.read(8)
	for kind := uint64(sectionPart); s.err == nil; {
		s.part()
		if kind == sectionEnd {
			break
		}
		footer := s.number(1)
		if footer != sectionFooter {
			s.fail("no footer")
		}
		s.read(4)
		for kind = s.number(1); kind == streamCommand; kind = s.number(1) {
			s.read(2)
			s.read(s.number(2))
		}
		s.read(4)
		if kind != sectionPart && kind != sectionEnd {
			s.fail("a section of type %d", kind)
		}
	}
	s.writeRun()
	if s.missing != 0 {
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

// block reads the name of a memory block, and reports whether it is the guest's RAM rather than a ROM.
func (s *splitter) block() bool {
	return strings.TrimPrefix(string(s.read(s.number(1))), "/objects/") == ramID
}

// pass writes the bytes read so far to the device state.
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
			content := s.read(size)
			if s.inRAM {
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
		isRAM := s.block()
		size := int64(s.number(8))
		// Skip the block's address.
		s.read(8)
		total -= size
		if isRAM {
			s.missing = size / pageSize
			s.seen = make([]byte, size/pageSize/8+1)
			s.err = errors.Join(s.err, s.memory.Truncate(size))
		}
	}
}

// page stores one page of RAM. Content is a single byte if the page is all zeros.
func (s *splitter) page(offset int64, content []byte) {
	n, bit := offset/pageSize/8, byte(1)<<(offset/pageSize&7)
	if n < 0 || n >= int64(len(s.seen)) {
		s.fail("a page beyond the RAM")
		return
	}
	if s.seen[n]&bit == 0 {
		s.seen[n] |= bit
		s.missing--
		if len(content) < pageSize {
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
