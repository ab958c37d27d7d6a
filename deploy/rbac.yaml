# A Torpor node has a kubelet's identity, which gives it its own pods and their Secrets. These roles are what it needs
# beyond that. `torpor kubeconfig NODE` binds them to one node, and admission.yaml narrows the rights to write.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: torpor:node
rules:
  # The other Nodes say which subnets they have, and how to reach them.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # NetworkPolicies select the pods of other nodes. This role must not have the verb get, by which
  # admission.yaml tells a node's own pods from others.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # A namespace's UID distinguishes it from an earlier one of the same name. The UID of kube-system identifies the cluster.
  # NetworkPolicies select namespaces by their labels.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  # Each node provisions and reclaims volumes of the class torpor. As with pods, the verb get would let it take any.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [list, watch]
  # A kubelet may read these too. They have the address of the cluster's DNS.
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list]
  # The node looks up a pod's top-level controller, such as the Deployment above its ReplicaSet.
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [get]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get]
  # A pod may limit its VM's state to the life of its controller, which the node then reads. Add any other kind here.
  - apiGroups: [apps]
    resources: [deployments, statefulsets, daemonsets]
    verbs: [get]
  - apiGroups: [batch]
    resources: [cronjobs]
    verbs: [get]
  - apiGroups: [agents.x-k8s.io]
    resources: [sandboxes]
    verbs: [get]
  # The node checks a CocoonSet, so that it does not restore a tag that was deleted together with it.
  - apiGroups: [cocoonset.cocoonstack.io]
    resources: [cocoonsets]
    verbs: [get]
  # This has the CA of the kubelet port's callers.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [extension-apiserver-authentication]
    verbs: [get]
  # A node takes the checkpoints of its pods, and lists VMs that have no pod.
  - apiGroups: [torpor.vm]
    resources: [vmcheckpoints]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [torpor.vm]
    resources: [vmcheckpoints/status]
    verbs: [update]
  - apiGroups: [torpor.vm]
    resources: [savedvms]
    verbs: [get, list, create, update, delete]
  # No such resource exists. By this right, admission.yaml tells a Torpor node from a kubelet.
  - apiGroups: [torpor.vm]
    resources: [permits]
    verbs: [use]
  # The cluster approves a node's requests for its own client certificate.
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests/selfnodeclient]
    verbs: [create]
---
apiVersion: v1
kind: Namespace
metadata:
  name: torpor-vms
---
# This role is bound only in torpor-vms, or in the namespace that --lease-namespace names.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: torpor:vms
rules:
  # A Lease for each VM name says where its newest state is.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list]
  # An administrator hands the state of an earlier namespace over with one of these.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [torpor-snapshot-keys]
    verbs: [get]
---
# These two roles are for a node's editor, which admission.yaml describes. This one is bound only beside torpor:vms.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: torpor:vm-editor
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create, update, delete]
---
# The editor extends the tolerations of its node's pods, sets its Node's role label, and provisions Torpor's own volumes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: torpor:editor
rules:
  - apiGroups: [""]
    resources: [pods, nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [create, patch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
# The remaining bindings are for nodes without a kubelet's identity, which also need other-credentials.yaml.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: torpor:other-credentials
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "torpor:node"}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "torpor:nodes"}
  - {kind: ServiceAccount, name: torpor-node, namespace: torpor-vms}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: torpor:other-credentials:kube-proxy
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:node-proxier"}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "torpor:nodes"}
  - {kind: ServiceAccount, name: torpor-node, namespace: torpor-vms}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: torpor:other-credentials
  namespace: torpor-vms
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "torpor:vms"}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "torpor:nodes"}
  - {kind: ServiceAccount, name: torpor-node, namespace: torpor-vms}
