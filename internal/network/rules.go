package network

import (
	"errors"
	"net/netip"
	"sync"

	"github.com/vishvananda/netlink"

	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/netwatch/policy"
)

// Pod identifies the pod of a VM.
type Pod struct{ UID, Namespace, Name string }

// Guest is a VM that has a tap, or is about to get one.
type Guest struct {
	NIC
	// Address is invalid while an external DHCP server has not leased one.
	Address netip.Addr
	// Joined is true on a bridge that someone else manages.
	Joined bool
	// Unenforceable says why network policies cannot be enforced for the guest, if they cannot.
	Unenforceable string
}

// Admission decides what each guest may send and receive. It passes its decisions to Networks.Enforce.
type Admission interface {
	// Resume lists the guests that an earlier daemon has left, before any other call.
	Resume([]Guest)
	// Admit returns once the guest's rules are in force. It fails if the guest may not have a tap.
	// Plugged is true if the guest has one already.
	Admit(g Guest, plugged bool) error
	// Forget says that a VM's tap is gone.
	Forget(owner string)
}

// Rules say what all guests may send and receive.
type Rules struct {
	policy.Ruleset
	// Taps has an entry for each guest, by the id of its VM.
	Taps map[string]TapRules
}

// TapRules are the rules that are enforced on a guest's own tap.
type TapRules struct {
	Guard     bridge.Guard
	Bandwidth bridge.Bandwidth
	// KeepBandwidth leaves the tap's limits as they are.
	KeepBandwidth bool
}

// enforcement is what Networks knows of the rules in the kernel.
type enforcement struct {
	mu        sync.Mutex
	admission Admission
	table     *policy.Table
	// rules are the last that were given. Its Taps are nil before that.
	rules Rules
	// applied has the rules that each tap is known to have, and confined the address that it may send from.
	applied  map[string]TapRules
	confined map[string]netip.Addr
	// sealed is nil while it is not known whether the bridge is.
	sealed *bool
}

// Govern has every guest admitted by a from now on. Known are the NICs that may still have a tap, with their addresses.
// Until Enforce is first called, the rules of an earlier daemon stay in force.
func (n *Networks) Govern(a Admission, known []Guest) {
	e := &n.enforcement
	e.admission, e.applied, e.confined = a, map[string]TapRules{}, map[string]netip.Addr{}
	if n.Bridge != nil {
		e.table = policy.NewTable(n.Bridge.Name())
	}
	var left []Guest
	for _, g := range known {
		if hasTap(g.Owner) {
			left = append(left, n.describe(g.NIC, g.Address))
			e.confined[g.Owner] = g.Address
		}
	}
	a.Resume(left)
}

func hasTap(owner string) bool {
	_, absent := netlink.LinkByName(TapName(owner))
	return absent == nil
}

func (n *Networks) describe(c NIC, address netip.Addr) Guest {
	g := Guest{NIC: c, Address: address, Joined: n.ExternalDHCP(c)}
	if g.Joined {
		g.Unenforceable = "its network is a bridge that the node has only joined"
	} else if !bridge.Netfiltered() {
		g.Unenforceable = "the host has not loaded the kernel module br_netfilter"
	}
	return g
}

// admit puts a guest's rules in force for its address, before its tap lets that address through.
func (n *Networks) admit(b *bridge.Bridge, c NIC, address netip.Addr) error {
	e := &n.enforcement
	if e.admission == nil {
		return nil
	}
	plugged := hasTap(c.Owner)
	e.mu.Lock()
	earlier := e.confined[c.Owner]
	e.confined[c.Owner] = address
	e.mu.Unlock()
	// The rules for the earlier address are about to go.
	if plugged && earlier.IsValid() && earlier != address {
		if err := b.Confine(TapName(c.Owner), c.MAC, netip.IPv4Unspecified()); err != nil {
			return err
		}
	}
	return e.admission.Admit(n.describe(c, address), plugged)
}

