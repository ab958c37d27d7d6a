apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: vmcheckpoints.torpor.vm
spec:
  group: torpor.vm
  scope: Namespaced
  names: {kind: VMCheckpoint, plural: vmcheckpoints, singular: vmcheckpoint, categories: [torpor]}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Pod, type: string, jsonPath: .spec.pod}
        - {name: Kind, type: string, jsonPath: .spec.kind}
        - {name: Taken, type: date, jsonPath: .status.time}
        - {name: Message, type: string, jsonPath: .status.message}
      schema:
        openAPIV3Schema:
          description: Asks for a checkpoint of a pod's VM, and then stands for that. Deleting it removes the checkpoint.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [pod]
              x-kubernetes-validations:
                - {rule: self == oldSelf, message: a checkpoint stays that of its pod}
              properties:
                pod: {type: string, minLength: 1, maxLength: 253, description: The name of the pod.}
                kind:
                  type: string
                  enum: [scheduled, undo, fork]
                  description: Why a node has asked for the checkpoint. Leave it out, and the checkpoint stays until it is deleted.
            status:
              type: object
              x-kubernetes-validations:
                - {rule: "!has(oldSelf.snapshot) || self == oldSelf", message: the checkpoint has been taken}
              properties:
                vm: {type: string, maxLength: 253, description: The name of the pod's VM.}
                node: {type: string, maxLength: 253, description: The node that takes the checkpoint.}
                repositories:
                  type: array
                  maxItems: 256
                  items: {type: string, maxLength: 255}
                  description: The names in the registry that have its tag, which is checkpoint- and this object's UID.
                pullSecrets:
                  type: array
                  maxItems: 256
                  items: {type: string, maxLength: 253}
                  description: Those of the pod.
                message: {type: string, maxLength: 4096, description: Why the last attempt has failed.}
                refused: {type: boolean, description: True if there will be no other attempt.}
                snapshot: {type: string, maxLength: 253, description: The ID of the VM's snapshot. It is set once the checkpoint has been taken.}
                time: {type: string, format: date-time, description: The moment whose state it has.}
                mac: {type: string, maxLength: 32, description: The MAC address that tells the VM from others of its name.}
                image: {type: string, maxLength: 4096, description: The image of a container guest's first container.}
                bytes: {type: integer, format: int64, description: "Its size in the registry, including what it shares with others."}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: savedvms.torpor.vm
spec:
  group: torpor.vm
  scope: Namespaced
  names: {kind: SavedVM, plural: savedvms, singular: savedvm, categories: [torpor]}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Last pod, type: string, jsonPath: .status.pod}
        - {name: Node, type: string, jsonPath: .status.node}
        - {name: In registry, type: boolean, jsonPath: .status.inRegistry}
        - {name: Pushed, type: date, jsonPath: .status.pushedAt}
      schema:
        openAPIV3Schema:
          description: Shows a VM that has state and no pod. Nodes write it, and nothing depends on it.
          type: object
          properties:
            status:
              type: object
              properties:
                vm: {type: string, maxLength: 253, description: The VM's name.}
                id: {type: string, maxLength: 253, description: What the annotation torpor.vm/discard-state takes.}
                pod: {type: string, maxLength: 253, description: The last pod that had the VM.}
                node: {type: string, maxLength: 253, description: The node of that pod.}
                copies:
                  type: array
                  maxItems: 64
                  items: {type: string, maxLength: 253}
                  description: The nodes that have the newest state.
                inRegistry: {type: boolean, description: True if the registry has the newest state.}
                size: {type: string, maxLength: 253, description: "The VM's CPUs, memory and disk."}
                pushedAt: {type: string, format: date-time, description: The time of the newest state that the registry has been given.}
