# Whoever may view or edit a namespace may do the same with its checkpoints, and sees its VMs that have no pod.
# Only nodes write a status, since that says where in the registry a checkpoint is.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: torpor:view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [torpor.vm]
    resources: [vmcheckpoints, savedvms]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: torpor:edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [torpor.vm]
    resources: [vmcheckpoints]
    verbs: [create, update, patch, delete, deletecollection]
