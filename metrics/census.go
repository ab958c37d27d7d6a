package metrics

import "github.com/prometheus/client_golang/prometheus"

// Census is a count of a node's VMs.
type Census struct {
	// ByState has an entry for every state, also those without a VM.
	ByState map[string]int
	// AddressOverdue counts guests that are late to confirm their address.
	AddressOverdue int
}

var (
	vmsDesc     = prometheus.NewDesc("torpor_vms", "VMs on this node, by lifecycle state.", []string{"state"}, nil)
	overdueDesc = prometheus.NewDesc("torpor_vms_address_overdue", "Guests that have not confirmed their address within the warning time.", nil, nil)
)

// Count calls take at every scrape, so the gauges cannot drift from the VMs.
func (m *Metrics) Count(take func() Census) { m.registerer.MustRegister(censusCollector(take)) }

type censusCollector func() Census

func (censusCollector) Describe(descs chan<- *prometheus.Desc) {
	descs <- vmsDesc
	descs <- overdueDesc
}

func (take censusCollector) Collect(samples chan<- prometheus.Metric) {
	census := take()
	for state, count := range census.ByState {
		samples <- prometheus.MustNewConstMetric(vmsDesc, prometheus.GaugeValue, float64(count), state)
	}
	samples <- prometheus.MustNewConstMetric(overdueDesc, prometheus.GaugeValue, float64(census.AddressOverdue))
}
