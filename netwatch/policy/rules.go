package policy

import (
	"encoding/binary"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/netwatch/internal/nft"
)

const (
	// These are the directions of a connection.
	original, reply = 0, 1
	// firstWord is the first of the 4-byte registers. Register 1 is four of them, which make one key.
	firstWord = unix.NFT_REG32_00
	dhcpPort  = 67
	// markingChain is the chain by which Intact knows the table.
	markingChain = "leaving"
)

// These load a property of a packet's connection into a register.

func client(register uint32) expr.Any {
	return &expr.Ct{Key: expr.CtKeySRCIP, Direction: original, Register: register}
}

func server(register uint32) expr.Any {
	return &expr.Ct{Key: expr.CtKeySRCIP, Direction: reply, Register: register}
}

func serverPort(register uint32) expr.Any {
	return &expr.Ct{Key: expr.CtKeyPROTOSRC, Direction: reply, Register: register}
}

func protocol(register uint32) expr.Any { return &expr.Ct{Key: expr.CtKeyPROTOCOL, Register: register} }

func in(set *nftables.Set) expr.Any { return &expr.Lookup{SourceRegister: 1, SetName: set.Name} }

// dispatch jumps to the chain that a map has for what load yields, if any.
func dispatch(load expr.Any, chains *nftables.Set) nft.Part {
	return nft.Part{load, &expr.Lookup{SourceRegister: 1, SetName: chains.Name, IsDestRegSet: true}}
}

// withPolicyMark sets or clears bridge.PolicyMark in the first register.
func withPolicyMark(set bool) expr.Any {
	bit := make([]byte, 4)
	if set {
		binary.NativeEndian.PutUint32(bit, bridge.PolicyMark)
	}
	return &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: binary.NativeEndian.AppendUint32(nil, ^uint32(bridge.PolicyMark)), Xor: bit}
}

// noteDenial records in a connection's mark whether its last packet was dropped, so that it does not keep a guest awake.
func noteDenial(denied bool) nft.Part {
	return nft.Part{&expr.Ct{Key: expr.CtKeyMARK, Register: 1}, withPolicyMark(denied), &expr.Ct{Key: expr.CtKeyMARK, Register: 1, SourceRegister: true}}
}

// match returns the conditions of a rule. Peer loads the address of the other end.
func (t *Table) match(r Rule, peer func(register uint32) expr.Any) (conditions nft.Part) {
	port := func(number uint16) []byte { return binary.BigEndian.AppendUint16(nil, number) }
	if r.Protocol != 0 {
		conditions = nft.Equals(protocol(1), []byte{r.Protocol})
	}
	if r.FirstPort != 0 {
		conditions = append(conditions, serverPort(1),
			&expr.Cmp{Register: 1, Op: expr.CmpOpGte, Data: port(r.FirstPort)}, &expr.Cmp{Register: 1, Op: expr.CmpOpLte, Data: port(r.LastPort)})
	}
	if r.Peers != "" {
		conditions = append(conditions, peer(1), in(t.sets[r.Peers].Set))
	}
	if r.Servers != "" {
		conditions = append(conditions, server(firstWord), serverPort(firstWord+1), in(t.sets[r.Servers].Set))
	}
	return conditions
}

// generation holds the sets that are made anew for each ruleset.
type generation struct {
	// ingress and egress map a guest's address to the chain of its allowlist.
	ingress, egress *nftables.Set
	// selves pairs each isolated guest's address with itself. A guest may always reach itself through a Service.
	selves *nftables.Set
	// allowed remembers the connections that have passed, so that a packet costs the same under any number of rules.
	allowed *nftables.Set
}

// addEntryChains replaces the rules by which packets reach the allowlists.
func (t *Table) addEntryChains(g generation) {
	chain := t.owned.ReplaceChain
	accept, drop := nft.Verdict(expr.VerdictAccept), nft.Verdict(expr.VerdictDrop)
	fromGuest, toGuest := nft.ArrivesOn(t.bridge), nft.LeavesOn(t.bridge)
	// A packet without a connection matches no condition of an allowlist.
	untracked := nft.HasBits(&expr.Ct{Key: expr.CtKeySTATE, Register: 1}, binary.NativeEndian.AppendUint32(nil, expr.CtStateBitINVALID|expr.CtStateBitUNTRACKED))
	key := nft.Part{client(firstWord), server(firstWord + 1), protocol(firstWord + 2), serverPort(firstWord + 3)}

	judge := chain("judge", nil, 0)
	judge(key, nft.Part{in(g.allowed)}, accept)
	judge(key[:2], nft.Part{in(g.selves)}, accept)
	judge(dispatch(client(1), g.egress))
	judge(dispatch(server(1), g.ingress))
	judge(untracked, dispatch(nft.Address(nft.SourceAt), g.egress))
	judge(untracked, dispatch(nft.Address(nft.DestinationAt), g.ingress))
	judge(noteDenial(false))
	judge(key, nft.Part{&expr.Dynset{SrcRegKey: 1, SetName: g.allowed.Name, Operation: unix.NFT_DYNSET_OP_ADD}})
	toJudge := nft.Part{&expr.Verdict{Kind: expr.VerdictGoto, Chain: "judge"}}

	forward := chain("forward", nftables.ChainHookForward, *nftables.ChainPriorityFilter)
	// A frame for many guests has no one receiver whose policy could judge it.
	for _, kind := range []byte{unix.PACKET_BROADCAST, unix.PACKET_MULTICAST} {
		forward(toGuest, nft.Equals(&expr.Meta{Key: expr.MetaKeyPKTTYPE, Register: 1}, []byte{kind}), drop)
	}
	forward(fromGuest, toJudge)
	forward(toGuest, toJudge)

	// What the host itself sends to a guest always passes, and so do the replies.
	input := chain("input", nftables.ChainHookInput, *nftables.ChainPriorityFilter)
	input(nft.Equals(&expr.Ct{Key: expr.CtKeyDIRECTION, Register: 1}, []byte{reply}), accept)
	input(fromGuest, nft.ToPort(unix.IPPROTO_UDP, dhcpPort), accept)
	input(fromGuest, toJudge)

	// The mark is set after all other chains, which might otherwise overwrite it.
	const last = 1000
	mark := nft.Part{
		&expr.Meta{Key: expr.MetaKeyMARK, Register: 1}, withPolicyMark(true), &expr.Meta{Key: expr.MetaKeyMARK, Register: 1, SourceRegister: true},
	}
	chain("arriving", nftables.ChainHookPrerouting, last)(fromGuest, mark)
	chain(markingChain, nftables.ChainHookPostrouting, last)(toGuest, mark)
}
