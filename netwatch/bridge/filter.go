package bridge

import (
	"encoding/binary"
	"math"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// These are offsets in an Ethernet frame. The length of the IP header must be added to those of UDP,
// DHCP, TCP and ICMP.
const (
	toAt, fromAt, typeAt, payloadAt = 0, 6, 12, 14

	arpSenderAt, arpAddressAt, arpTargetAt, arpEnd = payloadAt + 8, payloadAt + 14, payloadAt + 24, payloadAt + 28
	// arpForIPv4 is the start of an ARP packet for Ethernet and IPv4. The ARP offsets are valid only
	// for such packets.
	arpForIPv4 = "\x00\x01\x08\x00\x06\x04"

	ipFragmentAt, ipProtocolAt, ipFromAt, ipToAt, ipEnd = payloadAt + 6, payloadAt + 9, payloadAt + 12, payloadAt + 16, payloadAt + 20
	moreFragments, fragmentOffset                       = 0x2000, 0x1fff

	udpFromAt, udpToAt, udpEnd = payloadAt, payloadAt + 2, payloadAt + 8
	dhcpMACAt, dhcpMACEnd      = udpEnd + 28, udpEnd + 34
	serverPort, clientPort     = 67, 68

	tcpFlagsAt, tcpEnd      = payloadAt + 13, payloadAt + 20
	fin, syn, rst, psh, ack = 0x01, 0x02, 0x04, 0x08, 0x10

	icmpTypeAt, echoRequest = payloadAt, 8
)

// program is a classic BPF program. A load beyond the end of the frame makes it return zero. A socket
// filter then skips the frame, but a tap's filter passes it, so those filters check the length before
// each load.
type program []bpf.Instruction

// pass and drop are the verdicts of a tap's filter, and pass leaves a frame to its next one. keep and skip are those of a socket filter.
var (
	pass = program{bpf.RetConstant{Val: math.MaxUint32}} // TC_ACT_UNSPEC
	drop = program{bpf.RetConstant{Val: uint32(netlink.TC_ACT_SHOT)}}

	keep = program{bpf.RetConstant{Val: math.MaxInt32}}
	skip = program{bpf.RetConstant{}}

	// toGuest matches frames that the host sends through a tap.
	toGuest = test{{bpf.LoadExtension{Num: bpf.ExtType}, unix.PACKET_OUTGOING}}
)

func all(parts ...program) program { return slices.Concat(parts...) }

// test matches a frame if each load yields its value.
type test []struct {
	load  bpf.Instruction
	value uint32
}

func is(at uint32, size int, value uint32) test {
	return test{{bpf.LoadAbsolute{Off: at, Size: size}, value}}
}

func port(at, number uint32) test { return test{{bpf.LoadIndirect{Off: at, Size: 2}, number}} }

func has(at uint32, content []byte) (t test) {
	for n := 0; n < len(content); n += 2 {
		t = append(t, is(at+uint32(n), 2, uint32(binary.BigEndian.Uint16(content[n:])))...)
	}
	return t
}

func when(t test, then program) program {
	for _, one := range slices.Backward(t) {
		then = all(program{one.load, bpf.JumpIf{Cond: bpf.JumpEqual, Val: one.value, SkipFalse: uint8(len(then))}}, then)
	}
	return then
}

// whenAny runs then if the loaded value has any of the given bits.
func whenAny(load bpf.Instruction, bits uint32, then program) program {
	return all(program{load, bpf.JumpIf{Cond: bpf.JumpBitsSet, Val: bits, SkipFalse: uint8(len(then))}}, then)
}

func need(t test) program { return all(when(t, program{bpf.Jump{Skip: 1}}), drop) }

func atLeast(length uint32) program {
	return all(program{bpf.LoadExtension{Num: bpf.ExtLen}, bpf.JumpIf{Cond: bpf.JumpGreaterOrEqual, Val: length, SkipTrue: 1}}, drop)
}

func atLeastIndexed(length uint32) program {
	return all(atLeast(length), program{bpf.ALUOpConstant{Op: bpf.ALUOpSub, Val: length}, bpf.JumpIfX{Cond: bpf.JumpGreaterOrEqual, SkipTrue: 1}}, drop)
}
