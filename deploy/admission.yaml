# NodeRestriction lets a node write no Lease but its heartbeat, and edit no pod. So each node does that as its editor, the
# service account torpor-editor-NODE, which it may impersonate. These policies hold an editor to its own node's affairs.
#
# A node gives its editor a permit to change a VM's Lease. That is an annotation of the editor's account, which reads
# "NAMESPACE POD VERSION". The Node authorizer lets a node get only its own pods, which proves that the pod is this node's.
# A policy cannot read that pod, and so cannot check that it asks for this very VM. The permit for a volume reads
# "torpor.volumes VOLUME VERSION", and a node may get only the PersistentVolumes of its own pods.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: torpor-permits
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [serviceaccounts], operations: [UPDATE]}
  matchConditions:
    - name: by-a-node
      expression: request.userInfo.username.startsWith('system:node:')
  variables:
    - name: annotations
      expression: object.metadata.?annotations.orValue({})
  validations:
    - expression: >-
        variables.annotations.all(k, oldObject.metadata.?annotations[?k] == variables.annotations[?k] ||
          k.startsWith('permit.torpor.vm/') && variables.annotations[k].matches('^[^ ]+ [^ ]+ [^ ]+$') &&
          (variables.annotations[k].startsWith('torpor.volumes ') ? authorizer.group('').resource('persistentvolumes') :
            authorizer.group('').resource('pods').namespace(variables.annotations[k].split(' ')[0])).
          name(variables.annotations[k].split(' ')[1]).check('get').allowed())
      reason: Forbidden
      message: that pod or volume is not this node's
    - expression: >-
        object.metadata.?labels == oldObject.metadata.?labels && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers && object.?secrets == oldObject.?secrets
      reason: Forbidden
      message: a node may change only its editor's permits
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: torpor-permits
spec:
  policyName: torpor-permits
  validationActions: [Deny]
---
# A kubelet may create a mirror pod in any namespace, which would get it a permit there. A Torpor node has no static pods.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: torpor-mirror-pods
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  matchConditions:
    - name: by-a-node
      expression: request.userInfo.username.startsWith('system:node:')
  validations:
    - expression: "!authorizer.group('torpor.vm').resource('permits').check('use').allowed()"
      reason: Forbidden
      message: a Torpor node creates no pods
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: torpor-mirror-pods
spec:
  policyName: torpor-mirror-pods
  validationActions: [Deny]
