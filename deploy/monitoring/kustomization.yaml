# For prometheus-operator: kubectl apply -k . --namespace monitoring
# Add the labels by which your Prometheus selects ScrapeConfigs and rules.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - scrape-config.yaml
  - prometheus-rule.yaml
labels:
  - pairs: {app.kubernetes.io/name: torpor}
# Grafana's sidecar loads a ConfigMap with this label.
configMapGenerator:
  - name: torpor-dashboard
    files: [torpor.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
