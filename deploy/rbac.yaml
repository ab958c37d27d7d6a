# What a Torpor node may do. It uses the account of account.yaml, or credentials of its own in the group torpor:nodes.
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
    # patch lifts their default tolerations.
    verbs: [get, list, watch, patch, delete]
  # A UID tells a namespace from an earlier one of the same name, and that of kube-system one cluster from another.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  # For a pod's top-level controller, such as the Deployment above its ReplicaSet.
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [get]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get]
  # A tag that is deleted together with its CocoonSet is not put back.
  - apiGroups: [cocoonset.cocoonstack.io]
    resources: [cocoonsets]
    verbs: [get]
  - apiGroups: [""]
    resources: [nodes/status, pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  # For service variables.
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list]
  # For the callers of the kubelet port, and the authority of their certificates.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [extension-apiserver-authentication]
    verbs: [get]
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
# A Lease for each VM name says where its newest state is.
apiVersion: v1
kind: Namespace
metadata:
  name: torpor-vms
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: torpor-node
  namespace: torpor-vms
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, create, update, delete]
  # An administrator hands the state of an earlier namespace over with one of these.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: torpor-node
  namespace: torpor-vms
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: torpor-node}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "torpor:nodes"}
  - {kind: ServiceAccount, name: torpor-node, namespace: torpor-vms}
---
# For what pods name. A node asks for nothing else, but its credentials reach every
# Secret and can act as every service account, so guard them as an administrator's.
# To narrow that, replace the binding with a RoleBinding in each namespace that has VMs.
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: torpor-pod-contents
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: torpor-pod-contents}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "torpor:nodes"}
  - {kind: ServiceAccount, name: torpor-node, namespace: torpor-vms}
