package kubelet

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/provider/internal/podconfig"
)

// cadvisor serves the figures of each container and pod under cAdvisor's names, which most dashboards read.
func (s *Server) cadvisor(w http.ResponseWriter, r *http.Request) {
	s.serveMetrics(w, r, func(summary *stats.Summary) prometheus.Collector { return cadvisorCollector{s, summary} })
}

func (s *Server) serveMetrics(w http.ResponseWriter, r *http.Request, collector func(*stats.Summary) prometheus.Collector) {
	summary, err := s.summary(r.Context())
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector(summary))
	promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(w, r)
}

type cadvisorCollector struct {
	*Server
	*stats.Summary
}

func (cadvisorCollector) Describe(chan<- *prometheus.Desc) {}

func (c cadvisorCollector) Collect(out chan<- prometheus.Metric) {
	for _, pod := range c.Summary.Pods {
		// As on a kubelet, the series of the whole pod has neither a container nor an image.
		emit := func(name, help string, kind prometheus.ValueType, value float64, container, image string) {
			of := prometheus.Labels{"namespace": pod.PodRef.Namespace, "pod": pod.PodRef.Name, "container": container, "image": image}
			out <- prometheus.MustNewConstMetric(prometheus.NewDesc("container_"+name, help, nil, of), kind, value)
		}
		usage := func(one stats.ContainerStats, image string) {
			emit("cpu_usage_seconds_total", "CPU time used.", prometheus.CounterValue, float64(*one.CPU.UsageCoreNanoSeconds)/1e9, one.Name, image)
			emit("memory_usage_bytes", "Memory in use, with all file cache.", prometheus.GaugeValue, float64(*one.Memory.UsageBytes), one.Name, image)
			emit("memory_working_set_bytes", "Memory in use.", prometheus.GaugeValue, float64(*one.Memory.WorkingSetBytes), one.Name, image)
			emit("start_time_seconds", "When the command started, since 1970.", prometheus.GaugeValue, float64(one.StartTime.Unix()), one.Name, image)
		}
		usage(stats.ContainerStats{StartTime: pod.StartTime, CPU: pod.CPU, Memory: pod.Memory}, "")
		spec, err := c.Server.Pods.Pods(pod.PodRef.Namespace).Get(pod.PodRef.Name)
		if err != nil {
			continue
		}
		for _, container := range pod.Containers {
			if found, has := podconfig.Find(spec, container.Name); has {
				usage(container, image.Redact(found.Image))
			}
		}
	}
}
