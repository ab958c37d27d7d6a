package policy

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/torpor/torpor/netwatch/internal/nft"
)

const (
	// A transaction has at most batchMessages, and a message at most batchElements. That fits
	// the socket buffers of a process which may not enlarge them.
	batchMessages, batchElements = 48, 256
	// The cache of allowed connections has this size and lifetime. A connection that is not in it is judged by the rules.
	cacheSize, cacheTime = 16 << 10, time.Minute
)

// Table is the nftables table of one bridge. It is not safe for concurrent use.
//
// New chains and sets are built beside the old ones. One transaction then switches to them, and the old ones go last.
type Table struct {
	bridge string

	// owned is nil until a ruleset has been applied, and after a failure. The rest is then unset too.
	owned *nft.Owned
	// named counts the chains and sets that have been given a name.
	named int
	// queued counts the messages that have not been sent, and err is the first failure to send some.
	queued int
	err    error

	sets    map[string]writtenSet
	chains  map[string]*nftables.Chain
	current generation
}

type writtenSet struct {
	*nftables.Set
	content *Set
}

// NewTable returns the table for the named bridge. It leaves the kernel's rules as they are.
func NewTable(bridge string) *Table { return &Table{bridge: bridge} }

func (t *Table) name() string { return "torpor-policy-" + t.bridge }

// Intact reports whether the kernel still has the table, and protects it.
func (t *Table) Intact() bool { return t.owned != nil && t.owned.Intact(markingChain, 1) }

// Remove ends all enforcement.
func (t *Table) Remove() error {
	t.Close()
	return nft.RemoveOwned(nftables.TableFamilyIPv4, t.name())
}

// Close leaves the rules in force. The table may be used again.
func (t *Table) Close() {
	if t.owned != nil {
		t.owned.Close()
	}
	*t = Table{bridge: t.bridge}
}

// Apply puts a ruleset in force. If it fails, parts of the last one may still be.
func (t *Table) Apply(rules Ruleset) error {
	var err error
	if t.Intact() {
		err = t.write(rules)
	} else {
		err = t.replace(rules)
	}
	if err != nil {
		t.Close()
		return fmt.Errorf("write the nftables table %s: %w", t.name(), err)
	}
	return nil
}

// replace writes a new table, and then removes those from before. In between, a packet must pass both.
func (t *Table) replace(rules Ruleset) error {
	earlier := t.owned
	owned, err := nft.Own(nftables.TableFamilyIPv4, t.name(), t.bridge)
	if err != nil {
		return err
	}
	*t = Table{bridge: t.bridge, owned: owned, sets: map[string]writtenSet{}, chains: map[string]*nftables.Chain{}}
	err = t.write(rules)
	if earlier != nil {
		earlier.Close()
	}
	if err != nil {
		return errors.Join(err, owned.Discard())
	}
	return owned.RemoveEarlier()
}

func (t *Table) write(rules Ruleset) error {
	for name, content := range rules.Sets {
		t.writeSet(name, content)
	}
	var ingress, egress, selves []nftables.SetElement
	inUse := map[string]bool{}
	jump := func(to *[]nftables.SetElement, guest netip.Addr, list *Allowlist, peer func(uint32) expr.Any) {
		if list != nil {
			inUse[list.Key] = true
			*to = append(*to, nftables.SetElement{Key: guest.AsSlice(), VerdictData: &expr.Verdict{Kind: expr.VerdictJump, Chain: t.chainFor(list, peer).Name}})
		}
	}
	for guest, isolation := range rules.Guests {
		jump(&ingress, guest, isolation.Ingress, client)
		jump(&egress, guest, isolation.Egress, server)
		selves = append(selves, nftables.SetElement{Key: append(guest.AsSlice(), guest.AsSlice()...)})
	}
	earlier, chains := t.current, nftables.Set{KeyType: nftables.TypeIPAddr, IsMap: true, DataType: nftables.TypeVerdict}
	t.current = generation{
		ingress: t.addSet(chains, ingress), egress: t.addSet(chains, egress),
		selves: t.addSet(nftables.Set{KeyType: nftables.MustConcatSetType(nftables.TypeIPAddr, nftables.TypeIPAddr)}, selves),
		allowed: t.addSet(nftables.Set{
			KeyType: nftables.MustConcatSetType(nftables.TypeIPAddr, nftables.TypeIPAddr, nftables.TypeInetProto, nftables.TypeInetService),
			Dynamic: true, HasTimeout: true, Timeout: cacheTime, Size: cacheSize,
		}, nil),
	}
	if t.flush(); t.err != nil {
		return t.err
	}
	t.addEntryChains(t.current)
	if earlier.allowed != nil {
		for _, set := range []*nftables.Set{earlier.ingress, earlier.egress, earlier.selves, earlier.allowed} {
			t.owned.DelSet(set)
		}
	}
	t.flush()

	for key, chain := range t.chains {
		if !inUse[key] {
			delete(t.chains, key)
			t.owned.DelChain(chain)
			t.sent(1)
		}
	}
	for name, set := range t.sets {
		if rules.Sets[name] == nil {
			delete(t.sets, name)
			t.owned.DelSet(set.Set)
			t.sent(1)
		}
	}
	t.flush()
	return t.err
}

