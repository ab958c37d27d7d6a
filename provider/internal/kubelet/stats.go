package kubelet

import (
	"context"
	"maps"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/host/hoststat"
	"github.com/torpor/torpor/provider/internal/podconfig"
	"github.com/torpor/torpor/vm"
)

// A rate is taken over at least shortestRate, and samples older than longestRate are dropped.
const shortestRate, longestRate = time.Second, 10 * time.Minute

// usageTimeout is how long guests get to say what their containers use.
const usageTimeout = 5 * time.Second

// rates turns counters of CPU time into rates, from one request to the next.
type rates struct {
	mu   sync.Mutex
	last map[string]sample
}

type sample struct {
	time  time.Time
	used  time.Duration
	cores *uint64
}

// of returns the CPU rate since the last sample under key, or nil if there is no such sample.
func (r *rates) of(key string, now sample) (nanoCores *uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch before, has := r.last[key]; {
	case has && now.time.Sub(before.time) < shortestRate:
		return before.cores
	case has && now.used >= before.used:
		now.cores = new(uint64(float64(now.used-before.used) / now.time.Sub(before.time).Seconds()))
	case r.last == nil:
		r.last = map[string]sample{}
	}
	maps.DeleteFunc(r.last, func(_ string, s sample) bool { return now.time.Sub(s.time) > longestRate })
	r.last[key] = now
	return now.cores
}

func (s *Server) measure(key string, usage vm.Usage) (*stats.CPUStats, *stats.MemoryStats) {
	now := metav1.Now()
	cpu := &stats.CPUStats{
		Time:                 now,
		UsageCoreNanoSeconds: new(uint64(usage.CPU)),
		UsageNanoCores:       s.rates.of(key, sample{time: now.Time, used: usage.CPU}),
	}
	bytes := new(uint64(usage.MemoryBytes))
	return cpu, &stats.MemoryStats{Time: now, UsageBytes: bytes, WorkingSetBytes: bytes}
}

// summary returns the usage of the host and of each pod whose VM is running.
func (s *Server) summary(ctx context.Context) (*stats.Summary, error) {
	node, err := s.host()
	if err != nil {
		return nil, err
	}
	pods, err := s.Pods.List(labels.Everything())
	measured := make([]*stats.PodStats, len(pods))
	// All guests are asked at once, so that a few which do not answer hold up no other.
	ctx, cancel := context.WithTimeout(ctx, usageTimeout)
	defer cancel()
	var asking sync.WaitGroup
	for n, pod := range pods {
		asking.Go(func() { measured[n] = s.measurePod(ctx, pod) })
	}
	asking.Wait()
	summary := &stats.Summary{Node: node, Pods: []stats.PodStats{}}
	for _, one := range measured {
		if one != nil {
			summary.Pods = append(summary.Pods, *one)
		}
	}
	return summary, err
}

// measurePod returns what a pod's VM costs the host, and what each container uses within that. It returns nil if the VM is not running.
func (s *Server) measurePod(ctx context.Context, pod *corev1.Pod) *stats.PodStats {
	uid := string(pod.UID)
	g, err := s.Machines.Guest(uid)
	if err != nil {
		return nil
	}
	usage, err := g.Usage()
	if err != nil {
		return nil
	}
	status, _ := s.Machines.Status(uid)
	one := &stats.PodStats{PodRef: stats.PodReference{Name: pod.Name, Namespace: pod.Namespace, UID: uid}, StartTime: metav1.NewTime(status.Container(guest.Main).Launched)}
	one.CPU, one.Memory = s.measure(uid, usage)
	within, mounted, counts := g.ContainerUsage(ctx)
	one.VolumeStats = volumeStats(pod, status.Disks, mounted)
	if !counts {
		one.Containers = []stats.ContainerStats{{Name: pod.Spec.Containers[0].Name, StartTime: one.StartTime, CPU: one.CPU, Memory: one.Memory}}
	}
	for c := range podconfig.Containers(pod) {
		if used, runs := within[c.InGuest]; runs {
			container := stats.ContainerStats{Name: c.Name, StartTime: metav1.NewTime(status.Container(c.InGuest).Launched)}
			container.CPU, container.Memory = s.measure(uid+"/"+c.Name, vm.Usage{CPU: max(used.CPU, 0)})
			container.Memory.UsageBytes, container.Memory.WorkingSetBytes = &used.MemoryBytes, &used.WorkingSetBytes
			one.Containers = append(one.Containers, container)
		}
	}
	return one
}

func (s *Server) host() (node stats.NodeStats, err error) {
	host, err := hoststat.Read()
	if err != nil {
		return node, err
	}
	node = stats.NodeStats{NodeName: s.Node, StartTime: metav1.NewTime(host.Booted)}
	node.CPU, node.Memory = s.measure("", vm.Usage{CPU: host.CPU, MemoryBytes: host.MemoryUsed})
	node.Memory.AvailableBytes = new(uint64(host.MemoryTotal - host.MemoryUsed))
	return node, nil
}

// resourceMetrics returns the summary under the metric names that metrics-server reads.
func (s *Server) resourceMetrics(ctx context.Context) ([]*dto.MetricFamily, error) {
	summary, err := s.summary(ctx)
	if err != nil {
		return nil, err
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{summary})
	return registry.Gather()
}

type collector struct{ *stats.Summary }

func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(out chan<- prometheus.Metric) {
	emit := func(name, help string, kind prometheus.ValueType, value float64, at metav1.Time, of prometheus.Labels) {
		out <- prometheus.NewMetricWithTimestamp(at.Time, prometheus.MustNewConstMetric(prometheus.NewDesc(name, help, nil, of), kind, value))
	}
	usage := func(level string, cpu *stats.CPUStats, memory *stats.MemoryStats, of prometheus.Labels) {
		emit(level+"_cpu_usage_seconds_total", "CPU time used.", prometheus.CounterValue, float64(*cpu.UsageCoreNanoSeconds)/1e9, cpu.Time, of)
		emit(level+"_memory_working_set_bytes", "Memory in use.", prometheus.GaugeValue, float64(*memory.WorkingSetBytes), memory.Time, of)
	}
	usage("node", c.Node.CPU, c.Node.Memory, nil)
	for _, pod := range c.Pods {
		usage("pod", pod.CPU, pod.Memory, prometheus.Labels{"namespace": pod.PodRef.Namespace, "pod": pod.PodRef.Name})
		for _, container := range pod.Containers {
			of := prometheus.Labels{"namespace": pod.PodRef.Namespace, "pod": pod.PodRef.Name, "container": container.Name}
			usage("container", container.CPU, container.Memory, of)
			emit("container_start_time_seconds", "When the command started, since 1970.", prometheus.GaugeValue, float64(container.StartTime.Unix()), container.CPU.Time, of)
		}
	}
}
