package bridge

import (
	"encoding/binary"
	"errors"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// wasDropped reports whether the host's firewall has dropped a packet from the guest with the given address.
// The kernel tracks a connection only once its first packet has passed. A packet without ports counts as
// dropped, since its reply shows if it was not.
func wasDropped(h packetInfo, guest netip.Addr) bool {
	if h.Port == 0 {
		return true
	}
	entry, err := lookUpConntrack(h, guest)
	return errors.Is(err, unix.ENOENT) || entry.cut()
}

// conntrackEntry is what the kernel's connection tracking knows of a connection. The zero value means nothing.
type conntrackEntry struct {
	mark     uint32
	tcpState byte
}

// cut reports whether a policy drops the connection's packets.
func (e conntrackEntry) cut() bool { return e.mark&PolicyMark != 0 }

// closed reports whether both ends have sent a FIN.
func (e conntrackEntry) closed() bool {
	return e.tcpState == nl.TCP_CONNTRACK_LAST_ACK || e.tcpState == nl.TCP_CONNTRACK_TIME_WAIT
}

// lookUpConntrack fails with ENOENT if the kernel does not track the packet's connection.
func lookUpConntrack(h packetInfo, guest netip.Addr) (entry conntrackEntry, err error) {
	port := func(number uint16) []byte { return binary.BigEndian.AppendUint16(nil, number) }
	tuple := nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, nil)
	addresses := tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_IP, nil)
	addresses.AddRtAttr(nl.CTA_IP_V4_SRC, guest.AsSlice())
	addresses.AddRtAttr(nl.CTA_IP_V4_DST, h.Peer.Addr().AsSlice())
	ports := tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, nil)
	ports.AddRtAttr(nl.CTA_PROTO_NUM, []byte{h.protocol})
	ports.AddRtAttr(nl.CTA_PROTO_SRC_PORT, port(h.Port))
	ports.AddRtAttr(nl.CTA_PROTO_DST_PORT, port(h.Peer.Port()))
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|nl.IPCTNL_MSG_CT_GET, unix.NLM_F_ACK)
	request.AddData(&nl.Nfgenmsg{NfgenFamily: unix.AF_INET, Version: nl.NFNETLINK_V0})
	request.AddData(tuple)
	answers, err := request.Execute(unix.NETLINK_NETFILTER, 0)
	if err != nil || len(answers) == 0 {
		return entry, err
	}
	attributes := answers[0][nl.SizeofNfgenmsg:]
	if mark := attributeAt(attributes, nl.CTA_MARK); len(mark) == 4 {
		entry.mark = binary.BigEndian.Uint32(mark)
	}
	if state := attributeAt(attributes, nl.CTA_PROTOINFO, nl.CTA_PROTOINFO_TCP, nl.CTA_PROTOINFO_TCP_STATE); len(state) == 1 {
		entry.tcpState = state[0]
	}
	return entry, nil
}

// attributeAt returns the value of a nested netlink attribute, or nil if there is none.
func attributeAt(value []byte, path ...uint16) []byte {
	for _, kind := range path {
		attributes, _ := nl.ParseRouteAttr(value) // The kernel has written them.
		value = nil
		for _, attribute := range attributes {
			if attribute.Attr.Type&nl.NLA_TYPE_MASK == kind {
				value = attribute.Value
			}
		}
	}
	return value
}
