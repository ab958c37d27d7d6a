package firewall

import (
	"cmp"
	"encoding/binary"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/host/destination"
	"github.com/torpor/torpor/netwatch/internal/nft"
)

const (
	// The table is known to be whole by the number of rules in this chain.
	inputChain, inputRules = "input", 1
	// priority comes after that of IPVS, which by then has taken the packets for Services away.
	priority          = 200
	dnsPort, dhcpPort = 53, 67
	// sourceMACAt is the offset of the sender in an Ethernet header.
	sourceMACAt = 6
)

var (
	accept, drop = nft.Verdict(expr.VerdictAccept), nft.Verdict(expr.VerdictDrop)
	isReply      = nft.Equals(&expr.Ct{Key: expr.CtKeyDIRECTION, Register: 1}, []byte{1})
)

func inState(bit uint32) nft.Part {
	return nft.HasBits(&expr.Ct{Key: expr.CtKeySTATE, Register: 1}, binary.NativeEndian.AppendUint32(nil, bit))
}

func jump(chain string) nft.Part {
	return nft.Part{&expr.Verdict{Kind: expr.VerdictJump, Chain: chain}}
}

// addRules queues one transaction that replaces all rules. Guests send only IPv4, which the filters on their taps see to.
func (f *Firewall) addRules(table *nft.Owned, in inputs) {
	chain := func(name string, hook *nftables.ChainHook) func(...nft.Part) {
		return table.ReplaceChain(name, hook, priority)
	}
	// fromGuests makes a chain that passes each packet of a guest on to another.
	fromGuests := func(name, next string, joinedOnly ...nft.Part) {
		add := chain(name, nil)
		if f.Bridge != "" {
			add(nft.ArrivesOn(f.Bridge), jump(next))
		}
		for _, mac := range in.joined {
			sender := nft.Equals(&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseLLHeader, Offset: sourceMACAt, Len: 6}, mac)
			for _, rule := range joinedOnly {
				add(sender, rule)
			}
			add(sender, jump(next))
		}
	}
	toDNS := []nft.Part{append(nft.ToPort(unix.IPPROTO_UDP, dnsPort), accept...), append(nft.ToPort(unix.IPPROTO_TCP, dnsPort), accept...)}

	closed := chain("closed", nil)
	closed(isReply, accept)
	closed(inState(expr.CtStateBitRELATED), accept)
	for _, open := range f.Open {
		network := nft.Within(nft.DestinationAt, open.Network)
		if open.Port == 0 {
			closed(network, accept)
			continue
		}
		closed(network, nft.ToPort(unix.IPPROTO_TCP, open.Port), accept)
		closed(network, nft.ToPort(unix.IPPROTO_UDP, open.Port), accept)
	}
	closed(drop)

	toHost := chain("to-host", nil)
	toHost(nft.ToPort(unix.IPPROTO_UDP, dhcpPort), accept)
	// The cluster has published what a Service leads to. Its DNS cache on the host turns off connection tracking instead.
	toHost(nft.Redirected(), accept)
	for _, rule := range toDNS {
		toHost(inState(expr.CtStateBitUNTRACKED), rule)
	}
	toHost(jump("closed"))
	// The DHCP server of a joined bridge may name the host as its guests' name server.
	fromGuests("guests-to-host", "to-host", toDNS...)
	chain(inputChain, nftables.ChainHookInput)(jump("guests-to-host"))

	chain("onward", nil)(nft.Within(nft.DestinationAt, cmp.Or(f.Closed, destination.LinkLocal)), jump("closed"))
	fromGuests("guests-onward", "onward")
	forward := chain("forward", nftables.ChainHookForward)
	forward(jump("guests-onward"))
	limitRouting(forward, in.uplinks)

	// What the node fetches for a pod must not reach a guest through a Service. kube-proxy adds higher bits to the mark.
	isFetch := nft.Part{
		&expr.Meta{Key: expr.MetaKeyMARK, Register: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: binary.NativeEndian.AppendUint32(nil, 0xf7), Xor: make([]byte, 4)},
		&expr.Cmp{Register: 1, Op: expr.CmpOpEq, Data: binary.NativeEndian.AppendUint32(nil, destination.FetchMark)},
	}
	chain("leaving", nftables.ChainHookPostrouting)(isFetch, nft.LeavesOn(f.Bridge), drop)
}

// limitRouting adds the rules by which the uplinks forward only for guests.
func limitRouting(add func(...nft.Part), uplinks []uplink) {
	add(nft.FromGuests, accept)
	add(nft.ToGuests, accept)
	// A NodePort may lead to a pod on another node.
	add(nft.Redirected(), accept)
	for _, link := range uplinks {
		if link.bridge {
			// With br_netfilter, the frames that a bridge passes between its own ports come here too.
			add(nft.ArrivesOn(link.name), nft.LeavesOn(link.name), accept)
		}
		add(nft.ArrivesOn(link.name), drop)
	}
}

// copyRoutingRules repeats those rules in an ordinary table. Before Linux 6.9, the owned table
// ends with its keeper, as when the node is uninstalled, while the uplinks go on forwarding.
func (f *Firewall) copyRoutingRules(uplinks []uplink) error {
	table := &nftables.Table{Family: nftables.TableFamilyIPv4, Name: "torpor-routing-" + f.Name}
	if len(uplinks) == 0 {
		return nft.RemoveTable(table)
	}
	return nft.ReplaceTable(table, func(conn *nftables.Conn, table *nftables.Table) {
		chain := conn.AddChain(&nftables.Chain{
			Table: conn.AddTable(table), Name: "forward", Type: nftables.ChainTypeFilter, Hooknum: nftables.ChainHookForward, Priority: nftables.ChainPriorityRef(priority),
		})
		limitRouting(func(parts ...nft.Part) { nft.AddRule(conn, chain, parts...) }, uplinks)
	})
}
