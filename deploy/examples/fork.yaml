# A fork of the pod in pod.yaml, which continues that guest's memory and disk.
apiVersion: v1
kind: Pod
metadata:
  name: desk-fork
  annotations:
    vm.cocoonstack.io/fork-from: vk-default-desk
spec:
  runtimeClassName: torpor
  # A fork starts soonest on its parent's node.
  affinity:
    podAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels: {example: desk}
  containers:
    - name: main
      image: 10.200.0.1:5000/lab/token:1
      resources:
        requests: {cpu: 100m}
        limits: {memory: 256Mi}
