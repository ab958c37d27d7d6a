package rig

import (
	"strconv"
	"strings"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

// Series that measure hibernations and transfers.
const (
	HibernateSeconds = "torpor_hibernate_duration_seconds_sum"
	SaveSeconds      = `cocoon_vk_snapshot_save_duration_seconds_sum{namespace="default"}`
	PushSeconds      = `cocoon_vk_snapshot_push_duration_seconds_sum{namespace="default"}`
	PullSeconds      = "cocoon_vk_snapshot_pull_duration_seconds_sum"
	PushedBytes      = `torpor_snapshot_bytes_total{direction="push"}`
	LogicalBytes     = `torpor_snapshot_logical_bytes_total{direction="push"}`
	ReadBytes        = "torpor_snapshot_read_bytes_total"
	ChangedBytes     = "torpor_snapshot_changed_bytes_total"
)

// Series that count sleeps and the wakes from them.
const (
	Sleeps            = `torpor_sleeps_total{outcome="slept"}`
	InterruptedSleeps = `torpor_sleeps_total{outcome="needed"}`
	WakesFromSleep    = `torpor_wake_duration_seconds_count{source="sleep"}`
)

// MetricsURL returns the URL of a node's metrics.
func MetricsURL(node string) string {
	return "http://10.200.0.1" + strings.TrimPrefix(node, "node-") + ":9091/metrics"
}

// MetricOf returns the value of a series on a node. The series must exist.
func (r *Rig) MetricOf(node, series string) float64 {
	r.Helper()
	page := testenv.Value(lab.Get(r.Ctx, MetricsURL(node)))(r)
	for line := range strings.Lines(page) {
		if value, ok := strings.CutPrefix(line, series+" "); ok {
			return testenv.Value(strconv.ParseFloat(strings.TrimSpace(value), 64))(r)
		}
	}
	r.Fatalf("there is no series %s", series)
	return 0
}

// Metric is MetricOf for node-1.
func (r *Rig) Metric(series string) float64 { return r.MetricOf("node-1", series) }

// AwaitMetric waits until a series on a node has the value.
func (r *Rig) AwaitMetric(node, series string, want float64) {
	r.Helper()
	testenv.Eventually(r, func() error { return Same(series, r.MetricOf(node, series), want) })
}

// WantMetric checks that a series on node-1 has the value now.
func (r *Rig) WantMetric(series string, want float64) {
	r.Helper()
	if got := r.Metric(series); got != want {
		r.Errorf("%s is %v, want %v", series, got, want)
	}
}

// Increase returns how much each series on node-1 went up while do ran.
func (r *Rig) Increase(do func(), series ...string) (by []float64) {
	for _, one := range series {
		by = append(by, r.Metric(one))
	}
	do()
	for n, one := range series {
		by[n] = r.Metric(one) - by[n]
	}
	return by
}
