# What a cluster needs once, for all its Torpor nodes: kubectl apply -k .
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - crds.yaml
  - rbac.yaml
  - tenants.yaml
  - admission.yaml
  - runtimeclass.yaml
  - storageclass.yaml
labels:
  - pairs: {app.kubernetes.io/name: torpor}
