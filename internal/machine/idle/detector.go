// Package idle finds out when a guest may be put to sleep, and holds its tap while it sleeps.
//
// A guest is idle once it has had no traffic and no session, and has used hardly any CPU, for as
// long as its pod asks. No packet is lost on the way into a sleep or out of it.
package idle

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/internal/network"
)

const (
	// checksPerPeriod is how often, at least, a guest is checked within the time for which it must be idle.
	checksPerPeriod = 8
	// The record keeps maxStoredConnections of a guest's connections for a later daemon, and is
	// written for them at most once in storeInterval.
	maxStoredConnections, storeInterval = 16, 10 * time.Second
	// sleepShare is the percentage of another server's DHCP lease during which a guest may sleep. The guest
	// renews after half of the lease by its own clock, which under QEMU leaves out the time asleep.
	sleepShare = 40
)

// These complete the sentences "the guest is kept awake by" and "the guest is woken by".
const (
	BySession = "an exec, attach or port-forward"
	ByLease   = "its lease, which it must renew"
)

// Guest is what the worker knows of a running guest at the moment of a check.
type Guest struct {
	// Run tells one run of a hypervisor from the next.
	Run time.Time
	// CPU returns the CPU time that the guest has used in this run, apart from answering probes, and how long it has waited for a CPU.
	CPU func() (used, waited time.Duration, err error)
	// MilliCPULimit is the lowest CPU limit of its pod and its containers, or zero if none has one.
	MilliCPULimit int64
	// HadSession is true if a session is open, or has been since the last check.
	HadSession bool
	// Healthy is true if the guest is ready, and its pod still asks for the same idle time.
	Healthy bool
	// ProbePending is true if a probe is on its way to a verdict, which a sleep would make it forget.
	ProbePending bool
}

// Status is a detector's latest finding.
type Status struct {
	// Idle is true if the guest has been idle for as long as its pod asks.
	Idle bool
	// BusyWith is what last kept the guest awake.
	BusyWith string
	// Since is when the guest last did something that starts the count over. It is zero unless the guest is followed.
	Since time.Time
}

// Detector follows the activity of one VM's guest, also while that sleeps. Only the VM's worker uses it.
type Detector struct {
	Taps network.Taps
	// MilliCPU is the share of a CPU that an idle guest may use.
	MilliCPU int64

	status Status
	// traffic is nil unless the detector follows the guest at address.
	traffic network.Activity
	address netip.Addr
	// sleep is for the record, to which it was last written at the time stored.
	sleep  state.Sleep
	stored time.Time
	// lastActive is when the guest last did something that starts the count over.
	lastActive time.Time
	cpu        cpuMeter
}

// Status returns the latest finding.
func (d *Detector) Status() Status {
	status := d.status
	status.Since = d.lastActive
	return status
}

// Follow begins to follow the guest's traffic at the address, unless the detector already does.
func (d *Detector) Follow(r state.Record, address netip.Addr) error {
	if d.traffic != nil && d.address == address {
		return nil
	}
	d.Stop()
	traffic, err := d.Taps.Observe(r.NIC(), address, r.Sleep.Connections)
	if err != nil {
		return err
	}
	d.traffic, d.address, d.sleep = traffic, address, r.Sleep
	return nil
}

// Stop ends the following of the guest's traffic.
func (d *Detector) Stop() {
	if d.traffic != nil {
		_ = d.traffic.Close() // It only listens, so nothing is lost.
	}
	*d = Detector{Taps: d.Taps, MilliCPU: d.MilliCPU, status: d.status}
}

// Reset withdraws the finding that the guest is idle.
func (d *Detector) Reset() { d.status.Idle = false }

// StayAwake records what stands in the way of sleep. It does not start the count over.
func (d *Detector) StayAwake(by string) { d.status = Status{BusyWith: by} }

// Active records what the guest has just done, and starts the count over.
func (d *Detector) Active(with string) {
	d.StayAwake(with)
	d.lastActive = time.Now()
}

// Check updates the Status of a guest that is being followed, and returns when to check again.
func (d *Detector) Check(r state.Record, after time.Duration, g Guest) time.Duration {
	if !d.cpu.run.Equal(g.Run) {
		d.lastActive = time.Now()
	}
	working := d.cpu.works(g, d.MilliCPU, after)
	needed := d.Needed(g)
	open := d.traffic.Connections()
	d.followLease(r)
	d.sleep.Connections = open[:min(len(open), maxStoredConnections)]

	switch left := after - time.Since(d.lastActive); {
	case needed:
	case working:
		d.Active("its use of the CPU")
	case left > 0:
		// The pod may have asked for a longer time since the guest was found idle.
		d.Reset()
		return min(left, after/checksPerPeriod)
	case g.ProbePending:
		d.StayAwake("a probe that has not passed")
	case len(open) > 0:
		d.traffic.Challenge()
		d.StayAwake(fmt.Sprintf("a connection between its port %d and %s", open[0].Port, open[0].Peer))
	case !d.sleep.WakeBy.IsZero() && time.Until(d.sleep.WakeBy) < time.Second:
		d.StayAwake(ByLease)
	default:
		d.status.Idle = true
	}
	return after / checksPerPeriod
}

// Needed reports whether the guest has had a session or traffic since the last call, or is not healthy.
func (d *Detector) Needed(g Guest) bool {
	traffic := d.traffic.Traffic()
	switch {
	case g.HadSession:
		d.Active(BySession)
	case traffic != "":
		d.Active(traffic)
	case !g.Healthy:
		d.Active("not being ready")
	default:
		return false
	}
	return true
}

// Remember returns what a later daemon could not find out about a guest that may sleep, and
// reports whether it is time to store that in the record.
func (d *Detector) Remember(r state.Record, wanted spec.VM) (sleep state.Sleep, store bool) {
	d.sleep.Allowed = true
	d.sleep.MilliCPURequest, d.sleep.MilliCPULimit = wanted.MilliCPURequest, wanted.MilliCPULimit
	d.sleep.Began = r.Sleep.Began
	connectionsDue := !slices.Equal(d.sleep.Connections, r.Sleep.Connections) && time.Since(d.stored) >= storeInterval
	store = !r.Sleep.Allowed || connectionsDue
	if store {
		d.stored = time.Now()
	}
	return d.sleep, store
}

// AtSleep returns what to store of a guest that has just been saved. Plan has the fields that are about this one sleep.
func (d *Detector) AtSleep(r state.Record, plan state.Sleep) state.Sleep {
	d.sleep.Asked, d.sleep.Due, d.sleep.Schedule, d.sleep.MemoryBytes = plan.Asked, plan.Due, plan.Schedule, plan.MemoryBytes
	// A renewal does not count as traffic, so one may have come since the guest was found idle.
	d.followLease(r)
	return d.sleep
}

// followLease sets the time by which the guest must wake, whenever it has got a new lease from another server.
func (d *Detector) followLease(r state.Record) {
	switch _, ends := d.Taps.Lease(r.NIC()); {
	case ends.IsZero():
		d.sleep.LeaseEnds, d.sleep.WakeBy = time.Time{}, time.Time{}
	case !ends.Equal(d.sleep.LeaseEnds):
		d.sleep.LeaseEnds = ends
		d.sleep.WakeBy = time.Now().Add(time.Until(ends) / 100 * sleepShare).Round(0)
	}
}
