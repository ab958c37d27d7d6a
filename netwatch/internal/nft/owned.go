package nft

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"path"
	"strings"
	"time"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/backoff"
)

// releaseTimeout limits the wait for the kernel to release the table of a keeper that has been stopped.
const releaseTimeout = 10 * time.Second

var releasePoll = backoff.Policy{First: time.Millisecond, Max: 50 * time.Millisecond}

// protections are the table flags to try, in order. Linux has the flag owner since 5.12. It has persist since 6.9,
// and without that removes a table whose socket is closed.
var protections = []nftables.TableFlags{nftables.TableFlagOwner | nftables.TableFlagPersist, nftables.TableFlagOwner, 0}

// Owned is a table that only its own connection can change, and that `nft flush ruleset` leaves alone.
//
// The kernel protects a table for as long as its socket is open. A small process, the keeper, holds a copy of the
// socket, so the protection outlasts the daemon. A later daemon fills a table of its own, and then removes the earlier
// ones. A table is named NAME.NUMBER, with a random number.
type Owned struct {
	*nftables.Conn
	Table *nftables.Table

	name         string
	keeperExited <-chan struct{}
}

// Own creates an empty table. Its keeper ends once the host no longer has the named link.
func Own(family nftables.TableFamily, name, link string) (*Owned, error) {
	var socket *netlink.Conn
	conn, err := Open(nftables.AsLasting(), nftables.WithSockOptions(func(c *netlink.Conn) error {
		socket = c
		return nil
	}))
	if err != nil {
		return nil, err
	}
	table := fmt.Sprint(name, ".", rand.Uint32())
	exited, err := startKeeper(socket, table, link)
	if err != nil {
		return nil, errors.Join(err, conn.CloseLasting())
	}
	o := &Owned{Conn: conn, name: name, keeperExited: exited}
	for _, flags := range protections {
		o.Table = conn.AddTable(&nftables.Table{Family: family, Name: table, Flags: flags})
		err = conn.Flush()
		if !errors.Is(err, unix.EOPNOTSUPP) && !errors.Is(err, unix.EINVAL) {
			break
		}
	}
	if err != nil {
		stopKeeper(context.Background(), table)
		return nil, errors.Join(err, conn.CloseLasting())
	}
	return o, nil
}

// ReplaceChain queues an empty filter chain in place of any of that name, and returns a function that appends a rule
// to it. A chain without a hook is reached only from other chains.
func (o *Owned) ReplaceChain(name string, hook *nftables.ChainHook, priority nftables.ChainPriority) func(...Part) {
	chain := &nftables.Chain{Table: o.Table, Name: name}
	if hook != nil {
		chain.Type, chain.Hooknum, chain.Priority = nftables.ChainTypeFilter, hook, &priority
	}
	o.FlushChain(o.AddChain(chain))
	return func(parts ...Part) { AddRule(o.Conn, chain, parts...) }
}

// Intact reports whether the keeper runs, and the chain has the given number of rules.
func (o *Owned) Intact(chain string, rules int) bool {
	select {
	case <-o.keeperExited:
		return false
	default:
		return HasRules(o.Table, chain, rules)
	}
}

// Close leaves the table in force.
func (o *Owned) Close() {
	_ = o.CloseLasting() // Nothing is waiting to be sent.
}

// Discard removes the table, and ends its keeper.
func (o *Owned) Discard() error {
	o.Close()
	return removeOwned(o.Table.Family, o.name, func(table string) bool { return table == o.Table.Name })
}

// RemoveEarlier removes all other tables of the same name. Their connections must be closed.
func (o *Owned) RemoveEarlier() error {
	return removeOwned(o.Table.Family, o.name, func(table string) bool { return table != o.Table.Name })
}

// RemoveOwned removes all tables that Own has made under a name. Their connections must be closed.
func RemoveOwned(family nftables.TableFamily, name string) error {
	return removeOwned(family, name, func(string) bool { return true })
}

func removeOwned(family nftables.TableFamily, name string, chosen func(table string) bool) error {
	tables, err := new(nftables.Conn).ListTablesOfFamily(family)
	if lacksNftables(err) {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), releaseTimeout)
	defer cancel()
	for _, table := range tables {
		if strings.TrimSuffix(table.Name, path.Ext(table.Name)) != name || !chosen(table.Name) {
			continue
		}
		var removal error
		_ = releasePoll.Until(ctx, func() (bool, error) { // After a time-out, removal has the cause.
			stopKeeper(ctx, table.Name)
			conn := new(nftables.Conn)
			conn.DelTable(table)
			removal = conn.Flush()
			return !errors.Is(removal, unix.EPERM), nil
		})
		if removal != nil && !errors.Is(removal, unix.ENOENT) {
			err = errors.Join(err, fmt.Errorf("remove the table %s: %w", table.Name, removal))
		}
	}
	return err
}