// guard gives a tap that has just been confined its own rules.
func (e *enforcement) guard(owner string) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	// The tap may be new, or may have lost its filters.
	delete(e.applied, owner)
	if rules, known := e.rules.Taps[owner]; known {
		return errors.Join(e.applyToTap(owner, rules))
	}
	return nil
}

func (e *enforcement) forget(owner string) {
	if e.admission == nil {
		return
	}
	e.admission.Forget(owner)
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.applied, owner)
	delete(e.confined, owner)
}

// applyToTap does nothing if the tap has these rules. The caller must hold mu.
func (e *enforcement) applyToTap(owner string, rules TapRules) (guardErr, bandwidthErr error) {
	if has, known := e.applied[owner]; known && has == rules {
		return nil, nil
	}
	delete(e.applied, owner)
	guardErr = bridge.SetGuard(TapName(owner), rules.Guard)
	if !rules.KeepBandwidth {
		bandwidthErr = bridge.SetBandwidth(TapName(owner), rules.Bandwidth)
	}
	if guardErr == nil && bandwidthErr == nil {
		e.applied[owner] = rules
	}
	return guardErr, bandwidthErr
}

// Enforce puts rules in force. If the policy rules cannot be written, it blocks the guests that they isolate, and
// leaves the others alone. Unlimited says, by the id of its VM, why a guest has not got its bandwidth.
func (n *Networks) Enforce(rules Rules) (unlimited map[string]error, err error) {
	e := &n.enforcement
	e.mu.Lock()
	defer e.mu.Unlock()
	isolates := len(rules.Guests) > 0
	var tableErr error
	if isolates {
		tableErr = e.table.Apply(rules.Ruleset)
	}
	e.rules, unlimited = rules, map[string]error{}
	for owner, tap := range rules.Taps {
		if _, isolated := rules.Guests[e.confined[owner]]; tableErr != nil && isolated {
			tap.Guard = bridge.Blocked
		} else if tableErr != nil && tap.Guard == bridge.Sealed {
			tap.Guard = bridge.Unguarded
		}
		rules.Taps[owner] = tap
	}
	// Guests are blocked before any other tap is opened.
	for _, blocking := range []bool{true, false} {
		for owner, tap := range rules.Taps {
			if blocking == (tap.Guard == bridge.Blocked) {
				guardErr, bandwidthErr := e.applyToTap(owner, tap)
				if err = errors.Join(err, guardErr); bandwidthErr != nil {
					unlimited[owner] = bandwidthErr
				}
			}
		}
	}
	if seal := isolates && tableErr == nil; n.Bridge != nil && (seal || err == nil) && (e.sealed == nil || *e.sealed != seal) {
		err = errors.Join(err, n.setSeal(seal))
	}
	return unlimited, errors.Join(tableErr, err)
}

// setSeal is called once the table is written, or is no longer needed. A seal drops everything while there is no
// table, so it comes after the table and goes before it. The caller must hold the enforcement's lock.
func (n *Networks) setSeal(on bool) error {
	e := &n.enforcement
	taps := map[string]bool{}
	for owner := range e.rules.Taps {
		taps[TapName(owner)] = true
	}
	err := errors.Join(n.Bridge.BlockStrangers(func(tap string) bool { return taps[tap] }, on), n.Bridge.Seal(on))
	if err == nil && !on {
		err = e.table.Remove()
	}
	if e.sealed = &on; err != nil {
		e.sealed = nil
	}
	return err
}

// Enforcing reports whether the policy rules that were last put in force are still there.
func (n *Networks) Enforcing() bool {
	e := &n.enforcement
	e.mu.Lock()
	defer e.mu.Unlock()
	return len(e.rules.Guests) == 0 || e.table.Intact()
}

// isolates reports whether a policy may drop what the guest at an address sends.
func (e *enforcement) isolates(address netip.Addr) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	_, isolated := e.rules.Guests[address]
	return isolated
}

func (e *enforcement) close() {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.table != nil {
		e.table.Close()
	}
}
