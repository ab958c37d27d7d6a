package metrics

import (
	"crypto/sha256"
	"fmt"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"
)

// WithoutNames has all series of the gatherer, with a pseudonym in place of each name of a VM, pod or namespace.
// So alerts still fire for a caller who may not learn those names. The pseudonyms are stable for one salt.
func WithoutNames(gatherer prometheus.Gatherer, salt string) prometheus.Gatherer {
	return prometheus.GathererFunc(func() ([]*dto.MetricFamily, error) {
		families, err := gatherer.Gather()
		for _, family := range families {
			for _, series := range family.Metric {
				// A collector may hand out the same labels at each scrape.
				labels := make([]*dto.LabelPair, len(series.Label))
				for n, label := range series.Label {
					labels[n] = label
					if name := label.GetName(); name == "vm" || name == "pod" || name == "namespace" {
						labels[n] = &dto.LabelPair{Name: label.Name, Value: new(fmt.Sprintf("hidden-%.8x", sha256.Sum256([]byte(salt+" "+name+" "+label.GetValue()))))}
					}
				}
				series.Label = labels
			}
		}
		return families, err
	})
}
