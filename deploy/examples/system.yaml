# An OCI image that has /sbin/init, a kernel and an initramfs boots as a whole system.
# The tests push a Debian image under this name.
apiVersion: v1
kind: Pod
metadata:
  name: system
spec:
  runtimeClassName: torpor
  terminationGracePeriodSeconds: 600
  containers:
    - name: main
      image: 10.200.0.1:5000/lab/debian:1
      # For kubectl attach -it, which reaches the serial console.
      stdin: true
      tty: true
      readinessProbe:
        tcpSocket: {port: 80}
        periodSeconds: 2
        timeoutSeconds: 5
      resources:
        requests: {cpu: 100m}
        limits: {memory: 512Mi}