---
# Without a permit for this version of a Lease, an editor may change only its own node's part of it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: torpor-vm-leases
spec:
  # The API server follows all service accounts anyway. For another kind, it would stop doing so for good if this policy
  # were ever deleted and made again.
  paramKind: {apiVersion: v1, kind: ServiceAccount}
  matchConstraints:
    objectSelector:
      matchExpressions: [{key: torpor.vm/namespace, operator: Exists}]
    resourceRules:
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], resources: [leases], operations: [UPDATE, DELETE]}
  matchConditions:
    - name: by-this-editor
      expression: request.userInfo.username == 'system:serviceaccount:' + params.metadata.namespace + ':' + params.metadata.name
  variables:
    - name: permit
      expression: params.metadata.?annotations[?('permit.torpor.vm/' + request.name)].orValue('')
    - name: permitted
      expression: >-
        variables.permit.startsWith(oldObject.metadata.?labels[?'torpor.vm/namespace'].orValue('') + ' ') &&
        variables.permit.endsWith(' ' + oldObject.metadata.resourceVersion) &&
        (!variables.permit.startsWith('torpor.volumes ') ||
          oldObject.metadata.?annotations[?'torpor.vm/deed'].orValue('').startsWith('{"version":2,"vm":"' + variables.permit.split(' ')[1] + '__'))

    # CEL cannot parse JSON, so these patterns describe the record exactly as a node writes it.
    - name: text
      expression: r'"(\\.|[^"\\])*"'
    - name: copy
      expression: r'\{"node":T,"machine":T(,"snapshot":T)?(,"discarded":true)?\}'.replace('T', variables.text)
    - name: entry
      expression: >-
        (r'\{"namespaceUid":"[\w-]+"(,"handedFrom":T)?,"node":T,"machine":T' +
        r'(,"(released|discarded|recheck|pod|owner|controller|lifetime|mac|repository|snapshot|digest|saves|pulling)":' +
        r'(T|true|\d+|\{"uid":T,"namespace":T,"name":T\}|\{"apiVersion":T,"name":T,"uid":T(,"endReason":T)?,"cluster":T\}))*' +
        r'(,"copies":\[C(,C)*\])?\}').replace('T', variables.text).replace('C', variables.copy)
    - name: mine
      expression: >-
        '"node":"' + params.metadata.labels['torpor.vm/node-name'] + '",'
    # These have one item for the Lease as it was, and one for the Lease as it would be.
    - name: records
      expression: >-
        [oldObject, object].map(o, o == null ? '' : o.metadata.?annotations[?'torpor.vm/deed'].orValue(''))
    - name: entries
      expression: variables.records.map(r, r.findAll(variables.entry))
    - name: heads
      expression: variables.records.map(r, r.find(r'^\{"version":2,"vm":"[\w.-]*","entries":\['))
    - name: whole
      expression: >-
        [0, 1].map(n, variables.heads[n] != '' && variables.records[n] == variables.heads[n] + variables.entries[n].join(',') + ']}')
    # Once an administrator has removed a node and its editor's rights, others discard its state whose lifetime is over.
    # This is a list of at most one such node. A policy may ask the authorizer only once or twice.
    - name: removed
      expression: >-
        [variables.entries[0].map(e, e.split(',"copies":[')[0]).
          filter(e, e.contains(',"lifetime":{') && !e.contains(',"discarded":true') && !e.contains(variables.mine))].
          filter(all, size(all) > 0).map(all, all[0].find('"node":"[^"]+",')).
          filter(node, [authorizer.serviceAccount(params.metadata.namespace, 'torpor-editor-' + node.split('"')[3]).
            group('').resource('pods').check('patch')].all(decision, !decision.allowed() && !decision.errored()))
    # The entries of other nodes that have state, less what any node may change: its own copies, a request to recheck,
    # and the digest, which differs once it has pushed its copy again. A node checks a snapshot by its ID, and not by that.
    - name: theirs
      expression: >-
        variables.entries.map(all, all.map(e, [e.split(',"copies":[')[0].replace(',"recheck":true', '').
          replace(e.find(r',"digest":"[\w:]*"'), '').find('.*[^}]')] +
          e.findAll(variables.copy).filter(c, !c.contains(variables.mine))).
          filter(e, !e[0].contains(variables.mine) && !e[0].contains(',"discarded":true') &&
            !(e[0].contains(',"lifetime":{') && variables.removed.exists(node, e[0].contains(node)))))
    - name: namespaces
      expression: variables.entries[1].map(e, e.split('"')[3])
    - name: keepsTheirs
      expression: >-
        object != null && variables.whole[1] && variables.heads[0] == variables.heads[1] && variables.theirs[0] == variables.theirs[1] &&
        variables.namespaces.all(a, variables.namespaces.exists_one(b, a == b)) &&
        !has(object.metadata.ownerReferences) && !has(object.metadata.finalizers) &&
        oldObject.metadata.labels.all(k, object.metadata.?labels[?k] == oldObject.metadata.labels[?k] ||
          k.startsWith('node.torpor.vm/') && !variables.records[1].contains('"node":"' + k.split('/')[1] + '",'))
  validations:
    - expression: >-
        variables.permitted ||
        variables.records[0].startsWith('{"version":1,') && variables.records[0].contains(variables.mine) ||
        variables.whole[0] && (variables.theirs[0] == [] || variables.keepsTheirs)
      reason: Forbidden
      message: the VM is another node's, and this node has no pod for it
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: torpor-vm-leases
spec:
  policyName: torpor-vm-leases
  paramRef:
    selector:
      matchExpressions: [{key: torpor.vm/node-name, operator: Exists}]
    parameterNotFoundAction: Allow
  validationActions: [Deny]
---
# Of pods and Nodes, an editor may change only the tolerations of its node's pods, and the role label of its Node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: torpor-editors
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods, nodes/status], operations: [UPDATE]}
  matchConditions:
    - name: by-an-editor
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:torpor-editor-')
  variables:
    - name: isPod
      expression: request.resource.resource == 'pods'
    # These compare the parts that an update can change.
    - name: was
      expression: dyn(oldObject)
    - name: is
      expression: dyn(object)
    - name: labels
      expression: "[variables.was, variables.is].map(o, o.metadata.?labels.orValue({}))"
    - name: annotations
      expression: "[variables.was, variables.is].map(o, o.metadata.?annotations.orValue({}))"
  validations:
    - expression: >-
        request.userInfo.username.endsWith(':torpor-editor-' + (variables.isPod ? variables.was.spec.?nodeName.orValue('') : request.name))
      reason: Forbidden
      message: that is another node's
    - expression: >-
        variables.labels.all(m, m.all(k, !variables.isPod && k == 'node-role.kubernetes.io/cocoon-vm' || variables.labels[0][?k] == variables.labels[1][?k])) &&
        variables.annotations.all(m, m.all(k, k == 'torpor.vm/eviction-toleration' || variables.annotations[0][?k] == variables.annotations[1][?k])) &&
        variables.was.metadata.?finalizers == variables.is.metadata.?finalizers &&
        variables.was.metadata.?ownerReferences == variables.is.metadata.?ownerReferences &&
        variables.was.spec.?containers == variables.is.spec.?containers &&
        variables.was.spec.?initContainers == variables.is.spec.?initContainers &&
        variables.was.spec.?activeDeadlineSeconds == variables.is.spec.?activeDeadlineSeconds &&
        size(variables.was.spec.?tolerations.orValue([])) == size(variables.is.spec.?tolerations.orValue([]))
      reason: Forbidden
      message: a node may change only how long its pods tolerate an outage, and its own role label
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: torpor-editors
spec:
  policyName: torpor-editors
  validationActions: [Deny]
