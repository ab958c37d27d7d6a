# Made from rules.yml by `make deploy/monitoring/prometheus-rule.yaml`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: torpor
spec:
  groups:
    - name: torpor
      rules:
        - alert: TorporDown
          expr: up{job="torpor"} == 0
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "The daemon on {{ $labels.node }} does not answer. Its guests run on, and none starts, hibernates or wakes."
            runbook_url: https://github.com/torpor/torpor/blob/main/docs/guides/troubleshooting.md#torpordown
        - alert: TorporAddressOverdue
          expr: torpor_vm_pending_seconds{reason=~"AwaitingAddress|AddressDeadlineExceeded"} > 45 and on (job, instance) torpor_vms_address_overdue > 0
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.namespace }}/{{ $labels.pod }} on {{ $labels.node }} has not confirmed its address."
            runbook_url: https://github.com/torpor/torpor/blob/main/docs/guides/troubleshooting.md#torporaddressoverdue
        - alert: TorporPushBacklog
          expr: max without (reason) (torpor_vm_pending_seconds{state="hibernating"}) > 600
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.namespace }}/{{ $labels.pod }} on {{ $labels.node }} has been hibernating for {{ $value | humanizeDuration }}."
            runbook_url: https://github.com/torpor/torpor/blob/main/docs/guides/troubleshooting.md#torporpushbacklog
        - alert: TorporOnlyCopyIsLocal
          expr: torpor_snapshot_store_bytes{copy="only"} > 0
          for: 1h
          labels: {severity: warning}
          annotations:
            summary: "Saved VMs of {{ $value | humanize1024 }}B exist only on {{ $labels.node }}."
            runbook_url: https://github.com/torpor/torpor/blob/main/docs/guides/troubleshooting.md#torporonlycopyislocal
        - alert: TorporDiskLow
          expr: cocoon_vk_node_storage_available_bytes{job="torpor"} / cocoon_vk_node_storage_total_bytes < 0.1
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "The state directory on {{ $labels.node }} has {{ $value | humanizePercentage }} free."
            runbook_url: https://github.com/torpor/torpor/blob/main/docs/guides/troubleshooting.md#torpordisklow
        - alert: TorporCrashLoop
          expr: increase(torpor_vm_restarts_total[20m]) > 2.5 and torpor_vm_restarts_total
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.namespace }}/{{ $labels.pod }} on {{ $labels.node }} keeps restarting."
            runbook_url: https://github.com/torpor/torpor/blob/main/docs/guides/troubleshooting.md#torporcrashloop
        - alert: TorporOrphans
          expr: torpor_vms{state="unclaimed"} > 0
          for: 1h
          labels: {severity: info}
          annotations:
            summary: "{{ $labels.node }} keeps {{ $value }} VMs that have no pod."
            runbook_url: https://github.com/torpor/torpor/blob/main/docs/guides/troubleshooting.md#torpororphans
        - alert: TorporDamagedVM
          expr: torpor_vms{state="damaged"} > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.node }} has {{ $value }} VMs whose record is damaged or gone."
            runbook_url: https://github.com/torpor/torpor/blob/main/docs/guides/troubleshooting.md#torpordamagedvm
        - alert: TorporVMStuck
          expr: max without (reason) (torpor_vm_pending_seconds{state=~"creating|failed", reason!~"InvalidPod|Error|Removed"}) > 900
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.namespace }}/{{ $labels.pod }} on {{ $labels.node }} is {{ $labels.state }}, and has not been ready for {{ $value | humanizeDuration }}."
            runbook_url: https://github.com/torpor/torpor/blob/main/docs/guides/troubleshooting.md#torporvmstuck
        - alert: TorporCheckpointOverdue
          expr: torpor_vm_pushed_state_age_seconds > 2 * torpor_vm_checkpoint_interval_seconds
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.namespace }}/{{ $labels.pod }} on {{ $labels.node }} has pushed no state for {{ $value | humanizeDuration }}, in spite of its schedule."
            runbook_url: https://github.com/torpor/torpor/blob/main/docs/guides/troubleshooting.md#torporcheckpointoverdue
