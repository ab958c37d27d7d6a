# What a Torpor node may do. It uses the account of account.yaml, or credentials of its own in the group torpor:nodes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: torpor-node
rules:
  - apiGroups: [""]
    resources: [nodes]
    # The other Nodes say which subnets they have, and how to reach them.
    verbs: [get, list, watch, create]
  - apiGroups: [""]
    resources: [pods]
    # The node patches pods to lift their default tolerations.
    verbs: [get, list, watch, patch, delete]
  # A namespace's UID distinguishes it from an earlier one of the same name. The UID of kube-system identifies the cluster.
  # NetworkPolicies select namespaces by their labels.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  # The node looks up a pod's top-level controller, such as the Deployment above its ReplicaSet.
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [get]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get]
  # The node checks a CocoonSet, so that it does not restore a tag that was deleted together with it.
  - apiGroups: [cocoonset.cocoonstack.io]
    resources: [cocoonsets]
    verbs: [get]
  - apiGroups: [""]
    resources: [nodes/status, pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: [certificates.k8s.io]
    resources: [clustertrustbundles]
    verbs: [list]
  # Services provide the service environment variables of pods, and the address of the cluster's DNS.
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list]
  # The node authenticates and authorises callers of the kubelet port, and reads the CA of their certificates.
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
# On a host with no kubelet, kube-proxy runs with the node's credentials.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: torpor-kube-proxy
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:node-proxier"}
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
# This role covers the objects that pods refer to. A node reads no others, but its credentials reach every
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
  # A request for a pod's certificate names the UID of its service account.
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [get]
  - apiGroups: [certificates.k8s.io]
    resources: [podcertificaterequests]
    verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: torpor-pod-contents
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: torpor-pod-contents}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "torpor:nodes"}
  - {kind: ServiceAccount, name: torpor-node, namespace: torpor-vms}
