# A code server with an init container and a proxy sidecar. The lab's image, which is busybox, plays each part.
apiVersion: v1
kind: Pod
metadata:
  name: workspace
  labels: {example: workspace}
spec:
  runtimeClassName: torpor
  volumes:
    - {name: project, emptyDir: {}}
  initContainers:
    # This is where a repository is cloned. It runs once, and not again at a wake, a move or a fork.
    - name: checkout
      image: 10.200.0.1:5000/lab/token:1
      command: [sh, -c, "cat /proc/sys/kernel/random/uuid >>/project/index.html"]
      volumeMounts: [{name: project, mountPath: /project}]
      resources: {limits: {memory: 64Mi}}
    # Only the proxy listens on the pod's address, so it is the place for authentication and TLS.
    - name: proxy
      image: 10.200.0.1:5000/lab/token:1
      restartPolicy: Always
      command: [sh, -c, "trap exit TERM; nc -ll -p 80 -e nc 127.0.0.1 8080 & wait"]
      ports: [{name: http, containerPort: 80}]
      startupProbe: {tcpSocket: {port: http}, periodSeconds: 1, failureThreshold: 60}
      resources: {limits: {memory: 32Mi}}
  containers:
    - name: editor
      image: 10.200.0.1:5000/lab/token:1
      command: [sh, -c, "trap exit TERM; httpd -f -p 127.0.0.1:8080 -h /project & wait"]
      volumeMounts: [{name: project, mountPath: /project}]
      readinessProbe: {httpGet: {port: 80}, periodSeconds: 2, timeoutSeconds: 10}
      securityContext: {runAsUser: 1000}
      resources:
        requests: {cpu: 100m}
        limits: {memory: 128Mi}
