# A pod that runs as a VM. The image is the lab's; any linux/amd64 image does.
apiVersion: v1
kind: Pod
metadata:
  name: desk
  labels: {example: desk}
spec:
  runtimeClassName: torpor
  containers:
    - name: main
      image: 10.200.0.1:5000/lab/token:1
      resources:
        requests: {cpu: 100m}
        limits: {memory: 256Mi}
