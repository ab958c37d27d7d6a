# A warm pool of kubernetes-sigs/agent-sandbox, whose members are clones of the published VM base:v1.
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxTemplate
metadata:
  name: warm
spec:
  podTemplate:
    metadata:
      annotations:
        cocoonset.cocoonstack.io/mode: clone
        torpor.vm/keep-with-controller: "true"
        torpor.vm/controller-end-reason: SandboxExpired
        torpor.vm/sleep-after: 5s
    spec:
      runtimeClassName: torpor
      containers:
        - name: main
          image: base:v1
          resources:
            # The scheduler counts the requests of a sleeping member too.
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 256Mi}
---
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxWarmPool
metadata:
  name: warm
spec:
  replicas: 2
  sandboxTemplateRef: {name: warm}
