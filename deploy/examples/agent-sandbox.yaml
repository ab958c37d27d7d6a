# A Sandbox of kubernetes-sigs/agent-sandbox that keeps its memory while it is suspended. The image is the lab's.
apiVersion: agents.x-k8s.io/v1beta1
kind: Sandbox
metadata:
  name: box
spec:
  service: true
  podTemplate:
    metadata:
      annotations:
        torpor.vm/keep-with-controller: "true"
        torpor.vm/controller-end-reason: SandboxExpired
        torpor.vm/sleep-after: 5m
    spec:
      runtimeClassName: torpor
      containers:
        - name: main
          image: 10.200.0.1:5000/lab/token:1
          resources:
            requests: {cpu: 100m}
            limits: {memory: 256Mi}
