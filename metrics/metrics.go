// Package metrics defines the Prometheus metrics of a node.
//
// Names that start with cocoon_vk_ come from vk-cocoon, the agent that Torpor replaces, so existing
// dashboards keep working. Every series exists from start-up, except those of a single VM or of a
// namespace other than default. An alert therefore sees the first failure as a rise from zero.
package metrics

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// seconds are the histogram buckets. They range from a local wake to the push of a large VM.
var seconds = []float64{.005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 20, 30, 45, 60, 120, 300, 600, 1200, 1800, 3600}

// Metrics records what happens to a node's VMs.
type Metrics struct {
	inherited
	save, push, boot, wake                        *prometheus.HistogramVec
	pull, hibernate, addressWait, checkpointPause prometheus.Histogram
	checkpoints, rollbacks                        *prometheus.CounterVec
	failures, logical, transferred, sleeps        *prometheus.CounterVec
	read, changed                                 prometheus.Counter
	stored                                        *prometheus.GaugeVec
	budget                                        prometheus.Gauge
	registerer                                    prometheus.Registerer
}

// New registers a node's metrics. Backend is the node's default hypervisor, and reasons lists all
// failure reasons.
func New(registerer prometheus.Registerer, backend string, reasons []string) *Metrics {
	with := promauto.With(registerer)
	histogram := func(name, help string, labels ...string) *prometheus.HistogramVec {
		return with.NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: seconds}, labels)
	}
	counter := func(name, help, label string, values ...string) *prometheus.CounterVec {
		vec := with.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, []string{label})
		for _, value := range values {
			vec.WithLabelValues(value)
		}
		return vec
	}
	m := &Metrics{
		registerer: registerer,
		inherited:  newInherited(with, reasons),
		save:       histogram("cocoon_vk_snapshot_save_duration_seconds", "Time from pausing a guest until its snapshot is safe on the local disk.", "namespace"),
		push:       histogram("cocoon_vk_snapshot_push_duration_seconds", "Time to find what changed in a snapshot and store it in the registry.", "namespace"),
		boot:       histogram("cocoon_vk_vm_boot_duration_seconds", "Time from starting a hypervisor until its new guest is ready.", "namespace", "mode", "backend"),
		wake:       histogram("torpor_wake_duration_seconds", "Time from starting to pull or restore a snapshot until its guest is ready.", "source"),
		pull: with.NewHistogram(prometheus.HistogramOpts{
			Name: "cocoon_vk_snapshot_pull_duration_seconds", Help: "Time to fetch and verify a snapshot from the registry.", Buckets: seconds}),
		addressWait: with.NewHistogram(prometheus.HistogramOpts{
			Name: "torpor_address_wait_duration_seconds", Help: "Time that a running guest took to confirm its address.", Buckets: seconds}),
		failures:    counter("torpor_failures_total", "Failed attempts, including those that a retry later made good.", "reason", reasons...),
		transferred: counter("torpor_snapshot_bytes_total", "Bytes of snapshots sent to and received from the registry.", "direction", "push", "pull"),
		logical:     counter("torpor_snapshot_logical_bytes_total", "Size of the snapshots pushed and pulled, without their zero pages.", "direction", "push", "pull"),
		sleeps:      counter("torpor_sleeps_total", "Idle guests that were paused to sleep, by whether they did or were needed meanwhile.", "outcome", "slept", "needed"),
		checkpoints: counter("torpor_checkpoints_total", "Attempts to take a checkpoint.", "result", ok, failed),
		rollbacks:   counter("torpor_rollbacks_total", "Attempts to return a hibernated VM to a checkpoint.", "result", ok, failed),
		checkpointPause: with.NewHistogram(prometheus.HistogramOpts{
			Name: "torpor_checkpoint_pause_seconds", Help: "Longest time for which a checkpoint paused its guest.", Buckets: seconds}),
		read: with.NewCounter(prometheus.CounterOpts{
			Name: "torpor_snapshot_read_bytes_total", Help: "Size of what pushes have read of their files to find the pages that had changed."}),
		changed: with.NewCounter(prometheus.CounterOpts{
			Name: "torpor_snapshot_changed_bytes_total", Help: "Size of the pages that were pushed because the registry lacked them."}),
		hibernate: with.NewHistogram(prometheus.HistogramOpts{
			Name: "torpor_hibernate_duration_seconds", Help: "Time from pausing a guest until the registry has its manifest.", Buckets: seconds}),
		stored: with.NewGaugeVec(prometheus.GaugeOpts{
			Name: "torpor_snapshot_store_bytes", Help: "Disk space that saved VMs take, by whether they have been pushed."}, []string{"copy"}),
		budget: with.NewGauge(prometheus.GaugeOpts{
			Name: "torpor_snapshot_store_budget_bytes", Help: "Disk space above which spare copies are dropped."}),
	}
	m.Stored(Store{})
	m.save.WithLabelValues("default")
	m.push.WithLabelValues("default")
	m.boot.WithLabelValues("default", "run", backend)
	m.boot.WithLabelValues("default", "clone", backend)
	m.wake.WithLabelValues("local")
	m.wake.WithLabelValues("registry")
	m.wake.WithLabelValues("sleep")
	return m
}

