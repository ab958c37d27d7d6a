package metrics

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// Retired lists the metrics of vk-cocoon that have no meaning in Torpor and are not exported.
func Retired() []string {
	return []string{
		"cocoon_vk_snapshot_peer_restore_total", "cocoon_vk_snapshot_peer_restore_duration_seconds", "cocoon_vk_postclone_retry_attempts",
		"cocoon_vk_pod_evict_failure_total", "cocoon_vk_reconcile_adopt_by_name_total", "cocoon_vk_stale_create_reconcile_total",
	}
}

// Attempt is an operation whose successes and failures are counted.
type Attempt string

// These are the operations. Each has a counter named cocoon_vk_<attempt>_total.
const (
	Save         Attempt = "snapshot_save"
	Push         Attempt = "snapshot_push"
	Pull         Attempt = "snapshot_pull"
	Verify       Attempt = "snapshot_verify"
	CloneFromDir Attempt = "clone_from_dir"
	Wake         Attempt = "wake"
	Nudge        Attempt = "wake_renew_nudge"
	LeaseRelease Attempt = "lease_release"
)

const ok, failed = "ok", "failed"

func result(succeeded bool) string {
	if succeeded {
		return ok
	}
	return failed
}

// inherited holds the metrics that dashboards made for vk-cocoon read.
type inherited struct {
	attempts                                              map[Attempt]*prometheus.CounterVec
	pods, hibernations, waits, renames, evidence, resumed *prometheus.CounterVec
	orphans, unanswered                                   prometheus.Counter
	probes                                                *prometheus.HistogramVec
}

func newInherited(with promauto.Factory, reasons []string) inherited {
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return with.NewCounterVec(prometheus.CounterOpts{Name: "cocoon_vk_" + name + "_total", Help: help}, labels)
	}
	i := inherited{
		attempts:     map[Attempt]*prometheus.CounterVec{},
		pods:         counter("pod_lifecycle", "Attempts to create, update or delete a pod's VM.", "op", "result", "reason"),
		hibernations: counter("hibernate", "Attempts at each phase of a hibernation.", "namespace", "phase", "result"),
		waits:        counter("wake_ip_wait", "Woken guests that confirmed their address, or were overdue to.", "namespace", "result"),
		renames:      counter("postclone", "Forks and clones that took on their own identity.", "kind", "result"),
		evidence:     counter("hibernate_evidence", "Looks for saved state under a new pod's VM name.", "verdict"),
		resumed:      counter("startup_resume", "Operations that the node found unfinished at start-up.", "op"),
		orphans:      counter("orphan_vm", "VMs that were not hibernated and had no pod at start-up.").WithLabelValues(),
		unanswered:   counter("vm_inspect_transient_fail", "Questions that a hypervisor did not answer in time.").WithLabelValues(),
		probes: with.NewHistogramVec(prometheus.HistogramOpts{
			Name: "cocoon_vk_probe_duration_seconds", Help: "Time that a pod's probe took.", Buckets: seconds}, []string{"namespace"}),
	}
	for attempt, help := range map[Attempt]string{
		Save: "Saves of a VM to the local disk.", Push: "Pushes of a snapshot.", Pull: "Pulls of a snapshot or template.",
		Verify: "Comparisons of a local snapshot with the registry's.", CloneFromDir: "Clones from a directory of the node.", Wake: "Restores of a saved VM.",
		Nudge: "Prompts to a guest to ask for a lease.", LeaseRelease: "Leases given back on cocoon-net's control socket.",
	} {
		i.attempts[attempt] = counter(string(attempt), help, "result")
	}
	for _, outcome := range []string{ok, failed} {
		for _, vec := range i.attempts {
			vec.WithLabelValues(outcome)
		}
		i.hibernations.WithLabelValues("default", "save", outcome)
		i.hibernations.WithLabelValues("default", "push", outcome)
		i.waits.WithLabelValues("default", outcome)
		i.renames.WithLabelValues("linux", outcome)
	}
	for _, op := range []string{"create", "update", "delete"} {
		i.pods.WithLabelValues(op, ok, "")
		for _, reason := range reasons {
			i.pods.WithLabelValues(op, failed, reason)
		}
	}
	for _, op := range []string{"create", "hibernate", "delete"} {
		i.resumed.WithLabelValues(op)
	}
	i.evidence.WithLabelValues("restore")
	i.evidence.WithLabelValues("none")
	i.probes.WithLabelValues("default")
	return i
}

// Attempted counts one attempt at an operation.
func (m *Metrics) Attempted(what Attempt, succeeded bool) {
	m.attempts[what].WithLabelValues(result(succeeded)).Inc()
}

// Served counts an attempt to "create", "update" or "delete" a pod's VM. The reason is empty if it
// succeeded.
func (m *Metrics) Served(op, reason string) {
	m.pods.WithLabelValues(op, result(reason == ""), reason).Inc()
}

// Hibernating counts an attempt at the "save" or "push" of a hibernation.
func (m *Metrics) Hibernating(namespace, phase string, succeeded bool) {
	m.hibernations.WithLabelValues(namespace, phase, result(succeeded)).Inc()
}

// Awaited counts a woken guest that has confirmed its address, or is late in doing so.
func (m *Metrics) Awaited(namespace string, confirmed bool) {
	m.waits.WithLabelValues(namespace, result(confirmed)).Inc()
}

// Renamed counts a forked or cloned guest that has applied its new identity, or has failed to.
func (m *Metrics) Renamed(succeeded bool) {
	m.renames.WithLabelValues("linux", result(succeeded)).Inc()
}

// Claimed counts a new pod, by whether there was saved state for it.
func (m *Metrics) Claimed(saved bool) {
	m.evidence.WithLabelValues(map[bool]string{true: "restore", false: "none"}[saved]).Inc()
}

// Resumed counts a "create", "hibernate" or "delete" that an earlier daemon left unfinished.
func (m *Metrics) Resumed(op string) { m.resumed.WithLabelValues(op).Inc() }

// Orphaned counts a VM that is not hibernated and has no pod.
func (m *Metrics) Orphaned() { m.orphans.Inc() }

// Unanswered counts a request that a hypervisor did not answer in time.
func (m *Metrics) Unanswered() { m.unanswered.Inc() }

// Probed records the duration of one probe of a pod.
func (m *Metrics) Probed(namespace string, took time.Duration) {
	m.probes.WithLabelValues(namespace).Observe(took.Seconds())
}
