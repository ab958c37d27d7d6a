package metrics

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// Inventory is the state and resource usage of a node's VMs at the time of one scrape.
type Inventory struct {
	// ByState counts the VMs in each lifecycle state. It has an entry for every state, even an empty
	// one.
	ByState map[string]int
	// AddressOverdue counts the guests that are late in confirming their address.
	AddressOverdue int
	// Pods lists the pods that ByState counts.
	Pods []Pod
	// Running holds the usage of each VM whose guest is running.
	Running []Usage
	// Host is not exported if it is zero.
	Host Host
}

// Pod is the state of one pod.
type Pod struct {
	VM, Pod, Namespace string
	// Counted is false while Restarts is not known, because the guest has not reported it yet.
	Restarts int
	Counted  bool
	// State is empty while the pod is in the state that it asks for. Otherwise Pending is how long it
	// has not been.
	State, Reason string
	Pending       time.Duration
	// MaySleep is true if the pod allows its VM to sleep, and Asleep is true while the VM does.
	MaySleep, Asleep bool
	// SavedBytes is the memory that a sleeping VM held when it fell asleep.
	SavedBytes int64
	// Pushed is the time of the VM's newest state in the registry, or of its pod's creation if there is none. It is zero before the guest has run.
	Pushed time.Time
	// CheckpointEvery is zero unless the VM has run since its last scheduled checkpoint.
	CheckpointEvery time.Duration
}

// Usage is the resource usage of one VM since its hypervisor started.
type Usage struct {
	VM, Pod, Namespace, Backend string

	CPU, Throttled                   time.Duration
	ThrottledPeriods, Received, Sent uint64
	MemoryBytes, DiskBytes           int64
}

// Host is the resource usage of the whole host, and of the file system that holds the VMs.
type Host struct {
	CPU                                   time.Duration
	MemoryUsed, StorageFree, StorageTotal int64
}

// series is a metric whose value is read from a T.
type series[T any] struct {
	*prometheus.Desc
	kind  prometheus.ValueType
	value func(T) float64
}

func ofVM(name, help string, kind prometheus.ValueType, value func(Usage) float64) series[Usage] {
	return series[Usage]{prometheus.NewDesc("cocoon_vk_vm_"+name, help, []string{"vm", "pod", "namespace", "backend"}, nil), kind, value}
}

func ofHost(name, help string, kind prometheus.ValueType, value func(Host) float64) series[Host] {
	return series[Host]{prometheus.NewDesc("cocoon_vk_node_"+name, help, nil, nil), kind, value}
}

const counts, gauges = prometheus.CounterValue, prometheus.GaugeValue

var (
	vmsDesc     = prometheus.NewDesc("torpor_vms", "VMs on this node, by lifecycle state.", []string{"state"}, nil)
	overdueDesc = prometheus.NewDesc("torpor_vms_address_overdue", "Guests that have not confirmed their address within the warning time.", nil, nil)
	tableDesc   = prometheus.NewDesc("cocoon_vk_vm_table_size", "VMs whose guest runs.", []string{"namespace"}, nil)

	restartsDesc = prometheus.NewDesc("torpor_vm_restarts_total", "Restarts of a pod's command or guest.", []string{"vm", "pod", "namespace"}, nil)
	asleepDesc   = prometheus.NewDesc("torpor_vm_asleep", "Whether the VM of a pod that allows it sleeps.", []string{"vm", "pod", "namespace"}, nil)
	sleepersDesc = prometheus.NewDesc("torpor_vms_asleep", "VMs on this node that sleep.", nil, nil)
	savedDesc    = prometheus.NewDesc("torpor_sleep_saved_memory_bytes", "Memory that the node's sleeping VMs held when they fell asleep.", nil, nil)
	pushedDesc   = prometheus.NewDesc("torpor_vm_pushed_state_age_seconds", "Age of the VM's newest state in the registry, or of its pod if there is none.", []string{"vm", "pod", "namespace"}, nil)
	scheduleDesc = prometheus.NewDesc("torpor_vm_checkpoint_interval_seconds", "Time between the scheduled checkpoints of a VM that has run since its last.", []string{"vm", "pod", "namespace"}, nil)
	pendingDesc  = prometheus.NewDesc("torpor_vm_pending_seconds", "For how long a pod has been neither ready nor hibernated.",
		[]string{"vm", "pod", "namespace", "state", "reason"}, nil)

	vmSeries = []series[Usage]{
		ofVM("cpu_seconds_total", "CPU time of the hypervisor, with its guest.", counts, func(u Usage) float64 { return u.CPU.Seconds() }),
		ofVM("cpu_throttled_seconds_total", "Time for which its CPU limit held it back.", counts, func(u Usage) float64 { return u.Throttled.Seconds() }),
		ofVM("cpu_throttled_periods_total", "Periods in which its CPU limit held it back.", counts, func(u Usage) float64 { return float64(u.ThrottledPeriods) }),
		ofVM("network_rx_bytes_total", "Bytes that the guest received.", counts, func(u Usage) float64 { return float64(u.Received) }),
		ofVM("network_tx_bytes_total", "Bytes that the guest sent.", counts, func(u Usage) float64 { return float64(u.Sent) }),
		ofVM("memory_rss_bytes", "Resident memory of the hypervisor, with its guest.", gauges, func(u Usage) float64 { return float64(u.MemoryBytes) }),
		ofVM("disk_cow_bytes", "Space that the VM's own disk takes.", gauges, func(u Usage) float64 { return float64(u.DiskBytes) }),
	}
	hostSeries = []series[Host]{
		ofHost("cpu_seconds_total", "CPU time that the host has used.", counts, func(h Host) float64 { return h.CPU.Seconds() }),
		ofHost("memory_used_bytes", "Memory that the host uses.", gauges, func(h Host) float64 { return float64(h.MemoryUsed) }),
		ofHost("storage_available_bytes", "Free space for the state directory.", gauges, func(h Host) float64 { return float64(h.StorageFree) }),
		ofHost("storage_total_bytes", "Size of the state directory's file system.", gauges, func(h Host) float64 { return float64(h.StorageTotal) }),
	}
)

