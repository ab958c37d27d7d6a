# Apply this only if the cluster issues no certificates to kubelets, and give the nodes credentials in the group
# torpor:nodes. It grants for the whole cluster what the Node authorizer grants for one node, so those
# credentials read every Secret and can act as every service account. Guard them as an administrator's.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: torpor-node
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, patch, delete]
  - apiGroups: [""]
    resources: [nodes/status, pods/status, persistentvolumeclaims/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [create, patch, delete]
  - apiGroups: [storage.k8s.io]
    resources: [csinodes]
    verbs: [get, create, delete]
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers, volumeattachments]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  # The node authenticates and authorises callers of the kubelet port.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: torpor-node
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: torpor-node}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "torpor:nodes"}
  - {kind: ServiceAccount, name: torpor-node, namespace: torpor-vms}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: torpor-node
  namespace: kube-node-lease
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: torpor-node
  namespace: kube-node-lease
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: torpor-node}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "torpor:nodes"}
  - {kind: ServiceAccount, name: torpor-node, namespace: torpor-vms}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: torpor-vm-editor
  namespace: torpor-vms
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "torpor:vm-editor"}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "torpor:nodes"}
  - {kind: ServiceAccount, name: torpor-node, namespace: torpor-vms}
---
# This role covers the objects that pods refer to. To narrow it, replace its binding with a RoleBinding in each
# namespace that has VMs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: torpor-pod-contents
rules:
  - apiGroups: [""]
    resources: [secrets, configmaps]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    verbs: [create]
  # A request for a pod's certificate names the UID of its service account.
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [get]
  - apiGroups: [certificates.k8s.io]
    resources: [podcertificaterequests]
    verbs: [get, create]
  - apiGroups: [certificates.k8s.io]
    resources: [clustertrustbundles]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: torpor-pod-contents
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: torpor-pod-contents}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "torpor:nodes"}
  - {kind: ServiceAccount, name: torpor-node, namespace: torpor-vms}
