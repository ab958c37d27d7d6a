# A qcow2 or raw disk image boots by UEFI firmware, and cloud-init finds the volume on
# a seed disk. The tests serve a Debian image at this URL.
apiVersion: v1
kind: Secret
metadata:
  name: cloud
stringData:
  user-data: |
    #cloud-config
    write_files:
      - {path: /etc/motd, content: "set up by cloud-init\n"}
---
apiVersion: v1
kind: Pod
metadata:
  name: cloud
  annotations:
    cocoonset.cocoonstack.io/storage: 4Gi
    vm.cocoonstack.io/probe-port: "80"
spec:
  runtimeClassName: torpor
  restartPolicy: OnFailure
  containers:
    - name: main
      image: http://10.200.0.1:8080/debian.qcow2
      stdin: true
      tty: true
      env:
        - {name: GREETING, value: "it's on the seed"}
      volumeMounts:
        - {name: seed, mountPath: /var/lib/cloud/seed/nocloud}
      resources:
        requests: {cpu: 100m}
        limits: {memory: 512Mi}
  volumes:
    - name: seed
      secret: {secretName: cloud}