// Count registers a collector that calls take at every scrape. The gauges therefore always match the
// VMs, and a VM's series disappear with it.
func (m *Metrics) Count(take func() Inventory) { m.registerer.MustRegister(inventoryCollector(take)) }

type inventoryCollector func() Inventory

func (inventoryCollector) Describe(descs chan<- *prometheus.Desc) {
	descs <- vmsDesc
	descs <- overdueDesc
	descs <- tableDesc
	descs <- restartsDesc
	descs <- pendingDesc
	descs <- asleepDesc
	descs <- pushedDesc
	descs <- scheduleDesc
	descs <- sleepersDesc
	descs <- savedDesc
	for _, s := range vmSeries {
		descs <- s.Desc
	}
	for _, s := range hostSeries {
		descs <- s.Desc
	}
}

func (take inventoryCollector) Collect(samples chan<- prometheus.Metric) {
	inventory := take()
	for state, count := range inventory.ByState {
		samples <- prometheus.MustNewConstMetric(vmsDesc, gauges, float64(count), state)
	}
	samples <- prometheus.MustNewConstMetric(overdueDesc, gauges, float64(inventory.AddressOverdue))
	// A pod and its replacement may both exist for a moment, and a duplicate series would fail the
	// scrape.
	seen, sleepers, saved := map[Pod]bool{}, 0.0, int64(0)
	for _, p := range inventory.Pods {
		if name := (Pod{VM: p.VM, Pod: p.Pod, Namespace: p.Namespace}); !seen[name] {
			seen[name] = true
			if p.Counted {
				samples <- prometheus.MustNewConstMetric(restartsDesc, counts, float64(p.Restarts), p.VM, p.Pod, p.Namespace)
			}
			if !p.Pushed.IsZero() {
				samples <- prometheus.MustNewConstMetric(pushedDesc, gauges, time.Since(p.Pushed).Seconds(), p.VM, p.Pod, p.Namespace)
			}
			if p.CheckpointEvery > 0 {
				samples <- prometheus.MustNewConstMetric(scheduleDesc, gauges, p.CheckpointEvery.Seconds(), p.VM, p.Pod, p.Namespace)
			}
			if p.MaySleep {
				asleep := 0.0
				if p.Asleep {
					asleep = 1
				}
				sleepers, saved = sleepers+asleep, saved+p.SavedBytes
				samples <- prometheus.MustNewConstMetric(asleepDesc, gauges, asleep, p.VM, p.Pod, p.Namespace)
			}
			if p.State != "" {
				samples <- prometheus.MustNewConstMetric(pendingDesc, gauges, p.Pending.Seconds(), p.VM, p.Pod, p.Namespace, p.State, p.Reason)
			}
		}
	}
	samples <- prometheus.MustNewConstMetric(sleepersDesc, gauges, sleepers)
	samples <- prometheus.MustNewConstMetric(savedDesc, gauges, float64(saved))
	byNamespace := map[string]int{"default": 0}
	for _, u := range inventory.Running {
		byNamespace[u.Namespace]++
		for _, s := range vmSeries {
			samples <- prometheus.MustNewConstMetric(s.Desc, s.kind, s.value(u), u.VM, u.Pod, u.Namespace, u.Backend)
		}
	}
	for namespace, count := range byNamespace {
		samples <- prometheus.MustNewConstMetric(tableDesc, gauges, float64(count), namespace)
	}
	for _, s := range hostSeries {
		if inventory.Host != (Host{}) {
			samples <- prometheus.MustNewConstMetric(s.Desc, s.kind, s.value(inventory.Host))
		}
	}
}
