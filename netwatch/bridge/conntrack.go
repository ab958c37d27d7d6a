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
	_, err := request.Execute(unix.NETLINK_NETFILTER, 0)
	return errors.Is(err, unix.ENOENT)
}
