package bridge

import (
	"encoding/binary"
	"math"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// Places in a frame. Those of UDP, DHCP, TCP and ICMP come after the length of the IP header.
const (
	toAt, fromAt, typeAt, payloadAt = 0, 6, 12, 14

	arpSenderAt, arpAddressAt, arpTargetAt, arpEnd = payloadAt + 8, payloadAt + 14, payloadAt + 24, payloadAt + 28
	// arpForIPv4 is how ARP begins when those places hold.
	arpForIPv4 = "\x00\x01\x08\x00\x06\x04"

	ipFragmentAt, ipProtocolAt, ipFromAt, ipToAt, ipEnd = payloadAt + 6, payloadAt + 9, payloadAt + 12, payloadAt + 16, payloadAt + 20
	moreFragments, fragmentOffset                       = 0x2000, 0x1fff

	udpFromAt, udpToAt, udpEnd = payloadAt, payloadAt + 2, payloadAt + 8
	dhcpCardAt, dhcpCardEnd    = udpEnd + 28, udpEnd + 34
	serverPort, clientPort     = 67, 68

	tcpFlagsAt, tcpEnd      = payloadAt + 13, payloadAt + 20
	fin, syn, rst, psh, ack = 0x01, 0x02, 0x04, 0x08, 0x10

	icmpTypeAt, echoRequest = payloadAt, 8
)

// program is classic BPF. One that reads beyond a frame ends with zero. For a socket
// that skips the frame. For a tap it passes it, so there each place is first checked to exist.
type program []bpf.Instruction

var (
	pass = program{bpf.RetConstant{Val: uint32(netlink.TC_ACT_OK)}}
	drop = program{bpf.RetConstant{Val: uint32(netlink.TC_ACT_SHOT)}}

	keep = program{bpf.RetConstant{Val: math.MaxInt32}}
	skip = program{bpf.RetConstant{}}

	// toGuest holds for what leaves through a tap.
	toGuest = test{{bpf.LoadExtension{Num: bpf.ExtType}, unix.PACKET_OUTGOING}}
)

func all(parts ...program) program { return slices.Concat(parts...) }

// test holds if each load gives its value.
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

// whenAny runs then if what is loaded has one of the bits.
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
