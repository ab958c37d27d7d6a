// Package metrics is what a node tells Prometheus.
//
// Names that start with cocoon_vk_ are those of the agent that Torpor replaces,
// so existing dashboards keep working. Every series exists from start-up, so an
// alert sees the first failure as a rise from zero.
package metrics

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// seconds covers a local wake as well as the push of a large VM.
var seconds = []float64{.005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 20, 30, 45, 60, 120, 300, 600, 1200, 1800, 3600}

// Metrics records what happens to a node's VMs.
type Metrics struct {
	save, push, boot, wake *prometheus.HistogramVec
	pull, addressWait      prometheus.Histogram
	failures, transferred  *prometheus.CounterVec
	registerer             prometheus.Registerer
}

// New registers the metrics of a node whose default is the named hypervisor, and
// whose VMs can fail for the given reasons.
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
		save:       histogram("cocoon_vk_snapshot_save_duration_seconds", "Time from pausing a guest until its snapshot is safe on the local disk.", "namespace"),
		push:       histogram("cocoon_vk_snapshot_push_duration_seconds", "Time to compress a snapshot and store it in the registry.", "namespace"),
		boot:       histogram("cocoon_vk_vm_boot_duration_seconds", "Time from starting a hypervisor until its new guest is ready.", "namespace", "mode", "backend"),
		wake:       histogram("torpor_wake_duration_seconds", "Time from starting to pull or restore a snapshot until its guest is ready.", "source"),
		pull: with.NewHistogram(prometheus.HistogramOpts{
			Name: "cocoon_vk_snapshot_pull_duration_seconds", Help: "Time to fetch and verify a snapshot from the registry.", Buckets: seconds}),
		addressWait: with.NewHistogram(prometheus.HistogramOpts{
			Name: "torpor_address_wait_duration_seconds", Help: "Time that a running guest took to confirm its address.", Buckets: seconds}),
		failures:    counter("torpor_failures_total", "Failed attempts, including those that a retry later made good.", "reason", reasons...),
		transferred: counter("torpor_snapshot_bytes_total", "Compressed size of the snapshots pushed and pulled.", "direction", "push", "pull"),
	}
	m.save.WithLabelValues("default")
	m.push.WithLabelValues("default")
	m.boot.WithLabelValues("default", "run", backend)
	m.wake.WithLabelValues("local")
	m.wake.WithLabelValues("registry")
	return m
}

// Saved records a snapshot written to the local disk.
func (m *Metrics) Saved(namespace string, took time.Duration) {
	m.save.WithLabelValues(namespace).Observe(took.Seconds())
}

// Pushed records a snapshot stored in the registry.
func (m *Metrics) Pushed(namespace string, took time.Duration, bytes int64) {
	m.push.WithLabelValues(namespace).Observe(took.Seconds())
	m.transferred.WithLabelValues("push").Add(float64(bytes))
}

// Pulled records a snapshot fetched from the registry.
func (m *Metrics) Pulled(took time.Duration, bytes int64) {
	m.pull.Observe(took.Seconds())
	m.transferred.WithLabelValues("pull").Add(float64(bytes))
}

// Booted records a new guest that became ready.
func (m *Metrics) Booted(namespace, backend string, took time.Duration) {
	m.boot.WithLabelValues(namespace, "run", backend).Observe(took.Seconds())
}

// Woke records a restored guest that became ready.
func (m *Metrics) Woke(pulled bool, took time.Duration) {
	source := "local"
	if pulled {
		source = "registry"
	}
	m.wake.WithLabelValues(source).Observe(took.Seconds())
}

// Confirmed records the end of a wait for an address.
func (m *Metrics) Confirmed(waited time.Duration) { m.addressWait.Observe(waited.Seconds()) }

// Failed counts a failed attempt.
func (m *Metrics) Failed(reason string) { m.failures.WithLabelValues(reason).Inc() }