func (t *Table) newName() string {
	t.named++
	return fmt.Sprint("x", t.named)
}

// sent counts messages, and sends them once there are enough for a transaction.
func (t *Table) sent(messages int) {
	if t.queued += messages; t.queued >= batchMessages {
		t.flush()
	}
}

func (t *Table) flush() { t.queued, t.err = 0, cmp.Or(t.err, t.owned.Flush()) }

// chainFor returns the chain of an allowlist. It returns for an allowed packet, and drops any other.
func (t *Table) chainFor(list *Allowlist, peer func(uint32) expr.Any) *nftables.Chain {
	if chain := t.chains[list.Key]; chain != nil {
		return chain
	}
	chain := t.owned.AddChain(&nftables.Chain{Table: t.owned.Table, Name: t.newName()})
	t.chains[list.Key] = chain
	for _, rule := range list.Rules {
		nft.AddRule(t.owned.Conn, chain, t.match(rule, peer), nft.Verdict(expr.VerdictReturn))
		t.sent(1)
	}
	nft.AddRule(t.owned.Conn, chain, noteDenial(true))
	nft.AddRule(t.owned.Conn, chain, nft.Verdict(expr.VerdictDrop))
	t.sent(3)
	return chain
}

func (t *Table) addSet(set nftables.Set, elements []nftables.SetElement) *nftables.Set {
	set.Table, set.Name = t.owned.Table, t.newName()
	t.err = cmp.Or(t.err, t.owned.AddSet(&set, nil))
	t.sent(1)
	t.change(&set, t.owned.SetAddElements, elements)
	return &set
}

func (t *Table) change(set *nftables.Set, how func(*nftables.Set, []nftables.SetElement) error, elements []nftables.SetElement) {
	for chunk := range slices.Chunk(elements, batchElements) {
		t.err = cmp.Or(t.err, how(set, chunk))
		t.sent(batchMessages / 4)
	}
}

// writeSet creates a set, or changes only the members that differ.
func (t *Table) writeSet(name string, content *Set) {
	written, exists := t.sets[name]
	switch {
	case written.content == content, exists && content.Kind == Networks:
	case exists:
		t.change(written.Set, t.owned.SetDeleteElements, content.Kind.elements(without(written.content.Members, content.Members)))
		t.change(written.Set, t.owned.SetAddElements, content.Kind.elements(without(content.Members, written.content.Members)))
	case content.Kind == Networks:
		var bounds []nftables.SetElement
		for _, r := range content.Ranges {
			bounds = append(bounds, nftables.SetElement{Key: r.From().AsSlice()})
			// A range without an end reaches to the last address.
			if end := r.To().Next(); end.IsValid() {
				bounds = append(bounds, nftables.SetElement{Key: end.AsSlice(), IntervalEnd: true})
			}
		}
		written.Set = t.addSet(nftables.Set{KeyType: nftables.TypeIPAddr, Interval: true}, bounds)
	case content.Kind == AddressesAndPorts:
		written.Set = t.addSet(nftables.Set{KeyType: nftables.MustConcatSetType(nftables.TypeIPAddr, nftables.TypeInetService)}, content.Kind.elements(content.Members))
	default:
		written.Set = t.addSet(nftables.Set{KeyType: nftables.TypeIPAddr}, content.Kind.elements(content.Members))
	}
	t.sets[name] = writtenSet{written.Set, content}
}

func (k SetKind) elements(members []netip.AddrPort) (elements []nftables.SetElement) {
	for _, member := range members {
		key := member.Addr().AsSlice()
		if k == AddressesAndPorts {
			// Each part of a key is padded to 4 bytes.
			key = append(binary.BigEndian.AppendUint16(key, member.Port()), 0, 0)
		}
		elements = append(elements, nftables.SetElement{Key: key})
	}
	return elements
}

// without returns the members of one sorted list that another lacks.
func without(all, others []netip.AddrPort) []netip.AddrPort {
	return slices.DeleteFunc(slices.Clone(all), func(member netip.AddrPort) bool {
		_, found := slices.BinarySearchFunc(others, member, netip.AddrPort.Compare)
		return found
	})
}
