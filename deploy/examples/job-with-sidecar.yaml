# A Job whose log file a sidecar ships. The pod completes when the task does, and the sidecar is stopped after it.
apiVersion: batch/v1
kind: Job
metadata:
  name: report
spec:
  template:
    metadata:
      labels: {example: report}
    spec:
      runtimeClassName: torpor
      restartPolicy: Never
      volumes:
        - {name: logs, emptyDir: {sizeLimit: 100Mi}}
      initContainers:
        - name: shipper
          image: 10.200.0.1:5000/lab/token:1
          restartPolicy: Always
          command: [sh, -c, "touch /logs/task.log; trap 'sleep 2; exit' TERM; tail -f /logs/task.log & wait"]
          volumeMounts: [{name: logs, mountPath: /logs}]
          resources: {limits: {memory: 32Mi}}
      containers:
        # To let the task finish, run: kubectl exec job/report --container=task -- touch /finish
        - name: task
          image: 10.200.0.1:5000/lab/token:1
          command: [sh, -c, "trap exit TERM; echo begun >>/logs/task.log; until [ -e /finish ]; do sleep 1; done; echo finished >>/logs/task.log"]
          volumeMounts: [{name: logs, mountPath: /logs}]
          resources:
            requests: {cpu: 100m}
            limits: {memory: 64Mi}
