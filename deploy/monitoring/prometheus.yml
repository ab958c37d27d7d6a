# Merge this into your Prometheus's configuration, with a line for each host.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [rules.yml]
scrape_configs:
  - job_name: torpor
    static_configs:
      - {targets: ["host-7:9091"], labels: {node: host-7}}
      - {targets: ["host-8:9091"], labels: {node: host-8}}
