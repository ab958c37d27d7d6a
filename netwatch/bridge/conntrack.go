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
	mark, err := connectionMark(h, guest)
	return errors.Is(err, unix.ENOENT) || mark&PolicyMark != 0
}

// wasCut reports whether a policy drops the packets of an open TCP connection.
func wasCut(c Connection, guest netip.Addr) bool {
	mark, _ := connectionMark(packetInfo{Connection: c, protocol: unix.IPPROTO_TCP}, guest) // An unknown connection has no mark.
	return mark&PolicyMark != 0
}

// connectionMark fails with ENOENT if the kernel does not track the packet's connection.
func connectionMark(h packetInfo, guest netip.Addr) (uint32, error) {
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
		return 0, err
	}
	attributes, err := nl.ParseRouteAttr(answers[0][nl.SizeofNfgenmsg:])
	for _, attribute := range attributes {
		if attribute.Attr.Type == nl.CTA_MARK {
			return binary.BigEndian.Uint32(attribute.Value), nil
		}
	}
	return 0, err
}
