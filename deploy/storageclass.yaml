# Volumes of this class are sparse files on Torpor's nodes, which follow their claims through the snapshot registry.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: torpor
provisioner: torpor.vm
reclaimPolicy: Delete
allowVolumeExpansion: true
volumeBindingMode: WaitForFirstConsumer
# A kubelet cannot mount such a volume.
allowedTopologies:
  - matchLabelExpressions:
      - {key: torpor.vm/node, values: ["true"]}
---
# This tells the cluster that there is nothing to attach. The daemon itself is the driver.
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: torpor.vm
spec:
  attachRequired: false
