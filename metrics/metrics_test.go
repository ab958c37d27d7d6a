package metrics

import (
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/torpor/torpor/test/testenv"
)

// Dashboards rely on these names, and alerts need each series to exist from start-up.
func TestEverySeriesExistsBeforeAnythingHappens(t *testing.T) {
	registry := prometheus.NewPedanticRegistry()
	New(registry, "qemu", []string{"RegistryError"}).Count(func() Inventory {
		return Inventory{ByState: map[string]int{"ready": 0}, Running: []Usage{{VM: "vm"}}, Host: Host{CPU: 1}, Pods: []Pod{{State: "failed", Counted: true, MaySleep: true, Pushed: time.Now(), CheckpointEvery: time.Hour}, {State: "failed"}}}
	})
	families, err := registry.Gather()
	testenv.Must(t, err)
	var got, names []string
	for _, family := range families {
		series, name := family.GetMetric()[0], family.GetName()
		for _, label := range series.GetLabel() {
			name += " " + label.GetName()
		}
		got, names = append(got, name), append(names, family.GetName())
		if b := series.GetHistogram().GetBucket(); len(b) > 0 && (b[0].GetUpperBound() > 0.01 || b[len(b)-1].GetUpperBound() < 1800) {
			t.Errorf("the buckets of %s do not span milliseconds to half an hour", name)
		}
	}
	testenv.WantListed(t, "../docs/reference/metrics.md", "## Series", names)
	const want = `cocoon_vk_clone_from_dir_total result
cocoon_vk_hibernate_evidence_total verdict
cocoon_vk_hibernate_total namespace phase result
cocoon_vk_lease_release_total result
cocoon_vk_node_cpu_seconds_total
cocoon_vk_node_memory_used_bytes
cocoon_vk_node_storage_available_bytes
cocoon_vk_node_storage_total_bytes
cocoon_vk_orphan_vm_total
cocoon_vk_pod_lifecycle_total op reason result
cocoon_vk_postclone_total kind result
cocoon_vk_probe_duration_seconds namespace
cocoon_vk_snapshot_pull_duration_seconds
cocoon_vk_snapshot_pull_total result
cocoon_vk_snapshot_push_duration_seconds namespace
cocoon_vk_snapshot_push_total result
cocoon_vk_snapshot_save_duration_seconds namespace
cocoon_vk_snapshot_save_total result
cocoon_vk_snapshot_verify_total result
cocoon_vk_startup_resume_total op
cocoon_vk_vm_boot_duration_seconds backend mode namespace
cocoon_vk_vm_cpu_seconds_total backend namespace pod vm
cocoon_vk_vm_cpu_throttled_periods_total backend namespace pod vm
cocoon_vk_vm_cpu_throttled_seconds_total backend namespace pod vm
cocoon_vk_vm_disk_cow_bytes backend namespace pod vm
cocoon_vk_vm_inspect_transient_fail_total
cocoon_vk_vm_memory_rss_bytes backend namespace pod vm
cocoon_vk_vm_network_rx_bytes_total backend namespace pod vm
cocoon_vk_vm_network_tx_bytes_total backend namespace pod vm
cocoon_vk_vm_table_size namespace
cocoon_vk_wake_ip_wait_total namespace result
cocoon_vk_wake_renew_nudge_total result
cocoon_vk_wake_total result
torpor_address_wait_duration_seconds
torpor_checkpoint_pause_seconds
torpor_checkpoints_total result
torpor_failures_total reason
torpor_hibernate_duration_seconds
torpor_rollbacks_total result
torpor_sleep_saved_memory_bytes
torpor_sleeps_total outcome
torpor_snapshot_bytes_total direction
torpor_snapshot_changed_bytes_total
torpor_snapshot_logical_bytes_total direction
torpor_snapshot_read_bytes_total
torpor_snapshot_store_budget_bytes
torpor_snapshot_store_bytes copy
torpor_vm_asleep namespace pod vm
torpor_vm_checkpoint_interval_seconds namespace pod vm
torpor_vm_pending_seconds namespace pod reason state vm
torpor_vm_pushed_state_age_seconds namespace pod vm
torpor_vm_restarts_total namespace pod vm
torpor_vms state
torpor_vms_address_overdue
torpor_vms_asleep
torpor_wake_duration_seconds source`
	if strings.Join(got, "\n") != want {
		t.Errorf("got:\n%s", strings.Join(got, "\n"))
	}
	if problems, err := testutil.GatherAndLint(registry); err != nil || len(problems) > 0 {
		t.Error(problems, err)
	}
}
