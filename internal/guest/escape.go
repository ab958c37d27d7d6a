package guest

import (
	"encoding/binary"
	"math/bits"
	"slices"
)

// A frame has no newline, because that is written as escape and 'n'. The byte escape itself is written as escape and 'e'.
//
// Every byte of a copied file passes through this code in the guest. It looks at eight bytes at a time in one pass, since
// the vector instructions and the many calls of package bytes are several times slower on an emulated processor.
const (
	escape = 0xdb

	wordBytes         = 8
	lowBits, highBits = 0x0101010101010101, 0x8080808080808080
)

// matches returns a word whose lowest set bit is in the first byte that equals b, or zero if none does.
func matches(word uint64, b byte) uint64 {
	word ^= lowBits * uint64(b)
	return (word - lowBits) &^ word & highBits
}

func appendEscaped(line, plain []byte) []byte {
	to := len(line)
	line = slices.Grow(line, 2*len(plain))[:to+2*len(plain)]
	for from := 0; from < len(plain); from, to = from+1, to+1 {
		for from+wordBytes < len(plain) {
			word := binary.LittleEndian.Uint64(plain[from:])
			binary.LittleEndian.PutUint64(line[to:], word)
			if found := matches(word, '\n') | matches(word, escape); found != 0 {
				same := bits.TrailingZeros64(found) / 8
				from, to = from+same, to+same
				break
			}
			from, to = from+wordBytes, to+wordBytes
		}
		switch b := plain[from]; b {
		case '\n':
			line[to], line[to+1] = escape, 'n'
			to++
		case escape:
			line[to], line[to+1] = escape, 'e'
			to++
		default:
			line[to] = b
		}
	}
	return line[:to]
}

// unescape returns a new slice. An escape that is followed by neither letter stands for itself.
func unescape(line []byte) []byte {
	plain, to := make([]byte, len(line)), 0
	for from := 0; from < len(line); from, to = from+1, to+1 {
		for from+wordBytes < len(line) {
			word := binary.LittleEndian.Uint64(line[from:])
			binary.LittleEndian.PutUint64(plain[to:], word)
			if found := matches(word, escape); found != 0 {
				same := bits.TrailingZeros64(found) / 8
				from, to = from+same, to+same
				break
			}
			from, to = from+wordBytes, to+wordBytes
		}
		plain[to] = line[from]
		if line[from] != escape || from+1 == len(line) {
			continue
		}
		switch line[from+1] {
		case 'n':
			plain[to] = '\n'
			from++
		case 'e':
			from++
		}
	}
	return plain[:to]
}
