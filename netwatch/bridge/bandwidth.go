package bridge

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	// shaperHandle is that of the token bucket which limits a rate. On a tap, it is the child of the gate.
	shaperHandle = gateHandle + 1<<16
	// A shaper lets a burst of burstTime pass, and at least minBurst, which holds a jumbo frame.
	burstTime, minBurst = 20 * time.Millisecond, 16 << 10
	// Its queue holds queueTime of traffic, and minQueue more for the segments of two large TCP packets.
	queueTime, minQueue = 50 * time.Millisecond, 128 << 10
)

// Bandwidth limits a guest's traffic, in bits per second. Zero means no limit.
type Bandwidth struct{ Ingress, Egress uint64 }

func shaperFor(bitsPerSecond uint64) bucket {
	if bitsPerSecond == 0 {
		return openBucket
	}
	rate := min(max(bitsPerSecond/8, 1), openBucket.bytesPerSecond)
	return bucket{
		bytesPerSecond: rate, size: max(burstTime, minBurst*time.Second/time.Duration(rate)),
		queueBytes: uint32(min(rate/uint64(time.Second/queueTime)+minQueue, 1<<30)),
	}
}

// shaperName names the link on which a tap's outgoing traffic is queued. A link can only queue what it sends, and
// to its tap a guest's traffic is incoming.
func shaperName(tap string) string { return tap + "s" }

// SetBandwidth limits the traffic of the guest behind a tap on which Confine was called. It does nothing if there is no such tap.
func SetBandwidth(tap string, limit Bandwidth) error {
	link, err := netlink.LinkByName(tap)
	if isAbsent(err) {
		return nil
	}
	if err == nil {
		err = errors.Join(limitIngress(link, limit.Ingress), limitEgress(link, limit.Egress))
	}
	if err != nil {
		return fmt.Errorf("limit the bandwidth of tap %s (this needs the kernel's sch_tbf, ifb, cls_u32 and act_mirred): %w", tap, err)
	}
	return nil
}

func limitIngress(tap netlink.Link, bitsPerSecond uint64) error {
	if bitsPerSecond > 0 {
		return shaperFor(bitsPerSecond).set(tap.Attrs().Index, shaperHandle, gateHandle|1, unix.NLM_F_CREATE)
	}
	// A shaper stays and is opened, because removing it would drop its queue.
	if err := openBucket.set(tap.Attrs().Index, shaperHandle, gateHandle|1, 0); !errors.Is(err, unix.ENOENT) {
		return err
	}
	return nil
}

func limitEgress(tap netlink.Link, bitsPerSecond uint64) error {
	index, name := tap.Attrs().Index, shaperName(tap.Attrs().Name)
	if bitsPerSecond == 0 {
		return cmp.Or(setFilter(index, netlink.HANDLE_MIN_INGRESS, shaperPriority, nil), removeLink(name))
	}
	shaper, err := ensure(&netlink.Ifb{LinkAttrs: netlink.LinkAttrs{Name: name, TxQLen: 1000}})
	if err != nil {
		return err
	}
	if err := cmp.Or(shaperFor(bitsPerSecond).set(shaper.Attrs().Index, shaperHandle, netlink.HANDLE_ROOT, unix.NLM_F_CREATE), netlink.LinkSetUp(shaper)); err != nil {
		return err
	}
	filters, err := netlink.FilterList(tap, netlink.HANDLE_MIN_INGRESS)
	for _, filter := range filters {
		if redirect, is := filter.(*netlink.U32); is && redirect.RedirIndex == shaper.Attrs().Index {
			return nil
		}
	}
	// ARP is not queued, so that a guest at its limit still confirms its address.
	return cmp.Or(err, setFilter(index, netlink.HANDLE_MIN_INGRESS, shaperPriority, nil), netlink.FilterAdd(&netlink.U32{
		FilterAttrs: netlink.FilterAttrs{LinkIndex: index, Parent: netlink.HANDLE_MIN_INGRESS, Priority: shaperPriority, Protocol: unix.ETH_P_IP},
		Actions:     []netlink.Action{netlink.NewMirredAction(shaper.Attrs().Index)},
	}))
}
