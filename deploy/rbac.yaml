# What a Torpor node may do. Give each node's credentials the group torpor:nodes.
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
    verbs: [get, list, watch, delete]
  - apiGroups: [""]
    resources: [nodes/status, pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: torpor-node
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: torpor-node}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "torpor:nodes"}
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
---
# For pods' imagePullSecrets. This lets a node read any Secret whose name it knows.
# To narrow that, replace the binding with a RoleBinding in each namespace that has VMs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: torpor-pull-secrets
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: torpor-pull-secrets
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: torpor-pull-secrets}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "torpor:nodes"}