---
# An editor may make a volume of Torpor's own for a claim, let it grow, and delete it as its reclaim policy asks.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: torpor-volumes
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [persistentvolumes], operations: [CREATE, UPDATE, DELETE]}
  matchConditions:
    - name: by-an-editor
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:torpor-editor-')
  variables:
    - name: was
      expression: dyn(oldObject)
    - name: is
      expression: dyn(object)
    - name: reclaimed
      expression: variables.was.status.?phase.orValue('') == 'Released' && variables.was.spec.persistentVolumeReclaimPolicy == 'Delete'
  validations:
    - expression: >-
        [variables.was, variables.is].all(v, v == null || has(v.spec.csi) && v.spec.csi.driver == 'torpor.vm' && v.spec.csi.volumeHandle == v.metadata.name)
      reason: Forbidden
      message: that is not a volume of Torpor's own
    # The name keeps a node from binding another claim to the state of a volume that is gone. A further field of the
    # source could name a Secret, which the node of the claim's pod may then read.
    - expression: >-
        request.operation != 'CREATE' ||
        variables.is.metadata.name == 'pvc-' + variables.is.spec.?claimRef.?uid.orValue('') &&
        size(variables.is.spec.csi) == 2 && !has(variables.is.metadata.ownerReferences)
      reason: Forbidden
      message: a node may make a volume only for one claim, and under that claim's UID
    - expression: request.operation != 'DELETE' || variables.reclaimed
      reason: Forbidden
      message: a node may delete only a released volume whose reclaim policy is Delete
    - expression: >-
        request.operation != 'UPDATE' ||
        [variables.was.spec, variables.is.spec].all(s, s.all(k, k == 'capacity' || variables.was.spec[?k] == variables.is.spec[?k])) &&
        !quantity(variables.is.spec.capacity.storage).isLessThan(quantity(variables.was.spec.capacity.storage)) &&
        ['labels', 'annotations', 'ownerReferences'].all(k, variables.was.metadata[?k] == variables.is.metadata[?k]) &&
        variables.was.metadata.?finalizers.orValue([]).filter(f, !f.startsWith('external-provisioner.')) ==
          variables.is.metadata.?finalizers.orValue([]).filter(f, !f.startsWith('external-provisioner.'))
      reason: Forbidden
      message: a node may change only a volume's provisioner finalizer, and raise its capacity
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: torpor-volumes
spec:
  policyName: torpor-volumes
  validationActions: [Deny]
---
# A node may write a checkpoint only in a namespace where it has a pod, and delete only those that a schedule or a fork
# has asked for. Any node may let go of one that has been deleted, since its own node may be gone.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: torpor-checkpoints
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [torpor.vm], apiVersions: [v1], resources: [vmcheckpoints, vmcheckpoints/status], operations: [CREATE, UPDATE, DELETE]}
  matchConditions:
    - name: by-a-node
      expression: request.userInfo.username.startsWith('system:node:')
  variables:
    - name: it
      expression: "dyn(object) == null ? dyn(oldObject) : dyn(object)"
    - name: proof
      expression: >-
        request.?subResource.orValue('') == 'status' ? variables.it.spec.pod : variables.it.metadata.?annotations[?'torpor.vm/written-for'].orValue('')
    - name: asked
      expression: variables.it.spec.?kind.orValue('')
  validations:
    - expression: >-
        request.operation == 'UPDATE' && has(dyn(oldObject).metadata.deletionTimestamp) && dyn(oldObject).?status == variables.it.?status ||
        variables.proof != '' && authorizer.group('').resource('pods').namespace(request.namespace).name(variables.proof).check('get').allowed()
      reason: Forbidden
      message: that pod is not this node's
    - expression: request.operation != 'DELETE' || variables.asked in ['scheduled', 'fork']
      reason: Forbidden
      message: only the namespace's users may delete a checkpoint that has a name of its own
    # The cluster would delete a checkpoint whose owner is gone.
    - expression: >-
        request.operation != 'UPDATE' || !has(variables.it.metadata.ownerReferences) ||
        dyn(oldObject).metadata.?ownerReferences == variables.it.metadata.?ownerReferences
      reason: Forbidden
      message: a node may give a checkpoint no owner
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: torpor-checkpoints
spec:
  policyName: torpor-checkpoints
  validationActions: [Deny]
