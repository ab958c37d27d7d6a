# A pod with `runtimeClassName: torpor` runs as a VM on a Torpor node.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: torpor
# The API requires a handler. The node does not read it.
handler: torpor
scheduling:
  # Other virtual kubelets have the same taint, so the label is Torpor's own.
  nodeSelector:
    torpor.vm/node: "true"
  tolerations:
    - {key: virtual-kubelet.io/provider, operator: Exists}
overhead:
  # What a pod takes beside its containers' limits, whatever its size: 128Mi for the hypervisor, and 72Mi for the guest's kernel.
  podFixed:
    memory: 200Mi
