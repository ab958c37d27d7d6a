package fuse

import "unsafe"

// These names and layouts are those of the kernel's linux/fuse.h, at version 7.31 of the protocol.
const (
	majorVersion, minorVersion = 7, 31

	opLookup      = 1
	opForget      = 2
	opGetattr     = 3
	opSetattr     = 4
	opOpen        = 14
	opRead        = 15
	opWrite       = 16
	opStatfs      = 17
	opRelease     = 18
	opFsync       = 20
	opInit        = 26
	opBatchForget = 42
	opFallocate   = 43

	initAsyncRead = 1 << 0
	initBigWrites = 1 << 5
	initMaxPages  = 1 << 22

	openDirectIO  = 1 << 0
	openKeepCache = 1 << 1

	setMode = 1 << 0
	setUID  = 1 << 1
	setGID  = 1 << 2
	setSize = 1 << 3

	rootNode = 1
)

type inHeader struct {
	Length, Opcode uint32
	Unique, Node   uint64
	_              [4]uint32
}

type outHeader struct {
	Length uint32
	// Errno is negative.
	Errno  int32
	Unique uint64
}

type initOut struct {
	Major, Minor, MaxReadahead, Flags  uint32
	MaxBackground, CongestionThreshold uint16
	MaxWrite, TimeGranularity          uint32
	MaxPages, _                        uint16
	_                                  [8]uint32
}

type attr struct {
	Inode, Size, Blocks            uint64
	_                              [3]uint64
	_                              [3]uint32
	Mode, Links, UID, GID, _, Unit uint32
	_                              uint32
}

type entryOut struct {
	Node, _, EntryValid, AttrValid uint64
	_                              [2]uint32
	Attr                           attr
}

type attrOut struct {
	AttrValid uint64
	_         [2]uint32
	Attr      attr
}

type setattrIn struct {
	Valid, _          uint32
	_, Size           uint64
	_                 [4]uint64
	_                 [3]uint32
	Mode, _, UID, GID uint32
}

type statfsOut struct {
	_                           [5]uint64
	BlockSize, NameLength, Unit uint32
	_                           [7]uint32
}

type openOut struct {
	_        uint64
	Flags, _ uint32
}

// transferIn begins both a read and a write.
type transferIn struct {
	_      uint64
	Offset int64
	Size   uint32
	_      [5]uint32
}

type writeOut struct{ Size, _ uint32 }

type fallocateIn struct {
	_              uint64
	Offset, Length int64
	Mode           uint32
}

// view returns the struct at the start of data, which must be aligned for it.
func view[T any](data []byte) *T { return (*T)(unsafe.Pointer(&data[0])) }

func encode[T any](value T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(&value)), unsafe.Sizeof(value))
}
