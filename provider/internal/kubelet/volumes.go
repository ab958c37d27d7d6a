package kubelet

import (
	"net/http"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/provider/internal/podconfig"
)

// volumeStats has only the capacity of a claim that no agent has mounted.
func volumeStats(pod *corev1.Pod, disks []state.Disk, mounted map[string]guest.DiskUsage) (all []stats.VolumeStats) {
	for _, claim := range podconfig.Claims(pod) {
		n := slices.IndexFunc(disks, func(d state.Disk) bool { return d.Serial == claim.Serial })
		if n < 0 {
			continue
		}
		fs := stats.FsStats{CapacityBytes: new(uint64(disks[n].Bytes))}
		if u, is := mounted[claim.Serial]; is {
			fs = stats.FsStats{
				CapacityBytes: &u.Bytes, UsedBytes: &u.UsedBytes, AvailableBytes: &u.AvailableBytes,
				Inodes: &u.Inodes, InodesFree: &u.FreeInodes, InodesUsed: new(u.Inodes - min(u.FreeInodes, u.Inodes)),
			}
		}
		fs.Time = metav1.Now()
		all = append(all, stats.VolumeStats{Name: claim.Volume, PVCRef: &stats.PVCReference{Namespace: pod.Namespace, Name: claim.Name}, FsStats: fs})
	}
	return all
}

// volumeMetrics serves the usage of claims under a kubelet's names.
func (s *Server) volumeMetrics(w http.ResponseWriter, r *http.Request) {
	s.serveMetrics(w, r, func(summary *stats.Summary) prometheus.Collector { return volumeCollector{summary} })
}

type volumeCollector struct{ *stats.Summary }

func (volumeCollector) Describe(chan<- *prometheus.Desc) {}

func (c volumeCollector) Collect(out chan<- prometheus.Metric) {
	// Several pods may read one claim.
	claims := map[stats.PVCReference]stats.FsStats{}
	for _, pod := range c.Pods {
		for _, volume := range pod.VolumeStats {
			claims[*volume.PVCRef] = volume.FsStats
		}
	}
	for claim, fs := range claims {
		emit := func(name, help string, value *uint64) {
			if value != nil {
				of := prometheus.Labels{"namespace": claim.Namespace, "persistentvolumeclaim": claim.Name}
				out <- prometheus.MustNewConstMetric(prometheus.NewDesc("kubelet_volume_stats_"+name, help, nil, of), prometheus.GaugeValue, float64(*value))
			}
		}
		emit("capacity_bytes", "The size of the volume.", fs.CapacityBytes)
		emit("used_bytes", "What its files take.", fs.UsedBytes)
		emit("available_bytes", "What is left for more.", fs.AvailableBytes)
		emit("inodes", "How many files it can hold.", fs.Inodes)
		emit("inodes_used", "How many files it holds.", fs.InodesUsed)
		emit("inodes_free", "How many more files it can hold.", fs.InodesFree)
	}
}
