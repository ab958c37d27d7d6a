# systemd as a container's command, with Docker as one of its services. The pod needs no privilege, because its kernel is its own.
# The image is Debian with the packages systemd-sysv and docker.io. `make test-docker` builds it for the lab.
apiVersion: v1
kind: Pod
metadata:
  name: docker
  labels: {example: docker}
spec:
  runtimeClassName: torpor
  containers:
    - name: system
      image: 10.200.0.1:5000/lab/docker:1
      command: [/sbin/init]
      # systemd does not shut down on SIGTERM.
      lifecycle:
        preStop: {exec: {command: [sh, -c, "systemctl poweroff; sleep 30"]}}
      startupProbe: {exec: {command: [systemctl, is-active, docker]}, periodSeconds: 5, timeoutSeconds: 60, failureThreshold: 240}
      resources:
        requests: {cpu: 100m}
        limits: {memory: 1Gi}
