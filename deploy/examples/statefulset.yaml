# Each pod's VM keeps its own disk, so there is no volume claim. The image is the lab's.
# There is no disruption budget, because a hibernated pod would use it up, and so keep other nodes from draining.
apiVersion: v1
kind: Service
metadata:
  name: desks
spec:
  clusterIP: None
  selector: {app: desks}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: desks
spec:
  serviceName: desks
  replicas: 2
  # A hibernated pod is not Ready, and would hold up those after it in an ordered set.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: desks}
  template:
    metadata:
      labels: {app: desks}
    spec:
      runtimeClassName: torpor
      containers:
        - name: main
          image: 10.200.0.1:5000/lab/token:1
          resources:
            requests: {cpu: 100m}
            limits: {memory: 256Mi}
