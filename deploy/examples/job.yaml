# Each pod's VM ends with its command. The image is the lab's.
apiVersion: batch/v1
kind: Job
metadata:
  name: squares
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    spec:
      runtimeClassName: torpor
      restartPolicy: Never
      containers:
        - name: main
          image: 10.200.0.1:5000/lab/token:1
          command: [sh, -c, 'echo "$JOB_COMPLETION_INDEX squared is $(expr $JOB_COMPLETION_INDEX \* $JOB_COMPLETION_INDEX)"']
          resources:
            requests: {cpu: 100m}
            limits: {memory: 256Mi}
