# Takes a member of the pool in agent-sandbox-pool.yaml.
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxClaim
metadata:
  name: task
spec:
  warmPoolRef: {name: warm}
