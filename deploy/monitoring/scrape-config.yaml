apiVersion: monitoring.coreos.com/v1alpha1
kind: ScrapeConfig
metadata:
  name: torpor
spec:
  kubernetesSDConfigs:
    - role: Node
      selectors: [{role: Node, label: torpor.vm/backend}]
  relabelings:
    - {sourceLabels: [__address__], regex: "(.+):\\d+", replacement: "$1:9091", targetLabel: __address__}
    - {sourceLabels: [__meta_kubernetes_node_name], targetLabel: node}
    - {replacement: torpor, targetLabel: job}