// Saved records a snapshot written to the local disk.
func (m *Metrics) Saved(namespace string, took time.Duration) {
	m.save.WithLabelValues(namespace).Observe(took.Seconds())
}

// Pushed records the duration of a push and the bytes that it uploaded.
func (m *Metrics) Pushed(namespace string, took time.Duration, bytes int64) {
	m.push.WithLabelValues(namespace).Observe(took.Seconds())
	m.transferred.WithLabelValues("push").Add(float64(bytes))
}

// Pulled records a snapshot fetched from the registry.
func (m *Metrics) Pulled(took time.Duration, bytes int64) {
	m.pull.Observe(took.Seconds())
	m.transferred.WithLabelValues("pull").Add(float64(bytes))
}

// Checkpointed records an attempt to take a checkpoint.
func (m *Metrics) Checkpointed(succeeded bool) {
	m.checkpoints.WithLabelValues(result(succeeded)).Inc()
}

// PausedForCheckpoint records the longest pause for one checkpoint.
func (m *Metrics) PausedForCheckpoint(took time.Duration) { m.checkpointPause.Observe(took.Seconds()) }

// RolledBack records an attempt to return a VM to a checkpoint.
func (m *Metrics) RolledBack(succeeded bool) { m.rollbacks.WithLabelValues(result(succeeded)).Inc() }

// Transferred records the bytes of a "push" or "pull" that did not finish, or was of no whole snapshot.
func (m *Metrics) Transferred(direction string, bytes int64) {
	m.transferred.WithLabelValues(direction).Add(float64(bytes))
}

// Logical records the uncompressed size of a snapshot after a finished "push" or "pull".
func (m *Metrics) Logical(direction string, bytes int64) {
	m.logical.WithLabelValues(direction).Add(float64(bytes))
}

// Changed records how much a push has read, and the size of the new pages that it has uploaded.
func (m *Metrics) Changed(read, uploaded int64) {
	m.read.Add(float64(read))
	m.changed.Add(float64(uploaded))
}

// Hibernated records the time from pausing a guest until its snapshot is in the registry.
func (m *Metrics) Hibernated(took time.Duration) { m.hibernate.Observe(took.Seconds()) }

// Store is the disk space that saved VMs use on a node, in bytes.
type Store struct {
	// Spare copies have been pushed, and Only copies have not.
	Spare, Only, Budget int64
}

// Stored sets the gauges of the local snapshot store.
func (m *Metrics) Stored(s Store) {
	m.stored.WithLabelValues("spare").Set(float64(s.Spare))
	m.stored.WithLabelValues("only").Set(float64(s.Only))
	m.budget.Set(float64(s.Budget))
}

// Booted records a new guest that became ready.
func (m *Metrics) Booted(namespace, backend string, took time.Duration) {
	m.boot.WithLabelValues(namespace, "run", backend).Observe(took.Seconds())
}

// Cloned records a fork or clone that became ready.
func (m *Metrics) Cloned(namespace, backend string, took time.Duration) {
	m.boot.WithLabelValues(namespace, "clone", backend).Observe(took.Seconds())
}

// Woke records a restored guest that became ready.
func (m *Metrics) Woke(pulled bool, took time.Duration) {
	source := "local"
	if pulled {
		source = "registry"
	}
	m.wake.WithLabelValues(source).Observe(took.Seconds())
}

// SleepAttempted counts an idle guest that was paused, by whether it went to sleep or was needed again first.
func (m *Metrics) SleepAttempted(slept bool) {
	m.sleeps.WithLabelValues(map[bool]string{true: "slept", false: "needed"}[slept]).Inc()
}

// WokeFromSleep records how long a guest took to answer after it was woken from sleep.
func (m *Metrics) WokeFromSleep(took time.Duration) {
	m.wake.WithLabelValues("sleep").Observe(took.Seconds())
}

// Confirmed records how long a guest took to confirm its address.
func (m *Metrics) Confirmed(waited time.Duration) { m.addressWait.Observe(waited.Seconds()) }

// Failed counts a failed attempt.
func (m *Metrics) Failed(reason string) { m.failures.WithLabelValues(reason).Inc() }
