# The credentials that `torpor kubeconfig` prints. Deleting the Secret revokes them.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: torpor-node
  namespace: torpor-vms
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
metadata:
  name: torpor-node
  namespace: torpor-vms
  annotations: {kubernetes.io/service-account.name: torpor-node}
type: kubernetes.io/service-account-token
