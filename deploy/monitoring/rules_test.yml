# promtool test rules rules_test.yml. Each alert is quiet, fires, and is quiet again.
rule_files: [rules.yml]
tests:
  - name: TorporDown
    interval: 1m
    input_series:
      - {series: 'up{job="torpor",instance="a",node="a"}', values: '1 0x9 1x5'}
      - {series: 'up{job="other"}', values: '0x15'}
    alert_rule_test:
      - {alertname: TorporDown, eval_time: 5m}
      - alertname: TorporDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: torpor, instance: a, node: a}
            exp_annotations:
              summary: The daemon on a does not answer. Its guests run on, and none starts, hibernates or wakes.
              runbook_url: https://github.com/torpor/torpor/blob/main/docs/guides/troubleshooting.md#torpordown
      - {alertname: TorporDown, eval_time: 12m}
  - name: TorporAddressOverdue
    interval: 1m
    input_series:
      - {series: 'torpor_vms_address_overdue{job="torpor",instance="a",node="a"}', values: '0 1 1 0'}
      - {series: 'torpor_vm_pending_seconds{job="torpor",instance="a",node="a",vm="v",pod="desk",namespace="team",state="creating",reason="AwaitingAddress"}', values: '10 70 130 stale'}
      - {series: 'torpor_vm_pending_seconds{job="torpor",instance="a",pod="booting",reason="AwaitingAddress"}', values: '_ 3 stale'}
    alert_rule_test:
      - {alertname: TorporAddressOverdue, eval_time: 0m}
      - alertname: TorporAddressOverdue
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, job: torpor, instance: a, node: a, vm: v, pod: desk, namespace: team, state: creating, reason: AwaitingAddress}
            exp_annotations:
              summary: team/desk on a has not confirmed its address.
              runbook_url: https://github.com/torpor/torpor/blob/main/docs/guides/troubleshooting.md#torporaddressoverdue
      - {alertname: TorporAddressOverdue, eval_time: 3m}
  - name: TorporPushBacklog
    interval: 1m
    input_series:
      - {series: 'torpor_vm_pending_seconds{job="torpor",instance="a",node="a",vm="v",pod="desk",namespace="team",state="hibernating",reason="RegistryError"}', values: '0+60x12 stale'}
    alert_rule_test:
      - {alertname: TorporPushBacklog, eval_time: 10m}
      - alertname: TorporPushBacklog
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: torpor, instance: a, node: a, vm: v, pod: desk, namespace: team, state: hibernating}
            exp_annotations:
              summary: team/desk on a has been hibernating for 12m 0s.
              runbook_url: https://github.com/torpor/torpor/blob/main/docs/guides/troubleshooting.md#torporpushbacklog
      - {alertname: TorporPushBacklog, eval_time: 13m}
  - name: TorporOnlyCopyIsLocal
    interval: 1m
    input_series:
      - {series: 'torpor_snapshot_store_bytes{job="torpor",instance="a",node="a",copy="only"}', values: '1073741824x70 0'}
      - {series: 'torpor_snapshot_store_bytes{job="torpor",instance="a",node="a",copy="spare"}', values: '5x80'}
    alert_rule_test:
      - {alertname: TorporOnlyCopyIsLocal, eval_time: 59m}
      - alertname: TorporOnlyCopyIsLocal
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: warning, job: torpor, instance: a, node: a, copy: only}
            exp_annotations:
              summary: Saved VMs of 1GiB exist only on a.
              runbook_url: https://github.com/torpor/torpor/blob/main/docs/guides/troubleshooting.md#torporonlycopyislocal
      - {alertname: TorporOnlyCopyIsLocal, eval_time: 72m}
  - name: TorporDiskLow
    interval: 1m
    input_series:
      - {series: 'cocoon_vk_node_storage_available_bytes{job="torpor",instance="a",node="a"}', values: '50 5x9 50x5'}
      - {series: 'cocoon_vk_node_storage_total_bytes{job="torpor",instance="a",node="a"}', values: '100x15'}
    alert_rule_test:
      - {alertname: TorporDiskLow, eval_time: 5m}
      - alertname: TorporDiskLow
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: torpor, instance: a, node: a}
            exp_annotations:
              summary: The state directory on a has 5% free.
              runbook_url: https://github.com/torpor/torpor/blob/main/docs/guides/troubleshooting.md#torpordisklow
      - {alertname: TorporDiskLow, eval_time: 12m}
  - name: TorporCrashLoop
    interval: 1m
    input_series:
      - {series: 'torpor_vm_restarts_total{job="torpor",instance="a",node="a",vm="v",pod="desk",namespace="team"}', values: '0x15 1x3 2 3 4 stale'}
      - {series: 'torpor_vm_restarts_total{pod="twice"}', values: '0x15 1 2x10'}
    alert_rule_test:
      - {alertname: TorporCrashLoop, eval_time: 18m}
      - alertname: TorporCrashLoop
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning, job: torpor, instance: a, node: a, vm: v, pod: desk, namespace: team}
            exp_annotations:
              summary: team/desk on a keeps restarting.
              runbook_url: https://github.com/torpor/torpor/blob/main/docs/guides/troubleshooting.md#torporcrashloop
      - {alertname: TorporCrashLoop, eval_time: 23m}
  - name: TorporOrphans
    interval: 1m
    input_series:
      - {series: 'torpor_vms{job="torpor",instance="a",node="a",state="unclaimed"}', values: '2x70 0'}
      - {series: 'torpor_vms{job="torpor",instance="a",node="a",state="ready"}', values: '5x80'}
    alert_rule_test:
      - {alertname: TorporOrphans, eval_time: 59m}
      - alertname: TorporOrphans
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: info, job: torpor, instance: a, node: a, state: unclaimed}
            exp_annotations:
              summary: a keeps 2 VMs that have no pod.
              runbook_url: https://github.com/torpor/torpor/blob/main/docs/guides/troubleshooting.md#torpororphans
      - {alertname: TorporOrphans, eval_time: 72m}
  - name: TorporDamagedVM
    interval: 1m
    input_series:
      - {series: 'torpor_vms{job="torpor",instance="a",node="a",state="damaged"}', values: '2x7 0'}
    alert_rule_test:
      - {alertname: TorporDamagedVM, eval_time: 4m}
      - alertname: TorporDamagedVM
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: torpor, instance: a, node: a, state: damaged}
            exp_annotations:
              summary: a has 2 VMs whose record is damaged or gone.
              runbook_url: https://github.com/torpor/torpor/blob/main/docs/guides/troubleshooting.md#torpordamagedvm
      - {alertname: TorporDamagedVM, eval_time: 9m}
  - name: TorporVMStuck
    interval: 1m
    input_series:
      - {series: 'torpor_vm_pending_seconds{job="torpor",instance="a",node="a",vm="v",pod="desk",namespace="team",state="failed",reason="StateLost"}', values: '0+60x17 stale'}
      - {series: 'torpor_vm_pending_seconds{pod="of-a-daemonset",state="failed",reason="InvalidPod"}', values: '0+60x20'}
    alert_rule_test:
      - {alertname: TorporVMStuck, eval_time: 15m}
      - alertname: TorporVMStuck
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: torpor, instance: a, node: a, vm: v, pod: desk, namespace: team, state: failed}
            exp_annotations:
              summary: team/desk on a is failed, and has not been ready for 16m 0s.
              runbook_url: https://github.com/torpor/torpor/blob/main/docs/guides/troubleshooting.md#torporvmstuck
      - {alertname: TorporVMStuck, eval_time: 18m}
  - name: TorporCheckpointOverdue
    interval: 1m
    input_series:
      - {series: 'torpor_vm_pushed_state_age_seconds{job="torpor",instance="a",node="a",vm="v",pod="desk",namespace="team"}', values: '0+60x22 0'}
      - {series: 'torpor_vm_checkpoint_interval_seconds{job="torpor",instance="a",node="a",vm="v",pod="desk",namespace="team"}', values: '300x23'}
      - {series: 'torpor_vm_pushed_state_age_seconds{pod="that-has-not-run"}', values: '0+60x23'}
    alert_rule_test:
      - {alertname: TorporCheckpointOverdue, eval_time: 20m}
      - alertname: TorporCheckpointOverdue
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, job: torpor, instance: a, node: a, vm: v, pod: desk, namespace: team}
            exp_annotations:
              summary: team/desk on a has pushed no state for 21m 0s, in spite of its schedule.
              runbook_url: https://github.com/torpor/torpor/blob/main/docs/guides/troubleshooting.md#torporcheckpointoverdue
      - {alertname: TorporCheckpointOverdue, eval_time: 23m}
